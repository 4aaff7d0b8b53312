//! Losses. The prediction always comes first, and a float target that requires a gradient gets one too.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use candle_fused::loss::{self, CrossEntropy, Loss};
//!
//! let logits = Tensor::new(&[[0f32, 0.0], [5.0, 1.0]], &Device::Cpu)?;
//! let classes = Tensor::new(&[0i64, -100], &Device::Cpu)?;
//! let smoothed = CrossEntropy::new().label_smoothing(0.1).forward(&logits, &classes)?;
//! let by_name = loss::get("cross_entropy")?.forward(&logits, &classes)?;
//! assert_eq!(by_name.to_scalar::<f32>()?, 2f32.ln());
//! # Ok::<(), candle_core::Error>(())
//! ```

mod classes;
mod contrastive;
mod elementwise;
mod formulas;
mod registry;

use candle_core::{Result, Tensor};

pub use crate::base::Reduction;
pub use classes::CrossEntropy;
pub use contrastive::InBatchContrastive;
pub use elementwise::{
    BinaryCrossEntropy, BinaryCrossEntropyWithLogits, CategoricalCrossEntropy, Huber, Mse,
};
pub use formulas::{Focal, KlDiv, L1, SmoothL1};
pub use registry::{get, names};

/// A function of a prediction and its target. Any such closure is one.
pub trait Loss: Send + Sync {
    /// The loss, in the prediction's dtype.
    fn forward(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor>;
}

impl<F: Fn(&Tensor, &Tensor) -> Result<Tensor> + Send + Sync> Loss for F {
    fn forward(&self, prediction: &Tensor, target: &Tensor) -> Result<Tensor> {
        self(prediction, target)
    }
}

/// [`Mse`] with its defaults.
pub fn mse(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    Mse::new().forward(inp, target)
}

/// [`CrossEntropy`] with its defaults: classes last, and targets of -100 or the largest u32 ignored.
pub fn cross_entropy(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    CrossEntropy::new().forward(inp, target)
}

/// [`BinaryCrossEntropyWithLogits`] with its defaults.
pub fn binary_cross_entropy_with_logit(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    BinaryCrossEntropyWithLogits::new().forward(inp, target)
}

/// The mean of [`Huber`].
pub fn huber(inp: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    Huber::new(delta).forward(inp, target)
}

/// [`L1`] with its defaults.
pub fn l1(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    L1::new().forward(inp, target)
}

/// The mean of [`SmoothL1`].
pub fn smooth_l1(inp: &Tensor, target: &Tensor, beta: f64) -> Result<Tensor> {
    SmoothL1::new(beta).forward(inp, target)
}

/// The mean of `-inp[.., target]`, for log-probabilities with the classes last. As in
/// [`cross_entropy`], targets of -100 or the largest u32 are ignored, and no rows give 0.
pub fn nll(inp: &Tensor, target: &Tensor) -> Result<Tensor> {
    crate::ops::cross_entropy::nll::nll(inp, target)
}
