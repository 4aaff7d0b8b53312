//! The public functions of [`ops`].

use candle_core::shape::Dim;
use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::Activation;
pub use candle_nn::ops::*;

pub use super::dropout::{Dropout, dropout};
use super::embedding::Embedding;
use super::group_norm::GroupNorm;
use super::linear::Linear;
use crate::base::Window;
use crate::ops;
use crate::ops::activation::{self, Function, formulas};
pub use crate::ops::attention::Sdpa;
pub use crate::ops::cumsum::cumsum;
pub use crate::ops::formulas::{
    broadcast_add, broadcast_mul, cosine_similarity, masked_mean, normalize,
};
use crate::ops::pooling::{self, Score};
use crate::ops::resample;

/// `exp(x) / sum(exp(x))` along `dim`. Where all values along it are minus infinity, it gives NaN, as in PyTorch.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    ops::softmax::softmax(xs, dim, false)
}

/// [`softmax`] along the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    softmax(xs, D::Minus1)
}

/// `x - log(sum(exp(x)))` along `dim`.
pub fn log_softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    ops::softmax::softmax(xs, dim, true)
}

/// [`LayerNorm`](crate::LayerNorm) with the weight `alpha` and the bias `beta`.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    ops::row_norm::row_norm(xs, alpha, Some(beta), true, eps.into())
}

/// [`RmsNorm`](crate::RmsNorm) with the weight `alpha`.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    ops::row_norm::row_norm(xs, alpha, None, false, eps.into())
}

/// [`GroupNorm`](crate::GroupNorm) of `[N, C, ...]`, with a weight and a bias for each channel.
pub fn group_norm(
    xs: &Tensor,
    num_groups: usize,
    weight: &Tensor,
    bias: &Tensor,
    eps: f64,
) -> Result<Tensor> {
    let channels = weight.elem_count();
    GroupNorm::new(weight.clone(), bias.clone(), channels, num_groups, eps)?.forward(xs)
}

/// `xs · weightᵀ + bias`, as [`Linear`] computes it.
pub fn linear(xs: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    Linear::new(weight.clone(), bias.cloned()).forward(xs)
}

/// The rows of `weight` that `ids` name, as [`Embedding`] looks them up.
pub fn embedding(ids: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Embedding::new(weight.clone(), weight.dims().last().copied().unwrap_or(0)).forward(ids)
}

/// `x * sigmoid(x)`
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    activation::activate("silu", Function::Silu, xs, None)
}

/// GELU with the tanh approximation, as `Tensor::gelu`.
pub fn gelu(xs: &Tensor) -> Result<Tensor> {
    activation::activate("gelu", Function::GeluTanh, xs, None)
}

/// `x * Φ(x)`, where Φ is the standard normal distribution function.
pub fn gelu_erf(xs: &Tensor) -> Result<Tensor> {
    activation::activate("gelu_erf", Function::GeluErf, xs, None)
}

/// `silu(gate) * up`, for tensors of the same shape.
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    activation::activate("silu_mul", Function::Silu, gate, Some(up))
}

/// [`gelu`]`(gate) * up`, for tensors of the same shape.
pub fn gelu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    activation::activate("gelu_mul", Function::GeluTanh, gate, Some(up))
}

/// [`silu_mul`] of the two halves of the last dimension, with the gate first.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    activation::swiglu(xs)
}

/// What `activation.forward(xs)` computes, as one op with PyTorch's gradient.
pub fn activate(xs: &Tensor, activation: Activation) -> Result<Tensor> {
    activated(xs, None, activation)
}

/// [`activate`]`(gate, activation) * up`, for tensors of the same shape and any activation but `Swiglu`.
pub fn activate_mul(gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
    activated(gate, Some(up), activation)
}

