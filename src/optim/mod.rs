//! Optimizers, schedules and gradient clipping.
//!
//! [`AdamW`] and [`SGD`] are two update rules on one [`Driver`], whose page lists what both can do.

mod accumulation;
mod adamw;
mod clip;
mod driver;
mod loss_scale;
mod parallel;
mod ranks;
mod rule;
mod schedule;
mod sgd;
mod state_file;

use std::collections::HashSet;

pub use adamw::AdamW;
use candle_core::Var;
pub use candle_nn::optim::*;
pub use clip::clip_grad_norm;
pub use driver::Driver;
pub use schedule::Schedule;
pub use sgd::{ParamsSGD, SGD};

/// The float variables, each once: tied weights may be listed twice.
fn distinct(vars: &[Var]) -> impl Iterator<Item = &Var> {
    let mut seen = HashSet::new();
    vars.iter().filter(move |var| var.dtype().is_float() && seen.insert(var.id()))
}
