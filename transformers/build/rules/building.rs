//! What it takes to compile Candle's source inside this crate.

use super::Files::Only;
use super::{ALL, Rule};

pub const RULES: &[Rule] = &[
    Rule {
        reason: "Candle's source is not this crate's to lint, and the other rules leave some of it unused",
        files: Only(&["lib"]),
        edits: &[(
            "pub mod",
            "#[allow(warnings, missing_docs, clippy::all, rustdoc::all)] pub mod",
        )],
    },
    Rule {
        reason: "A macro that comes from an `include!` may not be named by its path",
        files: Only(&["mod"]),
        edits: &[("pub mod deepseek2;", "#[macro_use] pub mod deepseek2;")],
    },
    Rule {
        reason: "The same macro, where it is imported",
        files: ALL,
        edits: &[("use crate::serde_default_fn;", "")],
    },
];