fn activated(x: &Tensor, up: Option<&Tensor>, activation: Activation) -> Result<Tensor> {
    let by_kernel = |function, names: [&'static str; 2]| {
        activation::activate(names[usize::from(up.is_some())], function, x, up)
    };
    match activation {
        Activation::Gelu => by_kernel(Function::GeluErf, ["gelu_erf", "gelu_erf_mul"]),
        Activation::NewGelu | Activation::GeluPytorchTanh => {
            by_kernel(Function::GeluTanh, ["gelu", "gelu_mul"])
        }
        Activation::Relu => by_kernel(Function::Relu, ["relu", "relu_mul"]),
        Activation::Silu | Activation::Swish => by_kernel(Function::Silu, ["silu", "silu_mul"]),
        Activation::Sigmoid => by_kernel(Function::Sigmoid, ["sigmoid", "sigmoid_mul"]),
        Activation::Relu2 => formulas::RELU2.apply(x, up, &[]),
        Activation::Relu6 => formulas::RELU6.apply(x, up, &[]),
        Activation::HardSigmoid => formulas::HARD_SIGMOID.apply(x, up, &[]),
        Activation::HardSwish => formulas::HARD_SWISH.apply(x, up, &[]),
        Activation::Mish => formulas::MISH.apply(x, up, &[]),
        Activation::Elu(alpha) => formulas::ELU.apply(x, up, &[alpha, 1.0]),
        Activation::LeakyRelu(slope) => formulas::LEAKY_RELU.apply(x, up, &[slope]),
        Activation::Swiglu if up.is_none() => swiglu(x),
        Activation::Swiglu => {
            bail!("activate_mul: activation is Swiglu, expected an elementwise one such as Silu")
        }
    }
}

/// The hyperbolic tangent. Unlike `Tensor::tanh`, it is vectorised and threaded on the CPU.
pub fn tanh(xs: &Tensor) -> Result<Tensor> {
    formulas::TANH.apply(xs, None, &[])
}

/// `ln(1 + exp(x))`, which does not overflow.
pub fn softplus(xs: &Tensor) -> Result<Tensor> {
    formulas::SOFTPLUS.apply(xs, None, &[])
}

/// `1 / (1 + exp(-x))`
pub fn sigmoid(xs: &Tensor) -> Result<Tensor> {
    activate(xs, Activation::Sigmoid)
}

/// `(x + 3) / 6`, clamped to between 0 and 1.
pub fn hard_sigmoid(xs: &Tensor) -> Result<Tensor> {
    activate(xs, Activation::HardSigmoid)
}

/// `x * tanh(ln(1 + exp(x)))`
pub fn mish(xs: &Tensor) -> Result<Tensor> {
    activate(xs, Activation::Mish)
}

/// `x` where that is positive, and otherwise `x * negative_slope`.
pub fn leaky_relu(xs: &Tensor, negative_slope: f64) -> Result<Tensor> {
    activate(xs, Activation::LeakyRelu(negative_slope))
}

/// `gamma * x` where `x` is positive, and otherwise `gamma * alpha * (exp(x) - 1)`.
pub fn selu(xs: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    formulas::SELU.apply(xs, None, &[alpha.into(), gamma.into()])
}

/// [`selu`]`(gate, alpha, gamma) * up`, for tensors of the same shape.
pub fn selu_mul(gate: &Tensor, up: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    formulas::SELU.apply(gate, Some(up), &[alpha.into(), gamma.into()])
}

/// `a + b` for tensors of the same shape, such as a residual connection.
///
/// Unlike Candle's `+`, it keeps neither input alive, and its backward copies nothing.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    ops::add::add(a, b)
}

/// `xs` in another float dtype, such as bf16 for the activations of a model in mixed precision.
///
/// Unlike `Tensor::to_dtype`, it uses all threads, and does not keep its input alive.
pub fn to_dtype(xs: &Tensor, dtype: candle_core::DType) -> Result<Tensor> {
    ops::cast::to_dtype(xs, dtype)
}

/// Turns `[batch, time, heads * dim]` into `[batch, heads, time, dim]`, as [`sdpa`] takes it.
///
/// Unlike `reshape` and `transpose`, it does not keep its input alive, and its backward is one copy.
pub fn split_heads(xs: &Tensor, heads: usize) -> Result<Tensor> {
    ops::heads::split_heads(xs, heads)
}

