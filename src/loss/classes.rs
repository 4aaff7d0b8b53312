//! Cross-entropy of logits.

use std::fmt;
use std::sync::Arc;

use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};

use super::{Loss, Reduction};
use crate::ops::cross_entropy::linear::linear_cross_entropy;
use crate::ops::cross_entropy::{Options, cross_entropy};
use crate::primitives::widened;

/// `-sum(target * log_softmax(logits))` over the classes, as PyTorch's `CrossEntropyLoss`.
///
/// The logits have any rank, with the classes last unless [`class_dim`](Self::class_dim) says
/// otherwise. The target holds either class indices (u8, u32, i32 or i64) and lacks that dimension,
/// or probabilities of the same shape and dtype as the logits.
///
/// An ignored row adds nothing and gets a zero gradient, whatever it holds. A class with no target
/// weight adds nothing, even at a logit of minus infinity. The mean divides by the total weight of
/// the target classes, or for probabilities by the number of rows; it is 0 if that is 0.
#[derive(Clone)]
pub struct CrossEntropy {
    options: Options,
    class_dim: Arc<dyn Dim + Send + Sync>,
}

impl CrossEntropy {
    /// The mean over rows, with no smoothing or weights, ignoring the target -100.
    pub fn new() -> Self {
        let options = Options {
            reduction: Reduction::Mean,
            ignore_index: -100,
            smoothing: 0.0,
            weight: None,
            is_unrounded: false,
        };
        Self { options, class_dim: Arc::new(D::Minus1) }
    }

    /// Sets how the rows' losses are combined.
    #[must_use]
    pub fn reduction(mut self, reduction: Reduction) -> Self {
        self.options.reduction = reduction;
        self
    }

    /// Ignores rows with this target instead of -100. The largest u32 is always ignored.
    #[must_use]
    pub fn ignore_index(mut self, index: i64) -> Self {
        self.options.ignore_index = index;
        self
    }

    /// Spreads this share of each target, from 0 to 1, evenly over the classes.
    #[must_use]
    pub fn label_smoothing(mut self, smoothing: f64) -> Self {
        self.options.smoothing = smoothing;
        self
    }

    /// Weighs each class. The tensor has the shape `[classes]`, and must not require a gradient.
    #[must_use]
    pub fn weight(mut self, weight: Tensor) -> Self {
        self.options.weight = Some(weight);
        self
    }

    /// Gives the loss of f16 or bf16 inputs in f32. In bf16, a loss between 4 and 8 would move in steps of 0.03.
    #[must_use]
    pub fn unrounded(mut self) -> Self {
        self.options.is_unrounded = true;
        self
    }

    /// Sets the dimension of the classes, such as `1` for `[N, C, H, W]`, or `D::Minus2`.
    #[must_use]
    pub fn class_dim(mut self, dim: impl Dim + Send + Sync + 'static) -> Self {
        self.class_dim = Arc::new(dim);
        self
    }

    /// The loss of the logits `hidden · weightᵀ + bias`, which are made for a sixteenth of the rows
    /// at a time, and at least 256 rows.
    ///
    /// `hidden` is `[..., features]`, `weight` is `[classes, features]` and `bias` is `[classes]`, so
    /// the classes come last. With a mean or a sum, this call already computes any
    /// gradients; evaluate under [`no_grad`](crate::no_grad) if no backward will follow.
    pub fn forward_linear(
        &self,
        hidden: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        target: &Tensor,
    ) -> Result<Tensor> {
        let dim = self.class_dim.to_index(hidden.shape(), "cross_entropy: class_dim of hidden")?;
        linear_cross_entropy(hidden, weight, bias, target, dim, &self.options)
    }
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for CrossEntropy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CrossEntropy").field("options", &self.options).finish_non_exhaustive()
    }
}

impl Loss for CrossEntropy {
    fn forward(&self, logits: &Tensor, target: &Tensor) -> Result<Tensor> {
        let dim = self.class_dim.to_index(logits.shape(), "cross_entropy: class_dim of logits")?;
        if self.options.is_unrounded {
            let target = if target.dtype().is_float() { widened(target)? } else { target.clone() };
            return cross_entropy(&widened(logits)?, &target, dim, &self.options);
        }
        cross_entropy(logits, target, dim, &self.options)
    }
}
