//! Softmax and log-softmax along any dimension. With p = exp(x - max) / Σ exp(x - max):
//!
//! ```text
//! softmax:      y = p        dx = p (dy - Σ dy p)
//! log-softmax:  y = ln p     dx = dy - p Σ dy
//! ```
//!
//! Backward makes p again from x and the saved max and sum. That reads no more memory than taking
//! it from y, and y has been rounded, which in a half type costs several percent of exp(y).

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};

use crate::base::{Check, Fibers};
use crate::op::{self, Operator};
use crate::primitives::widened;

struct Softmax {
    name: &'static str,
    x: Tensor,
    dim: usize,
    log: bool,
}

pub(crate) fn softmax(x: &Tensor, dim: impl Dim, log: bool) -> Result<Tensor> {
    let check = Check(if log { "log_softmax" } else { "softmax" });
    check.float("input", x)?;
    let dim = dim.to_index(x.shape(), check.0)?;
    op::apply(Softmax { name: check.0, x: x.clone(), dim, log })
}

/// The composition of log-softmax. The max is a constant, since the result does not depend on it.
pub(crate) fn compose_log_softmax(x: &Tensor, dim: usize) -> Result<Tensor> {
    let shifted = x.broadcast_sub(&x.detach().max_keepdim(dim)?)?;
    shifted.broadcast_sub(&shifted.exp()?.sum_keepdim(dim)?.log()?)
}

impl Softmax {
    fn fibers(&self) -> Fibers {
        Fibers::along(self.x.dims(), self.dim)
    }
}

impl Operator for Softmax {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Tensor> {
        vec![&self.x]
    }

    fn compose(&self) -> Result<Tensor> {
        let log_p = compose_log_softmax(&widened(&self.x)?, self.dim)?;
        if self.log { log_p } else { log_p.exp()? }.to_dtype(self.x.dtype())
    }

    fn stock(&self) -> Option<Tensor> {
        let fits = !self.log && self.dim + 1 == self.x.rank();
        fits.then(|| candle_nn::ops::softmax_last_dim(&self.x.contiguous()?)).and_then(Result::ok)
    }
}
