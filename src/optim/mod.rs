//! Optimizers and gradient clipping.

mod adamw;
mod clip;
mod state_file;

use std::collections::HashSet;

pub use adamw::AdamW;
use candle_core::Var;
pub use candle_nn::optim::*;
pub use clip::clip_grad_norm;

/// The float variables, each once: tied weights may be listed twice.
fn distinct(vars: &[Var]) -> impl Iterator<Item = &Var> {
    let mut seen = HashSet::new();
    vars.iter().filter(move |var| var.dtype().is_float() && seen.insert(var.id()))
}
