//! The update `scale b a` of a matrix.

use candle_core::{Result, Tensor, Var};

use super::fused::LoraLinear;
use crate::autograd;
use crate::base::modes::{Mode, Precision, mode, with_precision};
use crate::base::{Check, Operand};
use crate::ops::dropout::dropout;
use crate::ops::embedding::lookup;
use crate::ops::linear::{linear, product_dims};
use crate::primitives::widened;

#[derive(Debug)]
pub(crate) struct LowRank {
    /// PEFT's A and B, of the weight's compute type.
    pub factors: [Var; 2],
    /// A table's factors are those of its transpose.
    pub is_of_table: bool,
    pub scale: f64,
    pub dropout: f32,
}

impl LowRank {
    /// `[rank, columns]` and `[rows, rank]`
    pub fn a_and_b(&self) -> Result<[Tensor; 2]> {
        let [first, second] = &self.factors;
        Ok(match self.is_of_table {
            true => [second.t()?, first.t()?],
            false => [first.as_tensor().clone(), second.as_tensor().clone()],
        })
    }

    fn dropped_share(&self) -> f32 {
        if mode() == Mode::Training { self.dropout } else { 0.0 }
    }

    /// The layer of a constant weight, and of a constant bias for each output, with this update.
    pub(super) fn layer(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (check, [a, b], share) = (Check("linear"), self.a_and_b()?, self.dropped_share());
        product_dims(check, "input", x, weight)?;
        check.parameter("lora_A", &a, x)?;
        bias.map(|bias| check.parameter("bias", bias, x)).transpose()?;
        let dropped = (share > 0.0).then(|| dropout(x, share)).transpose()?;
        autograd::apply(LoraLinear {
            x: Operand::new(x),
            dropped: dropped.as_ref().map(Operand::new),
            a: Operand::new(&a),
            b: Operand::new(&b),
            scale: self.scale,
            weight: weight.clone(),
            bias: bias.cloned(),
        })
    }

    /// `scale dropout(x) aᵀ`, and b.
    pub(super) fn term(&self, x: &Tensor) -> Result<[Tensor; 2]> {
        let [a, b] = self.a_and_b()?;
        let narrow = linear(&dropout(&widened(x)?, self.dropped_share())?, &a, None)?;
        Ok([(narrow * self.scale)?, b])
    }

    /// These rows of the update.
    pub(super) fn look_up(&self, ids: &Tensor, padding: Option<usize>) -> Result<Tensor> {
        let [a, b] = self.a_and_b()?;
        linear(&(lookup(&b, b.dim(1)?, ids, padding)? * self.scale)?, &a.t()?, None)
    }

    pub(super) fn update(&self) -> Result<Tensor> {
        let [a, b] = self.a_and_b()?.map(|factor| factor.detach());
        with_precision(Precision::Full, || linear(&(b * self.scale)?, &a.t()?, None))
    }
}
