//! Losses whose prediction and target have the same shape and dtype. They never broadcast.

use candle_core::{Result, Tensor};

use super::{Loss, Reduction};
use crate::ops::pointwise_loss::{Formula, pointwise_loss};

macro_rules! loss {
    ($(#[$doc:meta])* $name:ident, $formula:ident $(, $weight:ident)?) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default)]
        pub struct $name {
            reduction: Reduction,
            $($weight: Option<Tensor>,)?
        }

        impl $name {
            /// The loss with [`Reduction::Mean`].
            pub fn new() -> Self {
                Self::default()
            }

            /// Sets how the terms are combined.
            #[must_use]
            pub fn reduction(mut self, reduction: Reduction) -> Self {
                self.reduction = reduction;
                self
            }
        }

        impl Loss for $name {
            fn forward(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
                let weight = None$(.or(self.$weight.as_ref()))?;
                pointwise_loss(Formula::$formula, prediction, target, weight, self.reduction)
            }
        }
    };
}

loss! {
    /// `(prediction - target)²` for tensors of the same shape. A mean over no elements is NaN.
    Mse, SquaredError
}

loss! {
    /// `-t ln p - (1 - t) ln(1 - p)` for probabilities `p` and targets `t` of the same shape.
    ///
    /// `p` and `1 - p` are each clamped to at least 1e-7, and `p` gets no gradient where either
    /// clamp acts. A mean over no elements is NaN.
    BinaryCrossEntropy, Binary
}

loss! {
    /// `-sum(t ln p)` over the last dimension, for probabilities `p` and one-hot or soft targets `t`.
    ///
    /// `p` is clamped as in [`BinaryCrossEntropy`]. The mean is over rows, and is 0 for no rows.
    CategoricalCrossEntropy, Categorical
}

loss! {
    /// [`BinaryCrossEntropy`] of `sigmoid(logits)`, exact for logits of any size, with no clamp.
    BinaryCrossEntropyWithLogits, Logits, pos_weight
}

impl BinaryCrossEntropyWithLogits {
    /// Multiplies the term of the positive class. The weight must broadcast to the shape of the
    /// logits, and must not require a gradient.
    #[must_use]
    pub fn pos_weight(self, pos_weight: Tensor) -> Self {
        Self { pos_weight: Some(pos_weight), ..self }
    }
}

/// `e² / 2` for an error `e = prediction - target` of at most `delta`, and `delta (|e| - delta / 2)` for
/// a larger one. A mean over no elements is NaN.
#[derive(Clone, Debug)]
pub struct Huber {
    delta: f64,
    reduction: Reduction,
}

impl Huber {
    /// The loss with [`Reduction::Mean`].
    pub fn new(delta: f64) -> Self {
        Self { delta, reduction: Reduction::Mean }
    }

    /// Sets how the terms are combined.
    #[must_use]
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }
}

impl Loss for Huber {
    fn forward(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        pointwise_loss(
            Formula::Huber { delta: self.delta },
            prediction,
            target,
            None,
            self.reduction,
        )
    }
}
