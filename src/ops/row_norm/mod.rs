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

use crate::autograd::{self, Operator};
use crate::base::{Check, Fibers, Operand, require};
use crate::cpu::Walk;
use crate::ops::moments::Standardizer;
use crate::primitives::widened;

struct RowNorm {
    name: &'static str,
    x: Operand,
    weight: Operand,
    bias: Option<Operand>,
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
    autograd::apply(RowNorm {
        name: check.0,
        x: Operand::new(x),
        weight: Operand::new(weight),
        bias: bias.map(Operand::new),
        centred,
        eps,
    })
}

impl RowNorm {
    fn rows(&self) -> Fibers {
        Fibers::rows(self.x.elem_count() / self.weight.elem_count(), self.weight.elem_count())
    }

    fn trains_parameters(&self) -> bool {
        self.inputs()[1..].iter().any(|parameter| parameter.is_wanted())
    }
}

impl Operator for RowNorm {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Operand> {
        [&self.x, &self.weight].into_iter().chain(&self.bias).collect()
    }

    fn save(&mut self, _: &Tensor) {
        self.bias.iter_mut().for_each(Operand::forget);
    }

    fn working_memory(&self) -> usize {
        let (rows, walk) = (self.rows(), Walk::new(self.rows()).summing_columns());
        let partial_sums =
            if self.trains_parameters() { 2 * walk.column_sum_len(false) + 4 } else { 0 };
        let columns = (partial_sums + 3) * rows.len * self.x.wide_size();
        3 * rows.outer * size_of::<Standardizer>() + columns + 3 * walk.copy_memory(self.x.dtype())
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

    fn stock(&self) -> Result<Option<Tensor>> {
        if self.weight.rank() > 1 || self.centred != self.bias.is_some() {
            return Ok(None);
        }
        let (x, weight, eps) = (self.x.contiguous()?, self.weight.contiguous()?, self.eps as f32);
        match &self.bias {
            Some(bias) => {
                candle_nn::ops::layer_norm(&x, &weight, &bias.contiguous()?, eps).map(Some)
            }
            None => candle_nn::ops::rms_norm(&x, &weight, eps).map(Some),
        }
    }
}
