//! Losses that are formulas on `fuse`. Their prediction and target have the same shape and dtype.

use candle_core::{Result, Tensor};

use super::{Loss, Reduction};
use crate::base::Check;
use crate::fuse::{Builtin, Expr};

/// A loss's terms, each times setting 0. Its own settings follow that.
struct Terms {
    check: Check,
    formula: Builtin<2>,
}

macro_rules! terms {
    ($name:literal, $formula:expr) => {
        Terms {
            check: Check($name),
            formula: Builtin::new(|[p, t]| $formula(p, t) * Expr::setting(0)),
        }
    };
}

impl Terms {
    fn reduced(
        &self,
        inputs: [&Tensor; 2],
        reduction: Reduction,
        settings: &[f64],
    ) -> Result<Tensor> {
        self.reduced_over(inputs, reduction, settings, inputs[0].elem_count())
    }

    /// A mean divides by `count`.
    fn reduced_over(
        &self,
        inputs: [&Tensor; 2],
        reduction: Reduction,
        settings: &[f64],
        count: usize,
    ) -> Result<Tensor> {
        let (check, [prediction, target]) = (self.check, inputs);
        check.float("prediction", prediction)?;
        check.operand("target", target, prediction)?;
        check.shape("target", target, prediction.dims())?;
        let settings = [&[reduction.scale(count as f64)], settings].concat();
        match reduction {
            Reduction::None => self.formula.apply(check, inputs, &settings),
            Reduction::Mean if count == 0 => {
                self.formula.sum(check, inputs, &settings, &[])? * f64::NAN
            }
            _ => self.formula.sum(check, inputs, &settings, &[]),
        }
    }
}

macro_rules! with_reduction {
    () => {
        /// Sets how the terms are combined.
        #[must_use]
        pub fn reduction(mut self, reduction: Reduction) -> Self {
            self.reduction = reduction;
            self
        }
    };
}

/// `|prediction - target|`. A mean over no elements is NaN.
#[derive(Clone, Debug, Default)]
pub struct L1 {
    reduction: Reduction,
}

impl L1 {
    /// The loss with [`Reduction::Mean`].
    pub fn new() -> Self {
        Self::default()
    }

    with_reduction!();
}

impl Loss for L1 {
    fn forward(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        static TERMS: Terms = terms!("l1", |p: Expr, t| Expr::abs(p - t));
        TERMS.reduced([prediction, target], self.reduction, &[])
    }
}

/// `e² / (2 beta)` for an error `e = prediction - target` below `beta`, and `|e| - beta / 2` for a larger one.
/// A mean over no elements is NaN.
#[derive(Clone, Debug)]
pub struct SmoothL1 {
    beta: f64,
    reduction: Reduction,
}

impl SmoothL1 {
    /// The loss with [`Reduction::Mean`]. PyTorch's default `beta` is 1, and 0 gives [`L1`].
    pub fn new(beta: f64) -> Self {
        Self { beta, reduction: Reduction::Mean }
    }

    with_reduction!();
}

fn smooth_l1(prediction: Expr, target: Expr) -> Expr {
    let (error, beta) = (prediction - target, Expr::setting(1));
    // A NaN takes the square's branch, whose gradient shows it.
    error.abs().ge(beta).select(error.abs() - 0.5 * beta, error.sqr() * (0.5 / beta))
}

impl Loss for SmoothL1 {
    fn forward(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        static TERMS: Terms = terms!("smooth_l1", smooth_l1);
        TERMS.check.nonnegative("beta", self.beta)?;
        TERMS.reduced([prediction, target], self.reduction, &[self.beta])
    }
}

/// The Kullback-Leibler divergence `t (ln t - p)`, for log-probabilities `p` and target probabilities `t`.
///
/// As in PyTorch, the mean is over all elements, and is NaN for none. For the divergence of each sample, which is
/// what distillation wants, call [`batch_mean`](Self::batch_mean). A target of 0 adds nothing.
#[derive(Clone, Debug, Default)]
pub struct KlDiv {
    reduction: Reduction,
    is_by_batch: bool,
    has_log_target: bool,
}