/// Turns `[batch, heads, time, dim]` into `[batch, time, heads * dim]`: the inverse of [`split_heads`].
pub fn merge_heads(xs: &Tensor) -> Result<Tensor> {
    ops::heads::merge_heads(xs)
}

/// Turns `[batch, channels, ...]` into a contiguous `[batch, ..., channels]`, as for a norm over them.
///
/// Unlike `permute`, it does not keep its input alive, and its backward is one copy.
pub fn channels_last(xs: &Tensor) -> Result<Tensor> {
    ops::heads::channels_last(xs)
}

/// Turns `[batch, ..., channels]` into `[batch, channels, ...]`: the inverse of [`channels_last`].
pub fn channels_first(xs: &Tensor) -> Result<Tensor> {
    ops::heads::channels_first(xs)
}

/// Attention, `softmax(q kᵀ * scale + mask) v`, in memory that grows linearly with the lengths.
///
/// - `q` is `[batch, heads, queries, dim]`, `k` is `[batch, kv_heads, keys, dim]` and `v` is
///   `[batch, kv_heads, keys, v_dim]`, where `kv_heads` divides `heads`.
/// - `mask` is added to the scores. It broadcasts to `[batch, heads, queries, keys]`, and must not
///   require a gradient.
/// - With `do_causal`, the last query sees every key, and each earlier query one fewer, as a KV
///   cache needs. A query that sees no key gives zeros.
/// - Unless `softcapping` is 1, each score `s` becomes `softcapping * tanh(s / softcapping)` before
///   the mask is added.
///
/// [`Sdpa`] has more options: dropout, a boolean mask, a learned bias and a sliding window.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let cap = (softcapping != 1.0).then_some(softcapping.into());
    Sdpa::new().mask(mask).causal(do_causal).scale(scale.into()).softcap(cap).forward(q, k, v)
}

/// What [`MaxPool2d`](crate::MaxPool2d) computes.
pub fn max_pool2d(xs: &Tensor, window: Window) -> Result<Tensor> {
    pooling::select(xs, window, Score::Value)
}

/// What [`ClosestToTargetPool2d`](crate::ClosestToTargetPool2d) computes.
pub fn closest_to_target_pool2d(xs: &Tensor, window: Window, target: f64) -> Result<Tensor> {
    pooling::select(xs, window, Score::Closeness(target))
}

/// What [`MinChannelEnergyConv2d`](crate::MinChannelEnergyConv2d) computes.
pub fn min_channel_energy_conv2d(xs: &Tensor, window: Window) -> Result<Tensor> {
    pooling::select(xs, window, Score::LowChannelSum)
}

/// The mean of each window, per channel of `[B, C, H, W]`. Padding counts as zeros, as by default in
/// PyTorch; what a last window in ceil mode has beyond the padding does not count.
pub fn avg_pool2d(xs: &Tensor, window: Window) -> Result<Tensor> {
    resample::average(xs, window)
}

/// Averages `[B, C, H, W]` down to `[B, C, height, width]`. Output i of n covers the inputs from
/// `floor(i H / n)` up to `ceil((i + 1) H / n)`.
pub fn adaptive_avg_pool2d(xs: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    resample::adaptive_average(xs, [height, width])
}

/// Resizes `[B, C, L]` to any length. Output i copies input `floor(i L / len)`, found in f32 as
/// PyTorch does for f32 tensors.
pub fn upsample_nearest1d(xs: &Tensor, len: usize) -> Result<Tensor> {
    resample::nearest(xs, &[len])
}

/// Resizes `[B, C, H, W]` to any size, along each axis as [`upsample_nearest1d`] does.
pub fn upsample_nearest2d(xs: &Tensor, height: usize, width: usize) -> Result<Tensor> {
    resample::nearest(xs, &[height, width])
}

/// Resizes `[B, C, H, W]` to any size, as PyTorch's `interpolate` in the mode `bilinear`. The centres of
/// the corner pixels stay in place with `align_corners`, and their outer edges without it.
pub fn upsample_bilinear2d(
    xs: &Tensor,
    height: usize,
    width: usize,
    align_corners: bool,
) -> Result<Tensor> {
    resample::bilinear(xs, [height, width], align_corners)
}
