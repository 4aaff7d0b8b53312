//! The functions that have kernels of their own, and each in plain Candle calls. `curves.rs` and `curves.cuh` have them for the kernels.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use candle_core::{Result, Tensor};

pub(super) const GELU_LINEAR: f64 = FRAC_2_SQRT_PI * SQRT_2;
pub(super) const GELU_CUBIC: f64 = GELU_LINEAR * 0.044715;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Function {
    Silu,
    GeluTanh,
    GeluErf,
    Sigmoid,
    Relu,
}

impl Function {
    /// These forms keep NaN, do not overflow, and have PyTorch's slopes at the kinks.
    pub(crate) fn compose(self, x: &Tensor) -> Result<Tensor> {
        let sigmoid = |x: &Tensor| (x / 2.0)?.tanh()?.affine(0.5, 0.5);
        match self {
            Self::Silu => x * sigmoid(x)?,
            Self::GeluTanh => x * sigmoid(&(x.sqr()?.affine(GELU_CUBIC, GELU_LINEAR)? * x)?)?,
            Self::GeluErf => x * (x * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?,
            Self::Sigmoid => sigmoid(x),
            Self::Relu => x.le(0.0)?.where_cond(&x.zeros_like()?, x),
        }
    }

    /// Candle's own kernel.
    pub(super) fn stock(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Silu => x.silu(),
            Self::GeluTanh => x.gelu(),
            Self::GeluErf => x.gelu_erf(),
            Self::Sigmoid => candle_nn::ops::sigmoid(&x.contiguous()?),
            Self::Relu => x.relu(),
        }
    }
}

/// ln(1 + eˣ) = m + ln(exp(x - m) + exp(-m)) for any constant m, which has no kink and no overflow.
pub(crate) fn compose_softplus(x: &Tensor) -> Result<Tensor> {
    let m = x.detach().relu()?;
    ((x - &m)?.exp()? + m.neg()?.exp()?)?.log()? + m
}
