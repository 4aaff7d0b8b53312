//! An optimizer's step: each variable and its state change in place, in one pass.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod state;

use candle_core::{Device, Result, Tensor, Var};
pub(crate) use state::{Moment, State};

use super::gradients::{Squares, clip_factor};
use super::tensors::by_device;
use super::{checks, copy_of, on_cpu, untracked};
use crate::base::{has_kernels, note_change};

/// An update of the variable p and its moments m and v by the gradient g.
#[derive(Clone, Copy)]
pub enum Formula {
    /// ```text
    /// m += (g - m) blend1      v += (g² - v) blend2      p = p decay - rate m / (√v unbias + eps)
    /// ```
    Adam { blend1: f64, blend2: f64, decay: f64, rate: f64, unbias: f64, eps: f64 },
    /// ```text
    /// g += p weight_decay      m = m momentum + g      p -= g rate_of_g + m rate_of_m
    /// ```
    Momentum { weight_decay: f64, momentum: f64, rate_of_g: f64, rate_of_m: f64 },
    /// ```text
    /// p -= (g + p weight_decay) rate
    /// ```
    Descent { weight_decay: f64, rate: f64 },
}

impl Formula {
    pub(crate) fn moment_count(self) -> usize {
        match self {
            Self::Adam { .. } => 2,
            Self::Momentum { .. } => 1,
            Self::Descent { .. } => 0,
        }
    }
}

pub(crate) struct Update {
    pub var: Var,
    /// Contiguous, of the variable's dtype or its compute type, and apart from every variable.
    /// It and the state are on the [`home`](super::home) of the variable's device.
    pub gradient: Tensor,
    pub state: State,
    pub formula: Formula,
    /// Counts this variable's steps from 1.
    pub step: u64,
}

impl Update {
    fn moments(&self) -> &[Moment] {
        &self.state.moments[..self.formula.moment_count()]
    }

    /// Decides the roundings of a moment that is stored in bytes.
    fn seed(&self, moment: usize) -> u32 {
        (self.step.wrapping_mul(2).wrapping_add(moment as u64) as u32).wrapping_mul(0x632b_e5ab)
    }
}

/// A limit that the GPU applies itself, so that the update need not wait for the host to read the norm.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
struct Limit<'a> {
    squares: &'a Tensor,
    max_norm: f64,
}

/// Applies the updates, with each gradient times `factor`. On the CPU it calls `complete` with each
/// variable just before it reads that gradient.
pub(crate) fn apply(
    updates: &[&Update],
    factor: f64,
    complete: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<()> {
    checks::settle()?;
    run(updates, factor, None, complete)
}

/// The same for complete gradients, which are also clipped by the norm in `squares`. It returns that norm, and
/// changes nothing if it is not finite.
pub(crate) fn apply_clipped(
    updates: &[&Update],
    squares: &Squares,
    factor: f64,
    max_norm: f64,
) -> Result<f64> {
    if let Some(on_gpu) = squares.on_one_gpu() {
        run(updates, factor, Some(Limit { squares: on_gpu, max_norm }), &|_| Ok(()))?;
        return Ok(squares.norm()? * factor);
    }
    let norm = squares.norm()? * factor;
    if norm.is_finite() {
        apply(updates, factor * clip_factor(norm, max_norm).min(1.0), &|_| Ok(()))?;
    }
    Ok(norm)
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
fn run(
    updates: &[&Update],
    factor: f64,
    limit: Option<Limit>,
    complete: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<()> {
    let span = || tracing::trace_span!("step", op = "optimizer").entered();
    for (device, updates) in by_device(updates.iter().copied(), |update| &update.gradient) {
        updates.iter().for_each(|update| note_change(&update.var));
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => {
                let _span = span();
                cuda::apply(&device, &updates, factor, limit)?
            }
            _ => updates.into_iter().try_for_each(|update| {
                complete(&update.var)?;
                let _span = span();
                on_host(update, factor)
            })?,
        }
    }
    Ok(())
}

/// On a device without kernels, the variable comes to the host and goes back.
fn on_host(update: &Update, factor: f64) -> Result<()> {
    let var = &update.var;
    if has_kernels(var.device()) {
        return on_cpu!(var, cpu::apply(var, update, factor));
    }
    let values = untracked(copy_of(&var.detach().to_device(&Device::Cpu)?)?, var.shape());
    on_cpu!(var, cpu::apply(&values, update, factor))?;
    var.set(&values.to_device(var.device())?)
}
