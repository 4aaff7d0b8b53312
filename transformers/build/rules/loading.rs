//! Building a model from any `VarBuilder`. A `VarMap` makes every key that it is asked for, so a model
//! may not learn its layers by trying keys, and needs initial values that can train.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "A missing key is an error, not a panic",
        files: Only(&["llama"]),
        edits: &[("cfg).unwrap()) .collect();", "cfg)).collect::<Result<_>>()?;")],
    },
    Rule {
        reason: "Published configs lack one of these keys, and have null for the other",
        files: Only(&["mixtral"]),
        edits: &[
            ("pub(crate) use_flash_attn", "#[serde(default)] pub(crate) use_flash_attn"),
            ("sliding_window: usize,", "sliding_window: Option<usize>,"),
            ("sliding_window: 4096", "sliding_window: Some(4096)"),
            ("+ self.sliding_window <", "+ self.sliding_window.unwrap_or(tgt_len) <"),
        ],
    },
    Rule {
        reason: "The fused ops take f64, which the checker needs",
        files: Only(&["qwen3"]),
        edits: &[("if vb.dtype() == DType::F64 {", "if false {")],
    },
    Rule {
        reason: "So the UNet stays in f64",
        files: Only(&["stable_diffusion/attention"]),
        edits: &[
            ("= query.to_dtype(DType::F32)", "= query.to_dtype(crate::mend::wide(in_dtype))"),
            ("= key.to_dtype(DType::F32)", "= key.to_dtype(crate::mend::wide(in_dtype))"),
            ("= value.to_dtype(DType::F32)", "= value.to_dtype(crate::mend::wide(in_dtype))"),
        ],
    },
    Rule {
        reason: "A new model has transformers' name for the table, and norms that start at one",
        files: Only(&["t5"]),
        edits: &[
            (
                r#"if vb.contains_tensor("shared.weight") {"#,
                "if crate::mend::has_shared_table(&vb) {",
            ),
            (r#"vb.get(h, "weight")"#, r#"vb.get_with_hints(h, "weight", candle_nn::init::ONE)"#),
        ],
    },
    Rule {
        reason: "Weights of zero would never train",
        files: Only(&["whisper/model"]),
        edits: &[
            (
                r#"vb.get(size, "weight")"#,
                r#"vb.get_with_hints(size, "weight", candle_nn::init::ONE)"#,
            ),
            (
                r#"vb.get(( <...> kernel_size), "weight")"#,
                r#"candle_nn::seeded(vb.clone()).get_with_hints(($1 kernel_size), "weight", candle_nn::init::DEFAULT_KAIMING_NORMAL)"#,
            ),
        ],
    },
    Rule {
        reason: "The temperature is a variable, if the builder can make one",
        files: Only(&["clip/mod", "chinese_clip/mod"]),
        edits: &[(
            r#"if vs.contains_tensor("logit_scale") { <...> } else {"#,
            r#"if let Some(scale) = crate::mend::optional(true, &vs, "logit_scale", || {
                    vs.get_with_hints((), "logit_scale", candle_nn::Init::Const(c.logit_scale_init_value.into()))
                })? { scale } else {"#,
        )],
    },
    Rule {
        reason: "So is the class token",
        files: Only(&["clip/vision_model", "chinese_clip/vision_model"]),
        edits: &[(
            r#"let class_embedding = if <name> ("class_embedding") { <...> .get( <name> , <...> } else {"#,
            r#"let class_embedding = if let Some(token) = crate::mend::optional(true, &$2, "class_embedding", || {
                    candle_nn::seeded($2.clone()).get_with_hints($3, "class_embedding", candle_nn::Init::Randn { mean: 0.0, stdev: 1.0 })
                })? { token } else {"#,
        )],
    },
    Rule {
        reason: "The first layer has no norm before attention",
        files: Only(&["modernbert"]),
        edits: &[(
            "let attn_norm = <...> .ok();",
            r#"let attn_norm = (!vb.prefix().ends_with(".0")).then(|| $1).transpose()?;"#,
        )],
    },
    Rule {
        reason: "A block has a layer scale in the first version, or a response norm in the second. A new one is of the first",
        files: Only(&["convnext"]),
        edits: &[
            (
                "let grn = <...> ;",
                r#"let grn = vb.contains_tensor("grn.weight").then(|| $1).transpose()?;"#,
            ),
            ("Ok(g) = &grn", "Some(g) = &grn"),
            (
                r#"vb.get(dim, "gamma");"#,
                r#"crate::mend::layer_scale(!vb.contains_tensor("mlp.grn.weight"), &vb, "gamma", dim, 1e-6)?;"#,
            ),
            ("Ok(g) = &gamma", "Some(g) = &gamma"),
        ],
    },
    Rule {
        reason: "The config says which layers a block has. Only hybrids have layer scales",
        files: Only(&["mobilenetv4"]),
        edits: &[
            (
                "let dw_start = <...> );",
                "let dw_start = (start_kernel > 0).then(|| $1)).transpose()?;",
            ),
            ("let dw_mid = <...> );", "let dw_mid = (mid_kernel > 0).then(|| $1)).transpose()?;"),
            ("if let Ok( <name> ) =", "if let Some($1) ="),
            (
                "_down_conv = conv2d <...> );",
                "_down_conv = (kv_stride > 1).then(|| conv2d$1)).transpose()?;",
            ),
            (
                "_norm = batch_norm <...> );",
                "_norm = (kv_stride > 1).then(|| batch_norm$1)).transpose()?;",
            ),
            ("(Ok( <name> ), Ok(n))", "(Some($1), Some(n))"),
            (
                r#"vb.get(out_channels, "layer_scale.gamma"); let norm"#,
                r#"crate::mend::layer_scale(true, &vb, "layer_scale.gamma", out_channels, 1e-5)?; let norm"#,
            ),
            (
                r#"vb.get(out_channels, "layer_scale.gamma");"#,
                r#"crate::mend::layer_scale(
                    cfg.stages.iter().flatten().any(|block| matches!(block, BlockType::Attention { .. })),
                    &vb, "layer_scale.gamma", out_channels, 1e-5,
                )?;"#,
            ),
        ],
    },
    Rule {
        reason: "Only a block that widens has a projection",
        files: Only(&["hiera"]),
        edits: &[
            (
                "let proj = linear(in_channels, <...> ;",
                "let proj = (in_channels != out_channels).then(|| linear(in_channels, $1).transpose()?;",
            ),
            ("Ok(p) = &proj", "Some(p) = &proj"),
        ],
    },
];
