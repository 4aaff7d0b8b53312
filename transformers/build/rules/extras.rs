//! The keys of a `config.json` that stock's `Config` lacks. Only `CausalLm` sets them.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Rotary embeddings may be scaled",
        files: Only(&["qwen2", "qwen3", "mistral", "mixtral", "gemma"]),
        edits: &[(
            "let inv_freq_len =",
            "let (inv_freq, gain) = crate::mend::extras().rope.apply(inv_freq, cfg.rope_theta); let inv_freq_len =",
        )],
    },
    Rule {
        reason: "The same, in the layers that see every key",
        files: Only(&["gemma3"]),
        edits: &[(
            "let inv_freq_len =",
            "let scaling = if sliding_window.is_some() { Default::default() } else { crate::mend::extras().rope };
            let (inv_freq, gain) = scaling.apply(inv_freq, rope_freq); let inv_freq_len =",
        )],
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
        reason: "So it is in Llama, which may also have a head size of its own, biases and another activation",
        files: Only(&["llama"]),
        edits: &[
            (
                "let theta = Tensor::new(theta,",
                "let (theta, gain) = crate::mend::extras().rope.apply(theta, config.rope_theta.into()); let theta = Tensor::new(theta,",
            ),
            ("idx_theta.sin()?", "idx_theta.sin()?.affine(gain, 0.0)?"),
            ("idx_theta.cos()?", "idx_theta.cos()?.affine(gain, 0.0)?"),
            (
                "cfg.hidden_size / cfg.num_attention_heads",
                "crate::mend::extras().head_dim.unwrap_or(cfg.hidden_size / cfg.num_attention_heads)",
            ),
            ("linear(h_size, i_size,", "super::with_tracing::linear_b(h_size, i_size, crate::mend::extras().mlp_bias,"),
            ("linear(i_size, h_size,", "super::with_tracing::linear_b(i_size, h_size, crate::mend::extras().mlp_bias,"),
            (
                "_proj = linear( <name> , <name> ,",
                "_proj = super::with_tracing::linear_b($1, $2, crate::mend::extras().attention_bias,",
            ),
            ("struct Mlp {", "struct Mlp { activation: candle_nn::Activation,"),
            (
                "Ok(Self { c_fc1,",
                "Ok(Self { activation: crate::mend::extras().hidden_act.unwrap_or(candle_nn::Activation::Silu), c_fc1,",
            ),
        ],
    },
];
