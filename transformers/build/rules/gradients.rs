//! Calls of Candle whose gradients are wrong or missing, in every model. docs/candle-faults.md has the
//! faults.

use super::Files::{AllBut, Only};
use super::{ALL, Rule};

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Their backwards are wrong, or fail",
        files: ALL,
        edits: &[
            (".conv1d(", ".mended_conv1d("),
            (
                ".max_pool2d_with_stride( <name> , <name> )",
                ".mended_max_pool2d(candle_nn::Window::new($1, $2))",
            ),
            (".avg_pool2d(", ".mended_avg_pool2d("),
            (".upsample_nearest2d(", ".mended_nearest2d("),
            (".interpolate2d(", ".mended_nearest2d("),
            (".scatter_add(", ".mended_scatter_add("),
        ],
    },
    Rule {
        reason: "Activations have wrong slopes at their kinks or few digits, and are slow. SEANet also applies them to streams",
        files: AllBut(&["mimi/seanet"]),
        edits: &[
            (".relu()", ".mended_activate(&candle_nn::Activation::Relu)"),
            (".gelu()", ".mended_activate(&candle_nn::Activation::GeluPytorchTanh)"),
            (".gelu_erf()", ".mended_activate(&candle_nn::Activation::Gelu)"),
            (".silu()", ".mended_activate(&candle_nn::Activation::Silu)"),
            (".apply(&act)", ".mended_activate(&act)"),
            (".apply(&self.act", ".mended_activate(&self.act"),
            (".apply(&self.intermediate_act", ".mended_activate(&self.intermediate_act"),
            (".apply(&candle_nn::Activation", ".mended_activate(&candle_nn::Activation"),
            ("self.act.forward(", "crate::mend::activate(&self.act, "),
            ("self.activation.forward(", "crate::mend::activate(&self.activation, "),
        ],
    },
    Rule {
        reason: "Each of several tied maxima gets the whole gradient",
        files: Only(&["hiera"]),
        edits: &[(".max( <name> )?", ".mended_max($1)?")],
    },
    Rule {
        reason: "Its kernel for the CPU has no backward",
        files: Only(&["segment_anything/image_encoder"]),
        edits: &[(
            "if attn.device().is_cpu()",
            "if attn.device().is_cpu() && !(attn.track_op() || rel_h.track_op() || rel_w.track_op())",
        )],
    },
    Rule {
        reason: "A router's weights pass through a `Vec`",
        files: Only(&["mixtral", "qwen2_moe", "qwen3_moe"]),
        edits: &[(
            "let top_x = &top_x[expert_idx];",
            "let (routes, top_x) = (&top_x, &top_x[expert_idx]);",
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["mixtral"]),
        edits: &[(
            "selected_rws[expert_idx].as_slice(), xs.device())?",
            "selected_rws[expert_idx].as_slice(), xs.device())?.mended_gate(&router_logits, routes, expert_idx, true)?.to_dtype(xs.dtype())?",
        )],
    },
    Rule {
        reason: "The same",
        files: Only(&["qwen2_moe", "qwen3_moe"]),
        edits: &[(
            "selected_experts[expert_idx].as_slice(), xs.device())?",
            "selected_experts[expert_idx].as_slice(), xs.device())?.mended_gate(&router_logits, routes, expert_idx, self.norm_topk_prob)?",
        )],
    },
];
