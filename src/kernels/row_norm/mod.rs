//! LayerNorm and RmsNorm. With r = 1 / √(variance + eps), x̂ = (x - mean) r and g = dy w:
//!
//! ```text
//! y  = x̂ w + b
//! dx = r (g - mean(g) - x̂ mean(g x̂))      dw = Σ dy x̂      db = Σ dy
//! ```
//!
//! RmsNorm takes the mean as zero, which also drops mean(g).

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Result, Tensor};

use crate::base::{Check, Fibers, require};
use crate::op::{self, Operator};
use crate::primitives::widened;

struct RowNorm {
    name: &'static str,
    x: Tensor,
    weight: Tensor,
    bias: Option<Tensor>,
    centred: bool,
    eps: f64,
}

pub(crate) fn row_norm(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    centred: bool,
    eps: f64,
) -> Result<Tensor> {
    let check = Check(if centred { "layer_norm" } else { "rms_norm" });
    check.float("input", x)?;
    check.parameter("weight", weight, x)?;
    check.min_rank("weight", weight, 1)?;
    require!(
        check,
        x.dims().ends_with(weight.dims()),
        "input has shape {:?}, expected it to end with the shape of weight, {:?}",
        x.dims(),
        weight.dims()
    );
    if let Some(bias) = bias {
        check.parameter("bias", bias, x)?;
        check.shape("bias", bias, weight.dims())?;
    }
    check.nonnegative("eps", eps)?;
    op::apply(RowNorm {
        name: check.0,
        x: x.clone(),
        weight: weight.clone(),
        bias: bias.cloned(),
        centred,
        eps,
    })
}

impl RowNorm {
    fn rows(&self) -> Fibers {
        Fibers::rows(self.x.elem_count() / self.weight.elem_count(), self.weight.elem_count())
    }

    fn trains_parameters(&self) -> bool {
        self.inputs()[1..].iter().any(|parameter| parameter.track_op())
    }
}

impl Operator for RowNorm {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Tensor> {
        [&self.x, &self.weight].into_iter().chain(&self.bias).collect()
    }

    fn compose(&self) -> Result<Tensor> {
        let mut x = widened(&self.x)?.reshape(((), self.weight.elem_count()))?;
        if self.centred {
            x = x.broadcast_sub(&x.mean_keepdim(1)?)?;
        }
        let deviation = (x.sqr()?.mean_keepdim(1)? + self.eps)?.sqrt()?;
        let standard = x.broadcast_div(&deviation)?.reshape(self.x.shape())?;
        let mut y = standard.broadcast_mul(&widened(&self.weight)?)?;
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(&widened(bias)?)?;
        }
        y.to_dtype(self.x.dtype())
    }

    fn stock(&self) -> Option<Tensor> {
        let (x, weight) = (self.x.contiguous().ok()?, self.weight.contiguous().ok()?);
        match (&self.bias, self.centred) {
            (Some(bias), true) => {
                candle_nn::ops::layer_norm(&x, &weight, bias, self.eps as f32).ok()
            }
            (None, false) => candle_nn::ops::rms_norm(&x, &weight, self.eps as f32).ok(),
            _ => None,
        }
    }
}
