//! A frozen `Linear` layer and its LoRA as one op. With u as x after dropout, and s as the scale:
//!
//! ```text
//! t = u aᵀ          y = x wᵀ + bias + t (s b)ᵀ
//! dt = dy (s b)     dx = dy w      du = dt a      da = dtᵀ u      db = s dyᵀ t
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

    fn scaled_b(&self) -> Result<Tensor> {
        self.b.detach() * self.scale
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
        let t = thin_product(&as_rows(self.u())?, &self.a.detach().t()?)?;
        let product = LayerProduct {
            x: &as_rows(&self.x)?,
            weight: &self.weight.t()?,
            is_frozen: true,
            bias: self.bias.as_ref(),
            update: Some([&t, &self.scaled_b()?.t()?]),
        };
        Ok((product.multiply(self.x.dtype())?, t))
    }

    fn backward(&self, t: &Tensor, grad: &Upstream) -> Result<Gradients> {
        let (dy, a) = (as_rows(grad)?, self.a.detach());
        let dt = thin_product(&dy, &self.scaled_b()?)?;
        let gradient_of = |input: &Operand, storage: &dyn Fn() -> Result<Storage>| {
            input.is_wanted().then(|| Ok(Gradient::new(storage()?, input.shape()))).transpose()
        };
        let input_gradient =
            |x: &Tensor, weight: &Tensor, is_frozen, update: Option<[&Tensor; 2]>| {
                LayerProduct { x, weight, is_frozen, bias: None, update }.multiply(self.x.dtype())
            };
        let update = self.dropped.is_none().then_some([&dt, &a]);
        let mut gradients = [
            gradient_of(&self.b, &|| copy_of(&(thin_product(&t.t()?, &dy)? * self.scale)?.t()?)),
            gradient_of(&self.a, &|| copy_of(&thin_product(&dt.t()?, &as_rows(self.u())?)?)),
            gradient_of(&self.x, &|| input_gradient(&dy, &self.weight, true, update)),
        ];
        gradients.reverse();
        let du =
            self.dropped.iter().map(|u| gradient_of(u, &|| input_gradient(&dt, &a, false, None)));
        gradients.into_iter().chain(du).collect()
    }
}
