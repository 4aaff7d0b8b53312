//! Work on all the gradients of a step. On CUDA each call is a launch or two, whatever their number.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Device, Result, Tensor};

use super::tensors::by_device;
use super::update::{self, cpu};
use super::{checks, filled, in_place, on_cpu, to_host, untracked, widened};

/// Scalars that add up to the square of a norm, still on their devices.
pub(crate) struct Squares {
    sums: Vec<Tensor>,
    /// Whether the gathered checks are in them: a fault makes a sum NaN. If not, those have passed.
    holds_checks: bool,
}

impl Squares {
    pub fn of<'a>(gradients: impl IntoIterator<Item = &'a Tensor>) -> Result<Self> {
        let _span = tracing::trace_span!("step", op = "norm").entered();
        let mut squares = Self { sums: Vec::new(), holds_checks: false };
        for (device, gradients) in by_device(gradients, |gradient| gradient) {
            match &device {
                #[cfg(feature = "cuda")]
                Device::Cuda(gpu) => {
                    let faults = checks::faults_on(&device);
                    squares.sums.push(cuda::square_sum(gpu, &gradients, faults.as_ref())?);
                    squares.holds_checks |= faults.is_some();
                }
                _ => {
                    for gradient in gradients {
                        squares.sums.push(square_sum(gradient)?);
                    }
                }
            }
        }
        if !squares.holds_checks {
            checks::settle()?;
        }
        Ok(squares)
    }

    /// The f64 scalar that has them all, if one GPU has that.
    pub fn on_one_gpu(&self) -> Option<&Tensor> {
        self.sums.first().filter(|sum| self.sums.len() == 1 && sum.device().is_cuda())
    }

    /// Those of a norm that is known already.
    pub fn of_norm(norm: f64) -> Result<Self> {
        Ok(Self { sums: vec![Tensor::new(norm * norm, &Device::Cpu)?], holds_checks: false })
    }

    /// Waits for the devices. The order of the gradients does not change a bit of the result.
    pub fn norm(&self) -> Result<f64> {
        let sums = self.sums.iter().map(|sum| Ok(to_host(sum)?[0]));
        let mut sums = sums.collect::<Result<Vec<f64>>>()?;
        if sums.iter().any(|sum| sum.is_nan()) {
            checks::settle()?;
        } else if self.holds_checks {
            checks::passed();
        }
        sums.sort_by(f64::total_cmp);
        Ok(sums.iter().fold(0.0, |total, sum| total + sum).sqrt())
    }
}

fn square_sum(x: &Tensor) -> Result<Tensor> {
    match x.device() {
        Device::Cpu => Ok(untracked(on_cpu!(x, cpu::total(x, true))?, ())),
        _ => widened(&x.detach())?.sqr()?.sum_all(),
    }
}

/// What scales a gradient of this norm down to `max_norm`, as in PyTorch. At 1 or more, it fits already.
pub(crate) fn clip_factor(norm: f64, max_norm: f64) -> f64 {
    max_norm / (norm + 1e-6)
}

/// Replaces each tensor by a new one, `factor` times as large and rounded once.
pub(crate) fn scale(gradients: &mut [Tensor], factor: f64) -> Result<()> {
    for (device, gradients) in by_device(gradients, |gradient| gradient) {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &device {
            cuda::scale(device, gradients, factor)?;
            continue;
        }
        for x in gradients {
            *x = match device {
                Device::Cpu => untracked(on_cpu!(x, cpu::scaled(x, factor))?, x.shape()),
                _ => (widened(&x.detach())? * factor)?.to_dtype(x.dtype())?,
            };
        }
    }
    Ok(())
}

/// A gradient that may get its values only when `complete` is called for its variable.
pub(crate) struct Addition<'a> {
    pub var: &'a Tensor,
    /// Contiguous, on the [`home`](super::home) of the variable's device. `None` where it has become the total,
    /// which then only lacks the factor.
    pub gradient: Option<Tensor>,
    /// Of the compute type, on that device.
    pub total: Tensor,
}

/// Adds `factor` times each gradient to its total.
pub(crate) fn accumulate(
    additions: &[Addition],
    factor: f64,
    complete: &dyn Fn(&Tensor) -> Result<()>,
) -> Result<()> {
    checks::settle()?;
    // A gradient that has become the total needs no pass to be multiplied by 1.
    let unfinished =
        additions.iter().filter(|addition| addition.gradient.is_some() || factor != 1.0);
    for (device, additions) in by_device(unfinished, |addition| &addition.total) {
        match &device {
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => cuda::accumulate(device, &additions, factor)?,
            _ => additions.into_iter().try_for_each(|Addition { var, gradient, total }| {
                complete(var)?;
                let Some(gradient) = gradient else {
                    return update::scale(
                        total,
                        &untracked(filled(factor, 1, total.dtype(), &device)?, ()),
                    );
                };
                in_place(total, |sums| {
                    on_cpu!(total, cpu::add_into(sums.on_cpu(), gradient, factor))
                })
            })?,
        }
    }
    Ok(())
}
