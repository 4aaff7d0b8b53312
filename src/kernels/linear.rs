//! The fully connected op, with the leading dimensions of x flattened into rows:
//!
//! ```text
//! y = x wᵀ + b        dx = dy w        dw = dyᵀ x        db = Σ dy
//! ```

use candle_core::{Module, Result, Shape, Storage, Tensor};

use crate::base::{Check, require};
use crate::op::{self, Backward, Kernels, Operator};
use crate::primitives::matmul::{as_rows, product, summing_row};
use crate::primitives::{untracked, widened};

const CHECK: Check = Check("linear");

struct Linear {
    x: Tensor,
    weight: Tensor,
    /// One value per output, unless there are none.
    bias: Option<Tensor>,
}

/// Checks `x` against `weight`, and returns the shape of `x · weightᵀ`.
pub(super) fn product_dims(
    check: Check,
    name: &str,
    x: &Tensor,
    weight: &Tensor,
) -> Result<Vec<usize>> {
    check.float(name, x)?;
    check.operand("weight", weight, x)?;
    require!(
        check,
        weight.rank() == 2,
        "weight has shape {:?}, expected [outputs, inputs]",
        weight.dims()
    );
    let (outputs, inputs) = weight.dims2()?;
    require!(
        check,
        x.dims().last() == Some(&inputs),
        "{name} has shape {:?}, expected [..., {inputs}] for a weight of shape {:?}",
        x.dims(),
        weight.dims()
    );
    let dims = [&x.dims()[..x.rank() - 1], &[outputs]].concat();
    check.size("the output", &dims)?;
    Ok(dims)
}

pub(crate) fn linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let dims = product_dims(CHECK, "input", x, weight)?;
    if let Some(bias) = bias {
        CHECK.operand("bias", bias, x)?;
        let Ok(shape) = Shape::from(&dims[..]).broadcast_shape_binary_op(bias.shape(), CHECK.0)
        else {
            candle_core::bail!(
                "{}: bias has shape {:?}, expected one that broadcasts with {dims:?}",
                CHECK.0,
                bias.dims()
            )
        };
        let is_fused = if dims.contains(&0) {
            shape.dims() == dims
        } else {
            bias.dims() == &dims[dims.len() - 1..] && x.elem_count() > 0
        };
        if !is_fused {
            // In the compute type, so that the output is rounded once and db is summed in f32.
            let y = linear(&widened(x)?, &widened(weight)?, None)?;
            return y.broadcast_add(&widened(bias)?)?.to_dtype(x.dtype());
        }
    }
    op::apply(Linear { x: x.clone(), weight: weight.clone(), bias: bias.cloned() })
}

impl Operator for Linear {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Tensor> {
        [&self.x, &self.weight].into_iter().chain(&self.bias).collect()
    }

    fn output_shape(&self) -> Shape {
        Shape::from(&self.x.dims()[..self.x.rank() - 1]).extend(&self.weight.dims()[..1])
    }

    fn when_empty(&self) -> Option<f64> {
        (self.x.elem_count() == 0 || self.weight.elem_count() == 0).then_some(0.0)
    }

    fn compose(&self) -> Result<Tensor> {
        let x = widened(&self.x)?.reshape(((), self.weight.dim(1)?))?;
        let layer = candle_nn::Linear::new(
            widened(&self.weight)?.contiguous()?,
            self.bias.as_ref().map(widened).transpose()?,
        );
        layer.forward(&x)?.reshape(self.output_shape())?.to_dtype(self.x.dtype())
    }

    fn stock(&self) -> Option<Tensor> {
        let layer = candle_nn::Linear::new(self.weight.clone(), self.bias.clone());
        layer.forward(&as_rows(&self.x).ok()?).ok()?.reshape(self.output_shape()).ok()
    }
}

impl Kernels for Linear {
    fn run(self) -> Result<(Storage, Backward)> {
        let (weight, dtype) = (self.weight.detach(), self.x.dtype());
        let y = product(&as_rows(&self.x)?, &weight.t()?, self.bias.as_ref(), dtype)?;
        let backward = move |grad: &Tensor| {
            let dy = as_rows(grad)?;
            let gradient = |(position, input): (usize, &Tensor)| -> Result<Option<Tensor>> {
                let (a, b) = match position {
                    _ if !input.track_op() => return Ok(None),
                    0 => (dy.clone(), weight.clone()),
                    1 => (dy.t()?, as_rows(&self.x)?),
                    _ => (summing_row(&dy)?, dy.clone()),
                };
                Ok(Some(untracked(product(&a, &b, None, dtype)?, input.shape())))
            };
            self.inputs().into_iter().enumerate().map(gradient).collect()
        };
        Ok((y, Box::new(backward)))
    }
}
