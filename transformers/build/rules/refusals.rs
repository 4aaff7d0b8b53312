//! What cannot be mended. The model runs as before, and a backward that comes this way fails with the
//! reason. With those parameters frozen, the rest trains.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
    Rule {
        reason: "A weight that is computed at load would miss every step",
        files: Only(&["encodec", "snac", "mimi/conv"]),
        edits: &[(
            ".broadcast_div(&norm_v)?",
            r#".broadcast_div(&norm_v)?.mended_stale("a weight-normalised convolution")?"#,
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["mimi/conv"]),
        edits: &[(
            ".repeat((1, 1, k_size))?)?",
            r#".repeat((1, 1, k_size))?)?.mended_stale("a grouped transposed convolution")?"#,
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["mimi/quantization"]),
        edits: &[(
            ".broadcast_div(&cluster_usage)?",
            r#".broadcast_div(&cluster_usage)?.mended_stale("a codebook")?"#,
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["encodec"]),
        edits: &[(
            r#"(e_shape, "embed")?"#,
            r#"(e_shape, "embed")?.mended_stale("the table of a codebook's norms")?"#,
        )],
    },
    Rule {
        reason: "The same. Running statistics are always variables, and must not count",
        files: Only(&["fastvit", "mobileone", "repvgg"]),
        edits: &[
            ("bn.running_mean()", "(&bn.running_mean().detach())"),
            ("bn.running_var()", "(&bn.running_var().detach())"),
            (
                "Conv2d::new(w, Some(b),",
                r#"Conv2d::new(w.mended_stale("the sum of a block's branches")?, Some(b.mended_stale("the sum of a block's branches")?),"#,
            ),
        ],
    },
    Rule {
        reason: "This one need not be computed at load",
        files: Only(&["fastvit"]),
        edits: &[(
            "conv.absorb_bn(&bn)?",
            "Func::new(move |xs| xs.apply(&conv)?.apply_t(&bn, false))",
        )],
    },
    Rule {
        reason: "A weight that is computed at load would miss every step",
        files: Only(&["segment_anything/tiny_vit"]),
        edits: &[(
            "points.len(), points.len()))?",
            r#"points.len(), points.len()))?.mended_stale("the attention bias")?"#,
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["rwkv_v7"]),
        edits: &[
            (
                r#"weight")? .t()? .contiguous()?"#,
                r#"weight")?.t()?.contiguous()?.mended_stale("a transposed weight")?"#,
            ),
            (
                "let emb_normalized = <...> ;",
                r#"let emb_normalized = $1.mended_stale("the deep embedding")?;"#,
            ),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["stella_en_v5"]),
        edits: &[
            (
                "&v_w], 0)?",
                r#"&v_w], 0)?.mended_stale("the joint projection to queries, keys and values")?"#,
            ),
            (
                "&v_b], 0)?",
                r#"&v_b], 0)?.mended_stale("the joint projection to queries, keys and values")?"#,
            ),
        ],
    },
    Rule {
        reason: "The same",
        files: Only(&["gemma4/audio"]),
        edits: &[(
            "(&exp_scale)?.log()?",
            r#"(&exp_scale)?.log()?.mended_stale("the scale of the queries")?"#,
        )],
    },
    Rule {
        reason: "A parameter that is read as numbers gets no gradient",
        files: Only(&["wuerstchen/paella_vq"]),
        edits: &[(
            "let gammas = <...> .to_vec1",
            r#"let gammas = $1;
                let weight = channelwise_lin2.weight().mended_refusing(&[&gammas], "a block reads its gammas as plain numbers")?;
                let channelwise_lin2 = candle_nn::Linear::new(weight, channelwise_lin2.bias().cloned());
                let gammas = gammas.to_vec1"#,
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["paddleocr_vl/vision"]),
        edits: &[(
            "self.interpolate_pos_encoding(h, w)?",
            r#"self.interpolate_pos_encoding(h, w)?.mended_refusing(&[&self.position_embedding], "the position embedding is resized as plain numbers, and cached")?"#,
        )],
    },
    Rule {
        reason: "Its prefix sees its own labels, and its suffix reaches the image only through the cache",
        files: Only(&["paligemma"]),
        edits: &[
            (
                "self.pos = input_embeds",
                r#"crate::mend::require_inference("PaliGemma has no mask for a prefix and a suffix")?; self.pos = input_embeds"#,
            ),
            (
                "self.pos = pos +",
                r#"crate::mend::require_inference("PaliGemma has no mask for a prefix and a suffix")?; self.pos = pos +"#,
            ),
        ],
    },
    Rule {
        reason: "The reference rotates a patch by its frame, row and column. For text the three are the same",
        files: Only(&["qwen3_vl/mod"]),
        edits: &[(
            "let mut input_embeds =",
            r#"if pixel_values.is_some() || pixel_values_videos.is_some() {
                crate::mend::require_inference("Qwen3-VL has no M-RoPE for the positions of images and videos")?;
            }
            let mut input_embeds ="#,
        )],
    },
    Rule {
        reason: "Its norms add 1 and its scores are scaled, unlike the reference's, and it lacks `layer_scalar`, per-layer inputs, shared keys and experts",
        files: Only(&["gemma4/text"]),
        edits: &[(
            "let (attention_mask, sliding_attention_mask) =",
            r#"crate::mend::require_inference("Gemma 4's decoder has other norms, scales and layers than transformers'")?;
            let (attention_mask, sliding_attention_mask) ="#,
        )],
    },
    Rule {
        reason: "Its kernel has no backward",
        files: Only(&["fused_moe"]),
        edits: &[(
            "impl FusedMoe { <...> ys.reshape((batch, seq_len, hidden_dim))",
            r#"impl FusedMoe { $1 ys.reshape((batch, seq_len, hidden_dim))?
                .mended_refusing(&[&router_logits, &self.gate_up_w, &self.down_w], "the fused kernel for experts has no backward")"#,
        )],
    },
    Rule {
        reason: "Nor has a quantized product",
        files: Only(&["with_tracing"]),
        edits: &[(
            "Module for QMatMul { <...> self.inner.forward(xs)",
            r#"Module for QMatMul { $1 self.inner.forward(xs)?.mended_refusing(&[xs], "a quantized layer has no backward")"#,
        )],
    },
];
