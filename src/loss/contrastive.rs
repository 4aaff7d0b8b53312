//! The loss that trains embeddings on pairs.

use candle_core::{D, Result, Tensor};

use super::{Loss, Reduction};
use crate::base::{Check, require};
use crate::fuse::{Builtin, Expr};
use crate::ops::add::add;
use crate::ops::cast::{cast_up, to_dtype};
use crate::ops::formulas::normalize;
use crate::ops::linear::linear;

/// The in-batch contrastive loss, also called InfoNCE or `MultipleNegativesRankingLoss`: the cross-entropy with which
/// each anchor picks its own candidate, by their scaled cosine similarity.
///
/// The anchors are `[batch, dim]`, and the target is the candidates. Its row i belongs to anchor i, and any rows
/// after the batch are negatives for all. The mean over no anchors is 0.
#[derive(Clone, Debug)]
pub struct InBatchContrastive {
    scale: f64,
    is_symmetric: bool,
    reduction: Reduction,
}

impl InBatchContrastive {
    /// The loss with a scale of 20, as in sentence-transformers, and [`Reduction::Mean`].
    pub fn new() -> Self {
        Self { scale: 20.0, is_symmetric: false, reduction: Reduction::Mean }
    }

    /// Sets what the similarities are multiplied by: one over the temperature.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Averages it with the loss with which each candidate picks its anchor, as CLIP does.
    #[must_use]
    pub fn symmetric(self) -> Self {
        Self { is_symmetric: true, ..self }
    }

    /// Sets how the anchors' terms are combined.
    #[must_use]
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }
}

impl Default for InBatchContrastive {
    fn default() -> Self {
        Self::new()
    }
}

impl Loss for InBatchContrastive {
    fn forward(&self, anchors: &Tensor, candidates: &Tensor) -> Result<Tensor> {
        let check = Check("in_batch_contrastive");
        check.finite("scale", self.scale)?;
        check.float("anchors", anchors)?;
        check.operand("candidates", candidates, anchors)?;
        require!(
            check,
            matches!((anchors.dims(), candidates.dims()), ([batch, dim], [count, other]) if count >= batch && dim == other),
            "the anchors have shape {:?} and the candidates {:?}, expected [batch, dim] and [batch or more, dim]",
            anchors.dims(),
            candidates.dims()
        );
        let unit = |rows: &Tensor| normalize(&cast_up(rows)?, D::Minus1);
        let (batch, cosines) =
            (anchors.dims()[0], linear(&unit(anchors)?, &unit(candidates)?, None)?);
        let mut terms = self.picking(check, &cosines)?;
        let mut share = self.reduction.scale(batch as f64);
        if self.is_symmetric && batch > 0 {
            terms = add(&terms, &self.picking(check, &cosines.narrow(1, 0, batch)?.t()?)?)?;
            share /= 2.0;
        }
        static SHARE: Builtin<1> = Builtin::new(|[term]| term * Expr::setting(0));
        let loss = match self.reduction {
            Reduction::None => SHARE.apply(check, [&terms], &[share])?.squeeze(1)?,
            _ => SHARE.sum(check, [&terms], &[share], &[])?,
        };
        to_dtype(&loss, anchors.dtype())
    }
}

impl InBatchContrastive {
    /// For each row, the cross-entropy of picking the column of the same number. Class indices would have a GPU wait
    /// for their check.
    fn picking(&self, check: Check, cosines: &Tensor) -> Result<Tensor> {
        static TERM: Builtin<3> = Builtin::new(|[cosines, row, column]| {
            let scores = cosines * Expr::setting(0);
            let shifted = scores - scores.row_max().detach();
            shifted.exp().row_sum().log() - row.eq(column).select(shifted, 0.0).row_sum()
        });
        let numbers = |count: usize| match count {
            0 => Tensor::zeros(0, cosines.dtype(), cosines.device()),
            _ => Tensor::arange(0, count as u32, cosines.device())?.to_dtype(cosines.dtype()),
        };
        let (rows, columns) = cosines.dims2()?;
        TERM.apply(
            check,
            [cosines, &numbers(rows)?.unsqueeze(1)?, &numbers(columns)?],
            &[self.scale],
        )
    }
}
