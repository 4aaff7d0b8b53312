//! Each `Config` is read through src/configs/, and gains the `extras` that it has no fields for.

use super::Files::{AnyOf, Only};
use super::Rule;

const READ_AS_CONFIG: &[&str] = &[
    "qwen2",
    "qwen3",
    "mistral",
    "mixtral",
    "gemma",
    "gemma3",
    "phi3",
    "gemma2",
    "helium",
    "olmo",
    "olmo2",
    "phi",
    "qwen2_moe",
    "qwen3_moe",
    "smol/smollm3",
    "stable_lm",
    "starcoder2",
    "bert",
    "distilbert",
    "modernbert",
    "xlm_roberta",
    "debertav2",
    "t5",
    "whisper/mod",
    "vit",
    "siglip",
];

pub const RULES: &[Rule] = &[
    Rule {
        reason: "A config is compared with its file as JSON",
        files: AnyOf(READ_AS_CONFIG),
        edits: &[
            ("Deserialize)]", "Deserialize, serde::Serialize)]"),
            ("Deserialize, Clone", "Deserialize, serde::Serialize, Clone"),
            ("Deserialize, Debug, Clone", "Deserialize, serde::Serialize, Debug, Clone"),
            ("Deserialize, Default", "Deserialize, serde::Serialize, Default"),
            ("Deserialize, PartialEq", "Deserialize, serde::Serialize, PartialEq"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["llama"]),
        edits: &[
            ("serde::Deserialize", "serde::Deserialize, serde::Serialize"),
            ("pub struct Config {", "#[derive(serde::Serialize)] pub struct Config {"),
            ("let wte =", "crate::configs::declare_llama(cfg, &vb); let wte ="),
        ],
    },
    Rule {
        reason: "A model tells its weights which config it has",
        files: AnyOf(READ_AS_CONFIG),
        edits: &[
            ("let embed_tokens =", "crate::configs::declare(cfg, &vb); let embed_tokens ="),
            (
                "let word_embeddings =",
                "crate::configs::declare::<Config>(&config, &vb); let word_embeddings =",
            ),
            ("let shared_vb =", "crate::configs::declare(cfg, &vb); let shared_vb ="),
            ("let vb_v =", "crate::configs::declare(cfg, &vb); let vb_v ="),
            ("let logit_scale = vb", "crate::configs::declare(cfg, &vb); let logit_scale = vb"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["whisper/model"]),
        edits: &[("let encoder =", "crate::configs::declare(&config, vb); let encoder =")],
    },
    Rule {
        reason: "The same",
        files: Only(&["clip/mod"]),
        edits: &[("let text_model =", "crate::configs::declare_clip(c, &vs); let text_model =")],
    },
    Rule {
        reason: "The new field",
        files: Only(&[
            "llama",
            "qwen2",
            "qwen3",
            "mistral",
            "mixtral",
            "gemma",
            "gemma3",
            "phi3",
            "gemma2",
            "helium",
            "olmo",
            "olmo2",
            "phi",
            "qwen2_moe",
            "qwen3_moe",
            "smol/smollm3",
            "stable_lm",
            "starcoder2",
            "distilbert",
            "modernbert",
            "xlm_roberta",
            "whisper/mod",
        ]),
        edits: &[("pub struct Config {", "pub struct Config { pub extras: crate::Extras,")],
    },
    Rule {
        reason: "Its value in the configs that have a name",
        files: Only(&["mistral", "mixtral", "distilbert", "stable_lm"]),
        edits: &[("Self { vocab_size:", "Self { extras: Default::default(), vocab_size:")],
    },
    Rule {
        reason: "The same",
        files: Only(&["helium"]),
        edits: &[("Self { attention_bias:", "Self { extras: Default::default(), attention_bias:")],
    },
    Rule {
        reason: "The same",
        files: Only(&["paligemma"]),
        edits: &[(
            "gemma::Config { hidden_size:",
            "gemma::Config { extras: Default::default(), hidden_size:",
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["llava/config"]),
        edits: &[("-> Config { Config {", "-> Config { Config { extras: Default::default(),")],
    },
    Rule {
        reason: "The same",
        files: Only(&["qwen3_moe"]),
        edits: &[(
            "vocab_size: val.vocab_size,",
            "vocab_size: val.vocab_size, extras: val.extras.clone(),",
        )],
    },
    Rule {
        reason: "Llama reads one struct and builds from another",
        files: Only(&["llama"]),
        edits: &[
            ("Self { hidden_size: 4096,", "Self { extras: Default::default(), hidden_size: 4096,"),
            (
                "max_position_embeddings: self.max_position_embeddings,",
                "max_position_embeddings: self.max_position_embeddings, extras: self.extras,",
            ),
            (
                "pub struct LlamaConfig { <...> }",
                r#"#[serde(try_from = "serde_json::Value")] pub struct LlamaConfig { pub extras: crate::Extras, $1 }
                <end> #[derive(serde::Deserialize)] #[serde(remote = "LlamaConfig")] pub(crate) struct Fields { extras: crate::Extras, $1 }"#,
            ),
        ],
    },
    Rule {
        reason: "A copy of the struct reads the keys once they are in order",
        files: Only(READ_AS_CONFIG),
        edits: &[(
            "pub struct Config { <...> }",
            r#"#[serde(try_from = "serde_json::Value")] pub struct Config { $1 }
            <end> #[derive(serde::Deserialize)] #[serde(remote = "Config")] pub(crate) struct Fields { $1 }"#,
        )],
    },
];
