//! Calls of Candle that have a faster fused op, in every model.

use super::Files::AllBut;
use super::{ALL, Rule};

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Backward would run each of them again, and Candle's conv1d misreads some kernels",
        files: ALL,
        edits: &[
            (".conv1d(", ".mended_conv1d("),
            (
                ".max_pool2d_with_stride( <name> , <name> )",
                ".mended_max_pool2d(candle_nn::Window::new($1, $2))",
            ),
            (".avg_pool2d(", ".mended_avg_pool2d("),
            (".upsample_nearest2d(", ".mended_nearest2d("),
        ],
    },
    Rule {
        reason: "Candle's activations are slow. SEANet also applies them to streams",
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
];
