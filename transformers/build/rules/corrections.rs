//! Where stock's forward differs from the reference's. These hold in every mode, and the manual lists
//! them. Those of masks and windows are with the attention.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Half types cannot count positions, so the angles are found in f32",
        files: Only(&["qwen2", "mixtral", "gemma", "gemma3", "phi3", "modernbert"]),
        edits: &[
            (
                "impl RotaryEmbedding { <...> Result<Self> {",
                "impl RotaryEmbedding { $1 Result<Self> { let (table_dtype, dtype) = (dtype, crate::mend::wide(dtype));",
            ),
            ("freqs.sin()?,", "freqs.sin()?.to_dtype(table_dtype)?,"),
            ("freqs.cos()?,", "freqs.cos()?.to_dtype(table_dtype)?,"),
        ],
    },
    Rule {
        reason: "LongRoPE divides by its factors, scales its tables, and takes the long ones for all of a long sequence",
        files: Only(&["phi3"]),
        edits: &[
            (
                "Some(rope_scaling) => { let <...> }; Ok(Self {",
                "Some(scaling) => crate::mend::LongRope::new(cfg).angles(scaling, dim, dev)?,
                }; let long_rope = crate::mend::LongRope::new(cfg); Ok(Self { long_rope,",
            ),
            (
                "struct RotaryEmbedding {",
                "struct RotaryEmbedding { long_rope: crate::mend::LongRope,",
            ),
            (".to_dtype(table_dtype)?", ".affine(long_rope.gain, 0.0)?.to_dtype(table_dtype)?"),
            (
                "let cos = self.cos",
                "let seqlen_offset = self.long_rope.first_row(seqlen_offset, seq_len); let cos = self.cos",
            ),
        ],
    },
    Rule {
        reason: "The reference's GELU is the exact one",
        files: Only(&["whisper/model", "distilbert"]),
        edits: &[(".gelu()", ".gelu_erf()")],
    },
    Rule {
        reason: "The encoder's positions are a constant of the checkpoint, where that has them",
        files: Only(&["whisper/model"]),
        edits: &[(
            "= sinusoids( <...> ?;",
            r#"= match vb.contains_tensor("embed_positions.weight") {
                    true => vb.get((n_ctx, n_state), "embed_positions.weight")?.detach(),
                    false => sinusoids($1?.to_dtype(vb.dtype())?,
                };"#,
        )],
    },
    Rule {
        reason: "A tied head's input is divided by the root of the width, and an ungated layer has the config's activation",
        files: Only(&["t5"]),
        edits: &[
            ("(self.d_model as f64).sqrt()", "(self.d_model as f64).sqrt().recip()"),
            ("act: Activation::Relu,", "act: cfg.feed_forward_proj.activation,"),
            ("#[serde(default, deserialize_with <...> ]", ""),
        ],
    },
    Rule {
        reason: "Candle sums half types in their own precision. SigLIP shares this",
        files: Only(&["clip/mod"]),
        edits: &[(
            "let l2_norm = <...> (&l2_norm)",
            "let (dtype, v) = (v.dtype(), v.to_dtype(crate::mend::wide(v.dtype()))?); let l2_norm = $1(&l2_norm)?.to_dtype(dtype)",
        )],
    },
    Rule {
        reason: "The row for padding gets no gradient from a lookup",
        files: Only(&["bert", "distilbert", "modernbert"]),
        edits: &[(
            "let word_embeddings = <...> )?;",
            "let word_embeddings = $1)?.with_padding_idx(config.pad_token_id as usize);",
        )],
    },
];
