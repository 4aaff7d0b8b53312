//! What the `extras` of a config change in its model.

use super::Files::Only;
use super::Rule;
use crate::pattern::END;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Rotary embeddings may be scaled",
        files: Only(&["qwen2", "qwen3", "mistral", "mixtral", "gemma"]),
        edits: &[(
            "let inv_freq_len =",
            "let (inv_freq, gain) = cfg.extras.rope.apply(inv_freq, cfg.rope_theta); let inv_freq_len =",
        )],
    },
    Rule {
        reason: "The same, in the layers that see every key. All layers share the two tables",
        files: Only(&["gemma3"]),
        edits: &[
            (
                "let inv_freq_len =",
                "let scaling = if sliding_window.is_some() { Default::default() } else { cfg.extras.rope };
                let (inv_freq, gain) = scaling.apply(inv_freq, rope_freq); let inv_freq_len =",
            ),
            (
                ") -> Result<Self> { let rotary_emb = Arc::new( <...> ;",
                "rotary_emb: Arc<RotaryEmbedding>) -> Result<Self> {",
            ),
            (
                "let mut layers =",
                "let table = |window| RotaryEmbedding::new(vb.dtype(), cfg, vb.device(), window).map(Arc::new);
                let tables = [table(None)?, table(Some(cfg.sliding_window))?]; let mut layers =",
            ),
            (
                "then_some(cfg.sliding_window),",
                "then_some(cfg.sliding_window), tables[usize::from(sliding_window)].clone(),",
            ),
        ],
    },
    Rule {
        reason: "YaRN also scales the tables",
        files: Only(&["qwen2", "qwen3", "mistral", "mixtral", "gemma", "gemma3"]),
        edits: &[
            ("freqs.sin()?", "freqs.sin()?.affine(gain, 0.0)?"),
            ("freqs.cos()?", "freqs.cos()?.affine(gain, 0.0)?"),
        ],
    },
    Rule {
        reason: "So it is in Llama, which may also have biases and another activation",
        files: Only(&["llama"]),
        edits: &[
            (
                "let theta = Tensor::new(theta,",
                "let (theta, gain) = config.extras.rope.apply(theta, config.rope_theta.into()); let theta = Tensor::new(theta,",
            ),
            ("idx_theta.sin()?", "idx_theta.sin()?.affine(gain, 0.0)?"),
            ("idx_theta.cos()?", "idx_theta.cos()?.affine(gain, 0.0)?"),
            ("linear(h_size, i_size,", "super::with_tracing::linear_b(h_size, i_size, cfg.extras.mlp_bias,"),
            ("linear(i_size, h_size,", "super::with_tracing::linear_b(i_size, h_size, cfg.extras.mlp_bias,"),
            (
                "_proj = linear( <name> , <name> ,",
                "_proj = super::with_tracing::linear_b($1, $2, cfg.extras.attention_bias,",
            ),
            ("struct Mlp {", "struct Mlp { activation: candle_nn::Activation,"),
            (
                "Ok(Self { c_fc1,",
                "Ok(Self { activation: cfg.extras.hidden_act.unwrap_or(candle_nn::Activation::Silu), c_fc1,",
            ),
        ],
    },
    Rule {
        reason: "A head may have a size of its own",
        files: Only(&["llama", "qwen2", "mixtral"]),
        edits: &[(
            "cfg.hidden_size / cfg.num_attention_heads",
            "cfg.extras.head_dim.unwrap_or(cfg.hidden_size / cfg.num_attention_heads)",
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["qwen2", "mixtral"]),
        edits: &[("hidden_sz / num_heads", "cfg.extras.head_dim.unwrap_or(hidden_sz / num_heads)")],
    },
    Rule {
        reason: "The same",
        files: Only(&["phi3"]),
        edits: &[(
            "self.hidden_size / self.num_attention_heads",
            "self.extras.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)",
        )],
    },
    Rule {
        reason: "So may a feed-forward layer",
        files: Only(&["whisper/model"]),
        edits: &[(
            "n_state * 4;",
            "(if ca { cfg.extras.decoder_ffn_dim } else { cfg.extras.encoder_ffn_dim }).unwrap_or(n_state * 4);",
        )],
    },
    Rule {
        reason: "The row for padding gets no gradient from a lookup",
        files: Only(&[
            "qwen2", "qwen3", "mistral", "mixtral", "gemma", "gemma3", "phi3", "gemma2", "helium", "olmo", "olmo2",
            "qwen2_moe", "qwen3_moe", "smol/smollm3", "stable_lm", "starcoder2",
        ]),
        edits: &[("let embed_tokens = <...> ;", "let embed_tokens = cfg.extras.padded($1);")],
    },
    Rule {
        reason: "The same",
        files: Only(&["llama"]),
        edits: &[("let wte = <...> ;", "let wte = cfg.extras.padded($1);")],
    },
    Rule {
        reason: "The same",
        files: Only(&["whisper/model"]),
        edits: &[("let token_embedding = embedding( <...> ;", "let token_embedding = cfg.extras.padded(embedding($1);")],
    },
    Rule {
        reason: "The same",
        files: Only(&["phi"]),
        edits: &[("let embed_tokens = <...> ;", "let embed_tokens = $1.padded(&cfg.extras);")],
    },
    Rule {
        reason: "That model's table is wrapped",
        files: Only(&["with_tracing"]),
        edits: &[(
            END,
            "impl Embedding { pub(crate) fn padded(self, extras: &crate::Extras) -> Self { Self { inner: extras.padded(self.inner), ..self } } }",
        )],
    },
    Rule {
        reason: "A key that only changes the training, and is not followed, is refused there",
        files: Only(&[
            "mixtral", "gemma2", "helium", "olmo", "olmo2", "phi", "qwen2_moe", "qwen3_moe", "smol/smollm3",
            "stable_lm", "starcoder2",
        ]),
        edits: &[
            ("pub struct Model {", "pub struct Model { extras: crate::Extras,"),
            ("Ok(Self { embed_tokens,", "Ok(Self { extras: cfg.extras.clone(), embed_tokens,"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&[
            "mixtral", "gemma2", "helium", "olmo", "olmo2", "qwen2_moe", "qwen3_moe", "smol/smollm3", "stable_lm",
            "starcoder2",
        ]),
        edits: &[("self.embed_tokens.forward(", "self.extras.guard(&self.embed_tokens)?.forward(")],
    },
    Rule {
        reason: "The same",
        files: Only(&["phi"]),
        edits: &[(".apply(&self.embed_tokens)", ".apply(self.extras.guard(&self.embed_tokens)?)")],
    },
    Rule {
        reason: "The same",
        files: Only(&["whisper/model"]),
        edits: &[
            ("pub struct AudioEncoder {", "pub struct AudioEncoder { extras: crate::Extras,"),
            ("pub struct TextDecoder {", "pub struct TextDecoder { extras: crate::Extras,"),
            ("Ok(Self { conv1,", "Ok(Self { conv1, extras: cfg.extras.clone(),"),
            ("Ok(Self { token_embedding,", "Ok(Self { token_embedding, extras: cfg.extras.clone(),"),
            ("self.conv1.forward(", "self.extras.guard(&self.conv1)?.forward("),
            ("self.token_embedding.forward(", "self.extras.guard(&self.token_embedding)?.forward("),
        ],
    },
];
