//! The update `scale b a` of a matrix.

use candle_core::{Result, Tensor, Var};

use crate::base::modes::{Mode, Precision, mode, with_precision};
use crate::ops::dropout::dropout;
use crate::ops::embedding::lookup;
use crate::ops::linear::linear;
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
    fn a_and_b(&self) -> Result<[Tensor; 2]> {
        let [first, second] = &self.factors;
        Ok(match self.is_of_table {
            true => [second.t()?, first.t()?],
            false => [first.as_tensor().clone(), second.as_tensor().clone()],
        })
    }

    /// `scale dropout(x) aᵀ`, and b.
    pub(super) fn term(&self, x: &Tensor) -> Result<[Tensor; 2]> {
        let share = if mode() == Mode::Training { self.dropout } else { 0.0 };
        let [a, b] = self.a_and_b()?;
        let narrow = linear(&dropout(&widened(x)?, share)?, &a, None)?;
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