impl KlDiv {
    /// The loss with [`Reduction::Mean`].
    pub fn new() -> Self {
        Self::default()
    }

    with_reduction!();

    /// Makes the mean divide by the size of the first dimension, as PyTorch's `batchmean` does.
    #[must_use]
    pub fn batch_mean(self) -> Self {
        Self { is_by_batch: true, ..self }
    }

    /// Takes log-probabilities as the target too.
    #[must_use]
    pub fn log_target(self) -> Self {
        Self { has_log_target: true, ..self }
    }
}

/// For a target's probability and its logarithm.
fn divergence(prediction: Expr, target: Expr, log_target: Expr) -> Expr {
    target.select(target * (log_target - prediction), 0.0)
}

impl Loss for KlDiv {
    fn forward(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        static PLAIN: Terms = terms!("kl_div", |p, t: Expr| divergence(p, t, t.log()));
        static LOGARITHMIC: Terms = terms!("kl_div", |p, t: Expr| divergence(p, t.exp(), t));
        let count = match prediction.dims().first() {
            Some(&batch) if self.is_by_batch => batch,
            _ => prediction.elem_count(),
        };
        let terms = if self.has_log_target { &LOGARITHMIC } else { &PLAIN };
        terms.reduced_over([prediction, target], self.reduction, &[], count)
    }
}

/// The focal loss of logits and targets from 0 to 1, as torchvision's `sigmoid_focal_loss`: the binary cross-entropy
/// times `(1 - p)^gamma`, where `p` is the probability given to the target. Easy examples then weigh little.
///
/// Unlike there, the default is the mean, which is NaN for no elements.
#[derive(Clone, Debug)]
pub struct Focal {
    alpha: Option<f64>,
    gamma: f64,
    reduction: Reduction,
}

impl Focal {
    /// The loss with an `alpha` of 0.25, a `gamma` of 2 and [`Reduction::Mean`].
    pub fn new() -> Self {
        Self { alpha: Some(0.25), gamma: 2.0, reduction: Reduction::Mean }
    }

    with_reduction!();

    /// Weighs the positive class by `alpha` and the negative one by `1 - alpha`, or with `None` both by 1.
    #[must_use]
    pub fn alpha(self, alpha: Option<f64>) -> Self {
        Self { alpha, ..self }
    }

    /// Sets the exponent. With 0, easy examples weigh as much as any.
    #[must_use]
    pub fn gamma(self, gamma: f64) -> Self {
        Self { gamma, ..self }
    }
}

impl Default for Focal {
    fn default() -> Self {
        Self::new()
    }
}

/// `focus` gives the weight of an example from the probability of missing its target.
fn focal(logit: Expr, target: Expr, focus: fn(Expr) -> Expr) -> Expr {
    let blend =
        |if_positive: Expr, if_negative: Expr| target * if_positive + (1.0 - target) * if_negative;
    let cross_entropy = blend((-logit).softplus(), logit.softplus());
    let miss = blend((-logit).sigmoid(), logit.sigmoid());
    blend(Expr::setting(1), Expr::setting(2)) * focus(miss) * cross_entropy
}

impl Loss for Focal {
    fn forward(&self, logits: &Tensor, target: &Tensor) -> Result<Tensor> {
        static SQUARED: Terms = terms!("focal", |p, t| focal(p, t, Expr::sqr));
        // For a small exponent, the slope at a miss that has underflowed would be infinite.
        static ANY: Terms =
            terms!("focal", |p, t| focal(p, t, |miss| miss.maximum(1e-30).pow(Expr::setting(3))));
        ANY.check.fraction("alpha", self.alpha.unwrap_or(0.0))?;
        ANY.check.nonnegative("gamma", self.gamma)?;
        let [positive, negative] = self.alpha.map_or([1.0; 2], |alpha| [alpha, 1.0 - alpha]);
        let terms = if self.gamma == 2.0 { &SQUARED } else { &ANY };
        terms.reduced([logits, target], self.reduction, &[positive, negative, self.gamma])
    }
}
