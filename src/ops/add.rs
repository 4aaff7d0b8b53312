//! The sum of two tensors. Both get the output's gradient as it is, and nothing is saved.

use candle_core::{Result, Storage, Tensor};

use crate::autograd::{self, Gradient, Gradients, Kernels, Operator, Upstream};
use crate::base::{Check, Operand};
use crate::primitives::update;

const CHECK: Check = Check("add");

struct Add {
    a: Operand,
    b: Operand,
}

pub(crate) fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    CHECK.float("a", a)?;
    CHECK.operand("b", b, a)?;
    CHECK.shape("b", b, a.dims())?;
    autograd::apply(Add { a: Operand::new(a), b: Operand::new(b) })
}

impl Operator for Add {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.a, &self.b]
    }

    fn save(&mut self, _: &Tensor) {
        self.a.forget();
        self.b.forget();
    }

    fn compose(&self) -> Result<Tensor> {
        self.a.add(&self.b)
    }
}

impl Kernels for Add {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        Ok((update::add(&self.a, &self.b)?, ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Gradients> {
        let shared = || Some(Gradient::Shared(Tensor::clone(grad)));
        Ok(vec![shared(), shared()])
    }
}
