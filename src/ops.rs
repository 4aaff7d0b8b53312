//! Functions on tensors: the fused ones of this crate, and the rest of candle-nn's.

use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor};
pub use candle_nn::ops::*;

use crate::kernels;

/// `exp(x) / sum(exp(x))` along `dim`. A fiber that is all minus infinity gives NaN, as in PyTorch.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    kernels::softmax::softmax(xs, dim, false)
}

/// [`softmax`] along the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    softmax(xs, D::Minus1)
}

/// `x - log(sum(exp(x)))` along `dim`.
pub fn log_softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    kernels::softmax::softmax(xs, dim, true)
}

/// [`LayerNorm`](crate::LayerNorm) with the weight `alpha` and the bias `beta`.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    kernels::row_norm::row_norm(xs, alpha, Some(beta), true, eps.into())
}

/// [`RmsNorm`](crate::RmsNorm) with the weight `alpha`.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    kernels::row_norm::row_norm(xs, alpha, None, false, eps.into())
}
