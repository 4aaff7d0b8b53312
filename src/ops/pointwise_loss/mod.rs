//! Losses that are a sum of terms in one prediction p and its target t.
//!
//! ```text
//! squared error   (p - t)²
//! binary          -t ln p̃ - (1 - t) ln q̃          p̃ = max(p, 1e-7), q̃ = max(1 - p, 1e-7)
//! categorical     -t ln p̃, summed over the last dimension
//! logits          w t softplus(-p) + (1 - t) softplus(p)
//! Huber           c (p - t - c / 2)               c = p - t, clamped to ±δ
//! ```
//!
//! Where either clamp acts on a probability, the probability gets no gradient.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{D, Result, Shape, Tensor};

use super::activation::compose_softplus as softplus;
use crate::autograd::{self, Operator};
use crate::base::{Check, Operand, Reduction, compute_dtype, require};
use crate::cpu::pool;
use crate::primitives::{converted, widened};

const MIN_PROBABILITY: f64 = 1e-7;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Formula {
    SquaredError,
    Binary,
    Categorical,
    Logits,
    Huber { delta: f64 },
}

impl Formula {
    /// δ, or the w of logits that have no weights.
    fn setting(self) -> f64 {
        if let Self::Huber { delta } = self { delta } else { 1.0 }
    }
}

struct PointwiseLoss {
    name: &'static str,
    formula: Formula,
    prediction: Operand,
    target: Operand,
    /// Has the trailing dimensions of the prediction, so it repeats along the flat elements.
    pos_weight: Option<Tensor>,
    reduction: Reduction,
}

pub(crate) fn pointwise_loss(
    formula: Formula,
    prediction: &Tensor,
    target: &Tensor,
    pos_weight: Option<&Tensor>,
    reduction: Reduction,
) -> Result<Tensor> {
    let check = Check(match formula {
        Formula::SquaredError => "mse",
        Formula::Binary => "binary_cross_entropy",
        Formula::Categorical => "categorical_cross_entropy",
        Formula::Logits => "binary_cross_entropy_with_logits",
        Formula::Huber { .. } => "huber",
    });
    if let Formula::Huber { delta } = formula {
        require!(check, delta >= 0.0, "delta is {delta}, expected 0 or more");
    }
    check.float("prediction", prediction)?;
    check.min_rank("prediction", prediction, usize::from(formula == Formula::Categorical))?;
    check.operand("target", target, prediction)?;
    check.shape("target", target, prediction.dims())?;
    let pos_weight = pos_weight.map(|weight| repeating(check, weight, prediction)).transpose()?;
    let (prediction, target) = (Operand::new(prediction), Operand::new(target));
    autograd::apply(PointwiseLoss {
        name: check.0,
        formula,
        prediction,
        target,
        pos_weight,
        reduction,
    })
}

/// `weight` broadcast to the fewest trailing dimensions of `prediction` that hold it.
fn repeating(check: Check, weight: &Tensor, prediction: &Tensor) -> Result<Tensor> {
    check.constant("pos_weight", weight, prediction)?;
    require!(
        check,
        weight.broadcast_as(prediction.shape()).is_ok(),
        "pos_weight has shape {:?}, expected one that broadcasts to {:?}",
        weight.dims(),
        prediction.dims()
    );
    let dims = &weight.dims()[weight.dims().iter().take_while(|&&dim| dim == 1).count()..];
    let trailing = &prediction.dims()[prediction.rank() - dims.len()..];
    converted(&weight.detach(), compute_dtype(prediction.dtype()))?
        .reshape(dims)?
        .broadcast_as(trailing)
}

impl PointwiseLoss {
    /// The shape of the unreduced loss.
    fn term_dims(&self) -> &[usize] {
        let dims = self.prediction.dims();
        &dims[..dims.len() - usize::from(self.formula == Formula::Categorical)]
    }

    fn term_count(&self) -> usize {
        self.term_dims().iter().product()
    }

    /// How many neighbouring elements share one output, unless all of them do.
    fn row_len(&self) -> usize {
        if self.reduction == Reduction::None {
            self.prediction.elem_count() / self.term_count()
        } else {
            1
        }
    }

    fn scale(&self) -> f64 {
        self.reduction.scale(self.term_count() as f64)
    }
}

impl Operator for PointwiseLoss {
    fn name(&self) -> &'static str {
        self.name
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.prediction, &self.target]
    }

    fn constants(&self) -> Vec<&Tensor> {
        self.pos_weight.iter().collect()
    }

    fn output_shape(&self) -> Shape {
        self.reduction.output_shape(self.term_dims())
    }

    fn empty_value(&self) -> f64 {
        // As in PyTorch, a mean over no elements is NaN. The class losses give 0 for no rows.
        let undefined = self.reduction == Reduction::Mean && self.formula != Formula::Categorical;
        if undefined { f64::NAN } else { 0.0 }
    }

    fn working_memory(&self) -> usize {
        let (row_len, size) = (self.row_len(), self.prediction.wide_size());
        let weights = 4 * (self.pos_weight.as_ref().map_or(0, Tensor::elem_count) + row_len) * size;
        let by_row = self.reduction == Reduction::None && row_len > 1;
        let rows = if by_row {
            32 * self.term_count()
                + 6 * pool::threads_for(self.term_count(), self.prediction.elem_count())
                    * row_len
                    * size
        } else {
            0
        };
        weights + rows
    }

    fn compose(&self) -> Result<Tensor> {
        let (p, t) = (widened(&self.prediction)?, widened(&self.target)?);
        let clamped_logs = || -> Result<[Tensor; 2]> {
            let clamped = p.lt(MIN_PROBABILITY)?.maximum(&(1.0 - &p)?.lt(MIN_PROBABILITY)?)?;
            let p = clamped.where_cond(&p.detach(), &p)?;
            let log =
                |p: &Tensor| clamped.where_cond(&p.detach().clamp(MIN_PROBABILITY, 1.0)?, p)?.log();
            Ok([log(&p)?, log(&(1.0 - &p)?)?])
        };
        let terms = match self.formula {
            Formula::SquaredError => (&p - &t)?.sqr()?,
            Formula::Binary => {
                let [log_p, log_q] = clamped_logs()?;
                (((&t - 1.0)? * log_q)? - (&t * log_p)?)?
            }
            Formula::Categorical => (&t * &clamped_logs()?[0])?.sum(D::Minus1)?.neg()?,
            Formula::Huber { delta } => {
                let error = (&p - &t)?;
                let limited = error.detach().clamp(-delta, delta)?;
                let clamped = error.abs()?.le(delta)?.where_cond(&error, &limited)?;
                (&clamped * (error - (&clamped / 2.0)?)?)?
            }
            Formula::Logits => {
                let positive =
                    self.pos_weight.as_ref().map_or(Ok(t.clone()), |w| t.broadcast_mul(w))?;
                ((positive * softplus(&p.neg()?)?)? + ((1.0 - &t)? * softplus(&p)?)?)?
            }
        };
        self.reduction.compose(terms, self.term_count() as f64)?.to_dtype(self.prediction.dtype())
    }
}
