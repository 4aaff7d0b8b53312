//! Dropout where the reference has it, at the config's rates. A config gains the rates that it lacks.

use super::Files::{AllBut, Only};
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "These have no dropout, which `Weights` compares with their config",
        files: AllBut(&[
            "llama",
            "qwen2",
            "qwen3",
            "mistral",
            "mixtral",
            "gemma",
            "gemma3",
            "phi3",
            "bert",
            "distilbert",
            "modernbert",
            "xlm_roberta",
            "debertav2",
            "t5",
            "whisper/model",
            "vit",
            "clip/mod",
            "clip/text_model",
            "clip/vision_model",
            "siglip",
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
            "with_tracing",
            "vgg",
            "chinese_clip/text_model",
            "encodec",
            "stella_en_v5",
        ]),
        edits: &[
            ("vb: VarBuilder <...> {", "vb: VarBuilder $1 { crate::mend::lacks_dropout(&vb);"),
            ("vb: &VarBuilder <...> {", "vb: &VarBuilder $1 { crate::mend::lacks_dropout(vb);"),
            (
                "vs: nn::VarBuilder <...> {",
                "vs: nn::VarBuilder $1 { crate::mend::lacks_dropout(&vs);",
            ),
            (
                "vb: candle_nn::VarBuilder <...> {",
                "vb: candle_nn::VarBuilder $1 { crate::mend::lacks_dropout(&vb);",
            ),
            (
                "vs: candle_nn::VarBuilder <...> {",
                "vs: candle_nn::VarBuilder $1 { crate::mend::lacks_dropout(&vs);",
            ),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["stella_en_v5"]),
        edits: &[("impl Model { <...> {", "impl Model { $1 { crate::mend::lacks_dropout(&vb);")],
    },
    Rule {
        reason: "The config has the rate for attention, unless the options have",
        files: Only(&["llama", "qwen2", "qwen3", "mistral", "mixtral", "gemma", "gemma3", "phi3"]),
        edits: &[
            ("o_proj: Linear,", "o_proj: Linear, dropout: f64,"),
            ("o_proj,", "o_proj, dropout: cfg.extras.attention_dropout,"),
            (".mended_attend(", ".mended_default_dropout(self.dropout).mended_attend("),
        ],
    },
    Rule {
        reason: "On each residual branch",
        files: Only(&["phi3"]),
        edits: &[
            ("struct DecoderLayer {", "struct DecoderLayer { dropout: f64,"),
            ("Ok(Self { self_attn,", "Ok(Self { self_attn, dropout: cfg.extras.resid_pdrop,"),
            (
                "attention_mask, seqlen_offset)?;",
                "attention_mask, seqlen_offset)?.mended_dropout(self.dropout)?;",
            ),
            (".apply(&self.mlp)?", ".apply(&self.mlp)?.mended_dropout(self.dropout)?"),
        ],
    },
    Rule {
        reason: "Its dropout is a stub, and attention has a rate of its own",
        files: Only(&["bert"]),
        edits: &[
            ("for Dropout { <...> Ok(x.clone())", "for Dropout { $1 x.mended_dropout(self.pr)"),
            (
                "pub struct Config {",
                "pub struct Config { pub attention_probs_dropout_prob: Option<f64>,",
            ),
            ("type_vocab_size: 2,", "type_vocab_size: 2, attention_probs_dropout_prob: None,"),
            (
                "let dropout = Dropout::new(config.hidden_dropout_prob); let hidden_size",
                "let dropout = Dropout::new(config.attention_probs_dropout_prob.unwrap_or(config.hidden_dropout_prob)); let hidden_size",
            ),
        ],
    },
    Rule {
        reason: "Its dropout is a stub",
        files: Only(&["debertav2"]),
        edits: &[(
            "impl StableDropout { <...> Ok(x.clone())",
            "impl StableDropout { $1 x.mended_dropout(self._drop_prob)",
        )],
    },
    Rule {
        reason: "These pass a flag that is always off",
        files: Only(&["debertav2", "chinese_clip/text_model", "voxtral/model"]),
        edits: &[(
            "dropout.forward(& <name> , false)",
            "dropout.forward(&$1, crate::mend::is_training())",
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["voxtral/model"]),
        edits: &[("(input_features, false)", "(input_features, crate::mend::is_training())")],
    },
    Rule {
        reason: "After the embeddings, in attention, and after each feed-forward layer",
        files: Only(&["distilbert"]),
        edits: &[
            (
                "pub struct Config {",
                "pub struct Config { pub(crate) dropout: Option<f64>, attention_dropout: Option<f64>,",
            ),
            ("pad_token_id: 0,", "pad_token_id: 0, dropout: None, attention_dropout: None,"),
            ("struct Embeddings {", "struct Embeddings { dropout: f64,"),
            (
                "Ok(Self { word_embeddings,",
                "Ok(Self { word_embeddings, dropout: config.dropout.unwrap_or(0.1),",
            ),
            ("struct MultiHeadSelfAttention {", "struct MultiHeadSelfAttention { dropout: f64,"),
            (
                "Ok(Self { q_lin,",
                "Ok(Self { q_lin, dropout: config.attention_dropout.unwrap_or(0.1),",
            ),
            ("struct FFN {", "struct FFN { dropout: f64,"),
            ("Ok(Self { lin1,", "Ok(Self { lin1, dropout: config.dropout.unwrap_or(0.1),"),
            ("Ok(embeddings) }", "embeddings.mended_dropout(self.dropout) }"),
            (".apply(&self.lin2)", ".apply(&self.lin2)?.mended_dropout(self.dropout)"),
        ],
    },
    Rule {
        reason: "After the embeddings, in and after attention, within each feed-forward layer, and before the classifier",
        files: Only(&["modernbert"]),
        edits: &[
            (
                "pub struct Config {",
                "pub struct Config {
                #[serde(default)] pub embedding_dropout: f64,
                #[serde(default)] pub attention_dropout: f64,
                #[serde(default)] pub mlp_dropout: f64,
                #[serde(default)] pub classifier_dropout: f64,",
            ),
            ("struct ModernBert {", "struct ModernBert { dropout: f64,"),
            (
                "Ok(Self { word_embeddings,",
                "Ok(Self { word_embeddings, dropout: config.embedding_dropout,",
            ),
            ("struct ModernBertAttention {", "struct ModernBertAttention { dropout: f64,"),
            ("Ok(Self { qkv,", "Ok(Self { qkv, dropout: config.attention_dropout,"),
            ("struct ModernBertMLP {", "struct ModernBertMLP { dropout: f64,"),
            ("Ok(Self { wi,", "Ok(Self { wi, dropout: config.mlp_dropout,"),
            ("struct ModernBertClassifier {", "struct ModernBertClassifier { dropout: f64,"),
            (
                "Ok(Self { classifier }",
                "Ok(Self { classifier, dropout: config.classifier_dropout }",
            ),
            (
                "word_embeddings)?.apply(&self.norm)?",
                "word_embeddings)?.apply(&self.norm)?.mended_dropout(self.dropout)?",
            ),
            (".apply(&self.wo)", ".mended_dropout(self.dropout)?.apply(&self.wo)"),
            (
                "= xs.apply(&self.classifier)",
                "= xs.mended_dropout(self.dropout)?.apply(&self.classifier)",
            ),
        ],
    },
    Rule {
        reason: "At both ends of a stack, in attention, within each feed-forward layer, and on each residual branch",
        files: Only(&["t5"]),
        edits: &[
            ("struct T5Stack {", "struct T5Stack { dropout: f64,"),
            ("Ok(Self { block,", "Ok(Self { block, dropout: cfg.dropout_rate,"),
            ("struct T5Attention {", "struct T5Attention { dropout: f64,"),
            ("kv_cache: None,", "kv_cache: None, dropout: cfg.dropout_rate,"),
            ("struct T5DenseActDense {", "struct T5DenseActDense { dropout: f64,"),
            ("Ok(Self { wi,", "Ok(Self { wi, dropout: cfg.dropout_rate,"),
            ("struct T5DenseGatedActDense {", "struct T5DenseGatedActDense { dropout: f64,"),
            ("Ok(Self { wi_0,", "Ok(Self { wi_0, dropout: cfg.dropout_rate,"),
            ("= input_embeds;", "= input_embeds.mended_dropout(self.dropout)?;"),
            (
                "self.final_layer_norm.forward(&hidden_states)",
                "self.final_layer_norm.forward(&hidden_states)?.mended_dropout(self.dropout)",
            ),
            (
                "self.o .forward(&attn_output)?",
                "self.o.forward(&attn_output)?.mended_dropout(self.dropout)?",
            ),
            (
                "self.wo.forward(&xs)?",
                "self.wo.forward(&xs.mended_dropout(self.dropout)?)?.mended_dropout(self.dropout)?",
            ),
        ],
    },
    Rule {
        reason: "Its three rates",
        files: Only(&["whisper/mod"]),
        edits: &[(
            "pub struct Config {",
            "pub struct Config {
                #[serde(default)] pub dropout: f64,
                #[serde(default)] pub attention_dropout: f64,
                #[serde(default)] pub activation_dropout: f64,",
        )],
    },
    Rule {
        reason: "After the positions, in attention, within each feed-forward layer, and on each residual branch",
        files: Only(&["whisper/model"]),
        edits: &[
            (
                "struct MultiHeadAttention {",
                "struct MultiHeadAttention { dropout: f64, output_dropout: f64,",
            ),
            (
                "kv_cache: None,",
                "kv_cache: None, dropout: cfg.attention_dropout, output_dropout: cfg.dropout,",
            ),
            (
                "struct ResidualAttentionBlock {",
                "struct ResidualAttentionBlock { dropout: f64, activation_dropout: f64,",
            ),
            (
                "Ok(Self { attn,",
                "Ok(Self { attn, dropout: cfg.dropout, activation_dropout: cfg.activation_dropout,",
            ),
            ("fn load(n_state", "fn load(cfg: &Config, n_state"),
            ("::load(n_state", "::load(cfg, n_state"),
            ("struct AudioEncoder {", "struct AudioEncoder { dropout: f64,"),
            ("Ok(Self { conv1,", "Ok(Self { conv1, dropout: cfg.dropout,"),
            ("struct TextDecoder {", "struct TextDecoder { dropout: f64,"),
            ("Ok(Self { token_embedding,", "Ok(Self { token_embedding, dropout: cfg.dropout,"),
            (
                ".broadcast_add(&positional_embedding)?",
                ".broadcast_add(&positional_embedding)?.mended_dropout(self.dropout)?",
            ),
            (
                "self.out.forward(&wv)?",
                "self.out.forward(&wv)?.mended_dropout(self.output_dropout)?",
            ),
            (
                ".gelu_erf()?, )?",
                ".gelu_erf()?.mended_dropout(self.activation_dropout)?)?.mended_dropout(self.dropout)?",
            ),
        ],
    },
    Rule {
        reason: "After the embeddings, in attention, and on each residual branch",
        files: Only(&["vit"]),
        edits: &[
            (
                "pub struct Config {",
                "pub struct Config {
                #[serde(default)] pub hidden_dropout_prob: f64,
                #[serde(default)] pub attention_probs_dropout_prob: f64,",
            ),
            (
                "num_channels: 3,",
                "num_channels: 3, hidden_dropout_prob: 0.0, attention_probs_dropout_prob: 0.0,",
            ),
            ("struct Embeddings {", "struct Embeddings { dropout: f64,"),
            ("Ok(Self { cls_token,", "Ok(Self { cls_token, dropout: cfg.hidden_dropout_prob,"),
            ("struct SelfAttention {", "struct SelfAttention { dropout: f64,"),
            ("Ok(Self { query,", "Ok(Self { query, dropout: cfg.attention_probs_dropout_prob,"),
            ("Output { dense: Linear,", "Output { dense: Linear, dropout: f64,"),
            ("Ok(Self { dense }", "Ok(Self { dense, dropout: cfg.hidden_dropout_prob }"),
            (
                "(&self.position_embeddings)",
                "(&self.position_embeddings)?.mended_dropout(self.dropout)",
            ),
            ("xs.apply(&self.dense) }", "xs.apply(&self.dense)?.mended_dropout(self.dropout) }"),
            ("? + input_tensor", "?.mended_dropout(self.dropout)? + input_tensor"),
        ],
    },
];
