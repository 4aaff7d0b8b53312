//! Softmax and log-softmax along any dimension. With p = exp(x - max) / Σ exp(x - max):
//!
//! ```text
//! softmax:      y = p        dx = p (dy - Σ dy p)
//! log-softmax:  y = ln p     dx = dy - p Σ dy
//! ```
//!
//! In f32 and f64, softmax saves y, which the next op usually holds too. Otherwise backward makes p
//! again from x and the saved max and sum: in a half type, the rounding of y would cost several
//! percent of exp(y).

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::autograd::{self, Operator};
use crate::base::{Check, Fibers, Operand, compute_dtype};
use crate::cpu::Walk;
use crate::primitives::widened;

struct Softmax {
    name: &'static str,
    x: Operand,
    dim: usize,
    log: bool,
    /// Saved in place of x, if that is p.
    y: Option<Tensor>,
}

pub(crate) fn softmax(x: &Tensor, dim: impl Dim, log: bool) -> Result<Tensor> {
    let check = Check(if log { "log_softmax" } else { "softmax" });
    check.float("input", x)?;
    let dim = dim.to_index(x.shape(), check.0)?;
    autograd::apply(Softmax { name: check.0, x: Operand::new(x), dim, log, y: None })
}

/// The composition of log-softmax. The max is a constant, since the result does not depend on it.
pub(crate) fn compose_log_softmax(x: &Tensor, dim: usize) -> Result<Tensor> {
    let shifted = x.broadcast_sub(&x.detach().max_keepdim(dim)?)?;
    shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(dim)?.log()?)
}

impl Softmax {
    /// Whether a backward will need each fiber's max and sum.
    fn remakes_p(&self) -> bool {
        self.is_recorded() && (self.log || self.x.dtype() != compute_dtype(self.x.dtype()))
    }

    fn fibers(&self) -> Fibers {
        Fibers::along(self.x.dims(), self.dim)
    }
}

impl Operator for Softmax {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.x]
    }

    fn save(&mut self, y: &Tensor) {
        if !self.remakes_p() {
            self.x.forget();
            self.y = Some(y.clone());
        }
    }

    fn working_memory(&self) -> usize {
        let normalizers =
            if self.remakes_p() { 8 * self.fibers().count() * self.x.wide_size() } else { 0 };
        normalizers + 3 * Walk::new(self.fibers()).copy_memory(self.x.dtype())
    }

    fn compose(&self) -> Result<Tensor> {
        let log_p = compose_log_softmax(&widened(&self.x)?, self.dim)?;
        if self.log { log_p } else { log_p.exp()? }.to_dtype(self.x.dtype())
    }

    fn stock(&self) -> Result<Option<Tensor>> {
        let fits = !self.log && self.dim + 1 == self.x.rank();
        fits.then(|| candle_nn::ops::softmax_last_dim(&self.x.contiguous()?)).transpose()
    }
}
