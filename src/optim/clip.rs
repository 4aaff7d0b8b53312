//! Limits the size of a gradient.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};

use crate::base::{Check, require};
use crate::primitives::{to_host, update};

const CHECK: Check = Check("clip_grad_norm");

/// Scales the gradients of `vars` so that their joint L2 norm is at most `max_norm`, and returns
/// the norm that they had. The order of `vars` does not change a bit of the result.
///
/// As in PyTorch, the factor is `max_norm / (norm + 1e-6)`, and a norm that is not finite spoils
/// the gradients: test the returned norm, and skip that step. On a GPU this waits for the device.
pub fn clip_grad_norm(grads: &mut GradStore, vars: &[Var], max_norm: f64) -> Result<f64> {
    require!(CHECK, max_norm >= 0.0, "max_norm is {max_norm}, expected 0 or more");
    let vars: Vec<&Var> = super::distinct(vars).collect();
    let mut sums = Vec::new();
    for gradient in vars.iter().filter_map(|var| grads.get(var)) {
        CHECK.float("a gradient", gradient)?;
        sums.push(update::square_sum(gradient)?);
    }
    let mut squares = sums.iter().map(|sum| Ok(to_host(sum)?[0])).collect::<Result<Vec<f64>>>()?;
    squares.sort_by(f64::total_cmp);
    let norm = squares.iter().fold(0.0, |total, square| total + square).sqrt();
    let factor = max_norm / (norm + 1e-6);
    if factor < 1.0 || norm.is_nan() {
        for var in vars {
            // A new tensor, since the caller may hold a clone of the old one.
            let scaled: Option<Tensor> =
                grads.get(var).map(|gradient| update::scaled(gradient, factor)).transpose()?;
            scaled.and_then(|scaled| grads.insert(var, scaled));
        }
    }
    Ok(norm)
}
