//! A frozen `Linear` layer and its LoRA as one op. With u as x after dropout, and s as the scale:
//!
//! ```text
//! t = s u aᵀ      y = x wᵀ + bias + t bᵀ
//! r = s dy b      dx = dy w      du = r a      da = rᵀ u      db = dyᵀ t
//! ```
//!
//! Each sum of two products is made in one pass, and rounded once. Without dropout, dx and du are such a sum.

use candle_core::{Result, Shape, Storage, Tensor};

use crate::autograd::{Gradient, Gradients, Kernels, Operator, Upstream};
use crate::base::Operand;
use crate::ops::linear::linear;
use crate::primitives::matmul::{LayerProduct, as_rows, thin_product};
use crate::primitives::{copy_of, widened};

pub(super) struct LoraLinear {
    pub x: Operand,
    /// x after dropout, if that acts.
    pub dropped: Option<Operand>,
    /// `[rank, inputs]` and `[outputs, rank]`, of the compute type.
    pub a: Operand,
    pub b: Operand,
    pub scale: f64,
    /// Constants, with a bias for each output.
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl LoraLinear {
    fn u(&self) -> &Operand {
        self.dropped.as_ref().unwrap_or(&self.x)
    }
}

impl Operator for LoraLinear {
    fn name(&self) -> &'static str {
        "lora_linear"
    }

    fn inputs(&self) -> Vec<&Operand> {
        [&self.x, &self.a, &self.b].into_iter().chain(&self.dropped).collect()
    }

    fn constants(&self) -> Vec<&Tensor> {
        vec![&self.weight]
    }

    fn save(&mut self, _: &Tensor) {
        self.x.save_if(self.dropped.is_none());
    }

    fn output_shape(&self) -> Shape {
        Shape::from(&self.x.dims()[..self.x.rank() - 1]).extend(&self.weight.dims()[..1])
    }

    fn compose(&self) -> Result<Tensor> {
        let narrow = linear(&widened(self.u())?, &self.a, None)?;
        let base = linear(&self.x, &self.weight, self.bias.as_ref())?;
        (widened(&base)? + linear(&(narrow * self.scale)?, &self.b, None)?)?.to_dtype(base.dtype())
    }
}

impl Kernels for LoraLinear {
    /// t
    type Saved = Tensor;

    fn forward(&self) -> Result<(Storage, Tensor)> {
        let t = thin_product(&as_rows(self.u())?, &self.a.detach().t()?, self.scale)?;
        let product = LayerProduct {
            x: &as_rows(&self.x)?,
            weight: &self.weight.t()?,
            is_frozen: true,
            bias: self.bias.as_ref(),
            update: Some([&t, &self.b.detach().t()?]),
        };
        Ok((product.multiply(self.x.dtype())?, t))
    }

    fn backward(&self, t: &Tensor, grad: &Upstream) -> Result<Gradients> {
        let (dy, a) = (as_rows(grad)?, self.a.detach());
        let r = thin_product(&dy, &self.b.detach(), self.scale)?;
        let like_x = |product: LayerProduct| {
            Ok(Gradient::new(product.multiply(self.x.dtype())?, self.x.shape()))
        };
        let gradient = |position: usize| match position {
            0 => {
                let update = self.dropped.is_none().then_some([&r, &a]);
                like_x(LayerProduct {
                    x: &dy,
                    weight: &self.weight,
                    is_frozen: true,
                    bias: None,
                    update,
                })
            }
            1 => thin_product(&r.t()?, &as_rows(self.u())?, 1.0).map(Gradient::Own),
            2 => {
                Ok(Gradient::new(copy_of(&thin_product(&t.t()?, &dy, 1.0)?.t()?)?, self.b.shape()))
            }
            _ => like_x(LayerProduct {
                x: &r,
                weight: &a,
                is_frozen: false,
                bias: None,
                update: None,
            }),
        };
        // From the last, so that all which read dy come while it is in the cache, and dx is there for the next op.
        let inputs = self.inputs().into_iter().enumerate().rev();
        let mut gradients = inputs
            .map(|(position, input)| input.is_wanted().then(|| gradient(position)).transpose())
            .collect::<Result<Gradients>>()?;
        gradients.reverse();
        Ok(gradients)
    }
}
