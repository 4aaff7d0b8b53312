//! Positions and angles that stock computes in the model's dtype. Half types cannot count positions: bf16
//! has no 257, and an angle of 100 is off by a quarter of a radian.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "The angles are found in f32, and only their sines and cosines are rounded",
        files: Only(&[
            "based",
            "chatglm",
            "codegeex4_9b",
            "gemma2",
            "gemma4/text",
            "glm4",
            "glm4_new",
            "nvembed_v2/embedding",
            "olmo",
            "olmo2",
            "qwen2_moe",
            "recurrent_gemma",
            "stable_lm",
            "starcoder2",
            "stella_en_v5",
            "yi",
        ]),
        edits: &[
            (
                "impl RotaryEmbedding { <...> Result<Self> {",
                "impl RotaryEmbedding { $1 Result<Self> { let (table_dtype, dtype) = (dtype, crate::mend::wide(dtype));",
            ),
            ("freqs.cos()?,", "freqs.cos()?.to_dtype(table_dtype)?,"),
            (
                "impl RotaryEmbedding { <...> freqs.sin()?",
                "impl RotaryEmbedding { $1 freqs.sin()?.to_dtype(table_dtype)?",
            ),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["falcon"]),
        edits: &[
            (
                "let t = Tensor::arange(",
                "let (table_dtype, dtype) = (dtype, crate::mend::wide(dtype)); let t = Tensor::arange(",
            ),
            ("emb.cos()?", "emb.cos()?.to_dtype(table_dtype)?"),
            ("emb.sin()?", "emb.sin()?.to_dtype(table_dtype)?"),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["marian"]),
        edits: &[
            ("let dtype = vb.dtype();", "let dtype = crate::mend::wide(vb.dtype());"),
            (
                "Embedding::from_weights(weights)",
                "Embedding::from_weights(weights.to_dtype(vb.dtype())?)",
            ),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["flux/model"]),
        edits: &[
            (
                "let inv_freq = inv_freq.to_dtype(pos.dtype())?;",
                "let (table_dtype, pos) = (pos.dtype(), pos.to_dtype(crate::mend::wide(pos.dtype()))?); let inv_freq = inv_freq.to_dtype(pos.dtype())?;",
            ),
            ("out.reshape((b, n, d, 2, 2))", "out.reshape((b, n, d, 2, 2))?.to_dtype(table_dtype)"),
        ],
    },
    Rule {
        reason: "The same, for timesteps",
        files: Only(&["stable_diffusion/embeddings"]),
        edits: &[
            (
                "let emb = exponent.exp()?",
                "let (table_dtype, xs) = (xs.dtype(), xs.to_dtype(crate::mend::wide(xs.dtype()))?); let emb = exponent.exp()?",
            ),
            (
                "(emb.cos()?, emb.sin()?)",
                "(emb.cos()?.to_dtype(table_dtype)?, emb.sin()?.to_dtype(table_dtype)?)",
            ),
        ],
    },
    Rule {
        reason: "The timestep itself must not be rounded",
        files: Only(&["stable_diffusion/unet_2d"]),
        edits: &[
            (
                "Tensor::ones(bsize, xs.dtype(),",
                "Tensor::ones(bsize, crate::mend::wide(xs.dtype()),",
            ),
            (
                "self.time_proj.forward(&emb)?",
                "self.time_proj.forward(&emb)?.to_dtype(xs.dtype())?",
            ),
        ],
    },
    Rule {
        reason: "The decay between two positions is a difference of running sums, which a half type rounds away",
        files: Only(&["mamba2"]),
        edits: &[
            (
                "let a_cumsum = a.cumsum",
                "let a = a.to_dtype(crate::mend::wide(dtype))?; let a_cumsum = a.cumsum",
            ),
            (
                "Tensor::zeros((batch, nheads, 1), dtype,",
                "Tensor::zeros((batch, nheads, 1), a.dtype(),",
            ),
            ("segsum(& <name> )?.exp()?", "segsum(&$1)?.exp()?.to_dtype(dtype)?"),
            ("- &a_cumsum)?.exp()?", "- &a_cumsum)?.exp()?.to_dtype(dtype)?"),
            ("a_cumsum.exp()?", "a_cumsum.exp()?.to_dtype(dtype)?"),
        ],
    },
    Rule {
        reason: "Its mask panics in a half type. This is the lowest f16",
        files: Only(&["nvembed_v2/embedding"]),
        edits: &[(r#"panic!("Unsupported data type")"#, "-65504.0")],
    },
    Rule {
        reason: "Its mask is f32 whatever the scores are",
        files: Only(&["chatglm"]),
        edits: &[(
            "Tensor::new(on_true, on_false.device())?",
            "Tensor::new(on_true, on_false.device())?.to_dtype(on_false.dtype())?",
        )],
    },
];
