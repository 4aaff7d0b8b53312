//! The fully connected op, with the leading dimensions of x flattened into rows:
//!
//! ```text
//! y = x wᵀ + b        dx = dy w        dw = dyᵀ x        db = Σ dy
//! ```

use candle_core::{Module, Result, Shape, Storage, Tensor};

use crate::autograd::{self, Factors, Gradient, Gradients, Kernels, Operator, Upstream};
use crate::base::quantized::{Quantized, require_floats, type_of};
use crate::base::{Check, Operand, require};
use crate::primitives::matmul::{LayerProduct, as_rows, product, summing_row};
use crate::primitives::quantized::to_floats;
use crate::primitives::{converted, require_room, widened};

const CHECK: Check = Check("linear");

struct Linear {
    x: Operand,
    weight: Operand,
    /// Unlike whether its gradient is wanted, this is the same under `no_grad`.
    is_frozen: bool,
    /// One value per output, unless there are none.
    bias: Option<Operand>,
}

/// Checks `x` against `weight`, and returns the shape of `x · weightᵀ`.
pub(super) fn product_dims(
    check: Check,
    name: &str,
    x: &Tensor,
    weight: &Tensor,
) -> Result<Vec<usize>> {
    check.float(name, x)?;
    require_floats(x)?;
    match Quantized::of(weight)? {
        // Its values have no dtype until they are read.
        Some(_) => check.device("weight", weight, x)?,
        None => check.parameter("weight", weight, x)?,
    }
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
        CHECK.parameter("bias", bias, x)?;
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
            let weight = if type_of(weight).is_some() { weight.clone() } else { widened(weight)? };
            let y = linear(&widened(x)?, &weight, None)?;
            CHECK.size("the output", shape.dims())?;
            require_room(shape.elem_count(), y.dtype(), y.device())?;
            return converted(
                &y.broadcast_add(&widened(&autograd::as_recorded(bias))?)?,
                x.dtype(),
            );
        }
    }
    autograd::apply(Linear {
        x: Operand::new(x),
        weight: Operand::new(weight),
        is_frozen: !weight.track_op(),
        bias: bias.map(Operand::new),
    })
}

impl Operator for Linear {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        [&self.x, &self.weight].into_iter().chain(&self.bias).collect()
    }

    fn save(&mut self, _: &Tensor) {
        self.x.save_if(self.weight.is_wanted());
        self.weight.save_if(self.x.is_wanted());
        self.bias.iter_mut().for_each(Operand::forget);
    }

    fn output_shape(&self) -> Shape {
        Shape::from(&self.x.dims()[..self.x.rank() - 1]).extend(&self.weight.dims()[..1])
    }

    fn working_memory(&self) -> usize {
        // The bias and its gradient.
        self.bias.as_ref().map_or(0, |bias| 24 * bias.elem_count())
    }

    fn compose(&self) -> Result<Tensor> {
        let x = widened(&self.x)?.reshape(((), self.weight.dim(1)?))?;
        let layer = candle_nn::Linear::new(
            to_floats(&self.weight, x.dtype())?.contiguous()?,
            self.bias.as_deref().map(widened).transpose()?,
        );
        layer.forward(&x)?.reshape(self.output_shape())?.to_dtype(self.x.dtype())
    }

    fn stock(&self) -> Result<Option<Tensor>> {
        // Candle's product takes a matrix whose rows or columns are contiguous.
        let dense = |matrix: &Tensor| match matrix.t()?.is_contiguous() {
            true => Ok(matrix.clone()),
            false => matrix.contiguous(),
        };
        let layer = candle_nn::Linear::new(dense(&self.weight)?, self.bias.as_deref().cloned());
        layer.forward(&dense(&as_rows(&self.x)?)?)?.reshape(self.output_shape()).map(Some)
    }
}

impl Kernels for Linear {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        let product = LayerProduct {
            x: &as_rows(&self.x)?,
            weight: &self.weight.detach().t()?,
            is_frozen: self.is_frozen,
            bias: self.bias.as_deref(),
            update: None,
        };
        Ok((product.multiply(self.x.dtype())?, ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Gradients> {
        let dy = as_rows(grad)?;
        let gradient = |(position, input): (usize, &Operand)| -> Result<Option<Gradient>> {
            let times = |a: &Tensor, b: &Tensor| {
                Ok(Gradient::new(product(a, b, None, input.dtype())?, input.shape()))
            };
            match position {
                _ if !input.is_wanted() => Ok(None),
                0 => {
                    let (weight, is_frozen) = (&self.weight.detach(), self.is_frozen);
                    let product =
                        LayerProduct { x: &dy, weight, is_frozen, bias: None, update: None };
                    Ok(Some(Gradient::new(product.multiply(input.dtype())?, input.shape())))
                }
                // A copy of a strided x is not worth holding.
                1 if !self.x.is_contiguous() => times(&dy.t()?, &as_rows(&self.x)?).map(Some),
                1 => {
                    let factors =
                        Factors::new(CHECK.0, [dy.clone(), as_rows(&self.x)?], input.dtype());
                    Ok(Some(Gradient::Factors(factors)))
                }
                _ => times(&summing_row(&dy)?, &dy).map(Some),
            }
        };
        self.inputs().into_iter().enumerate().map(gradient).collect()
    }
}
