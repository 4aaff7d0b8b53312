//! Places where a model cuts the graph, so that no backward pass could reach what lies before them.

use super::Files::Only;
use super::Rule;

pub const RULES: &[Rule] = &[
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
