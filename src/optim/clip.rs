//! Limits the size of a gradient.

use candle_core::backprop::GradStore;
use candle_core::{Result, Var};

use crate::base::{Check, require};
use crate::primitives::gradients::{self, Squares};

const CHECK: Check = Check("clip_grad_norm");

/// Scales the gradients of `vars` so that their joint L2 norm is at most `max_norm`, and returns
/// the norm that they had. The order of `vars` does not change a bit of the result.
///
/// As in PyTorch, the factor is `max_norm / (norm + 1e-6)`, and a norm that is not finite spoils
/// the gradients: test the returned norm, and skip that step. On a GPU this waits for the device, once.
///
/// An optimizer's [`with_max_norm`](super::Driver::with_max_norm) does both, and copies no gradient.
pub fn clip_grad_norm(grads: &mut GradStore, vars: &[Var], max_norm: f64) -> Result<f64> {
    require!(CHECK, max_norm >= 0.0, "max_norm is {max_norm}, expected 0 or more");
    let (vars, mut tensors): (Vec<_>, Vec<_>) =
        super::distinct(vars).filter_map(|var| Some((var, grads.get(var)?.clone()))).unzip();
    tensors.iter().try_for_each(|gradient| CHECK.float("a gradient", gradient))?;
    let norm = Squares::of(&tensors)?.norm()?;
    let factor = gradients::clip_factor(norm, max_norm);
    if factor < 1.0 || norm.is_nan() {
        // New tensors, since the caller may hold clones of the old ones.
        gradients::scale(&mut tensors, factor)?;
        vars.into_iter().zip(tensors).for_each(|(var, scaled)| drop(grads.insert(var, scaled)));
    }
    Ok(norm)
}
