//! The functions, and each in plain Candle calls. `curves.rs` and `curves.cuh` have them for the kernels.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use candle_core::{Result, Tensor};
use candle_nn::Activation;

use crate::base::Check;

pub(super) const GELU_LINEAR: f64 = FRAC_2_SQRT_PI * SQRT_2;
pub(super) const GELU_CUBIC: f64 = GELU_LINEAR * 0.044715;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Function {
    Silu,
    GeluTanh,
    GeluErf,
    Sigmoid,
    Mish,
    Relu,
    Relu6,
    ReluSquared,
    HardSigmoid,
    HardSwish,
    LeakyRelu { slope: f64 },
    Elu { alpha: f64, scale: f64 },
}

impl Function {
    /// The function, with its name alone and as a gate. `None` for SwiGLU, which is not elementwise.
    pub fn of(activation: Activation) -> Option<(Self, [&'static str; 2])> {
        macro_rules! named {
            ($function:expr, $name:literal) => {
                Some(($function, [$name, concat!($name, "_mul")]))
            };
        }
        match activation {
            Activation::Gelu => named!(Self::GeluErf, "gelu_erf"),
            Activation::NewGelu | Activation::GeluPytorchTanh => named!(Self::GeluTanh, "gelu"),
            Activation::Relu => named!(Self::Relu, "relu"),
            Activation::Relu2 => named!(Self::ReluSquared, "relu2"),
            Activation::Relu6 => named!(Self::Relu6, "relu6"),
            Activation::Silu | Activation::Swish => named!(Self::Silu, "silu"),
            Activation::Sigmoid => named!(Self::Sigmoid, "sigmoid"),
            Activation::HardSigmoid => named!(Self::HardSigmoid, "hard_sigmoid"),
            Activation::HardSwish => named!(Self::HardSwish, "hard_swish"),
            Activation::Mish => named!(Self::Mish, "mish"),
            Activation::Elu(alpha) => named!(Self::Elu { alpha, scale: 1.0 }, "elu"),
            Activation::LeakyRelu(slope) => named!(Self::LeakyRelu { slope }, "leaky_relu"),
            Activation::Swiglu => None,
        }
    }

    pub(super) fn require_sound(self, check: Check) -> Result<()> {
        match self {
            Self::LeakyRelu { slope } => check.finite("negative_slope", slope),
            Self::Elu { alpha, scale } => {
                check.finite("alpha", alpha).and(check.finite("gamma", scale))
            }
            _ => Ok(()),
        }
    }

    /// These forms keep NaN, do not overflow, and have PyTorch's slopes at the kinks.
    pub(crate) fn compose(self, x: &Tensor) -> Result<Tensor> {
        let zeros = x.zeros_like()?;
        let sigmoid = |x: &Tensor| (x / 2.0)?.tanh()?.affine(0.5, 0.5);
        let relu = |x: &Tensor| x.le(0.0)?.where_cond(&zeros, x);
        let relu6 = |x: &Tensor| x.ge(6.0)?.where_cond(&(&zeros + 6.0)?, &relu(x)?);
        match self {
            Self::Silu => x * sigmoid(x)?,
            Self::GeluTanh => x * sigmoid(&(x.sqr()?.affine(GELU_CUBIC, GELU_LINEAR)? * x)?)?,
            Self::GeluErf => x * (x * FRAC_1_SQRT_2)?.erf()?.affine(0.5, 0.5)?,
            Self::Sigmoid => sigmoid(x),
            Self::Mish => x * compose_softplus(x)?.tanh()?,
            Self::Relu => relu(x),
            Self::Relu6 => relu6(x),
            Self::ReluSquared => relu(x)?.sqr(),
            Self::HardSigmoid => relu6(&(x + 3.0)?)? / 6.0,
            Self::HardSwish => x * (relu6(&(x + 3.0)?)? / 6.0)?,
            Self::LeakyRelu { slope } => x.gt(0.0)?.where_cond(x, &(x * slope)?),
            Self::Elu { alpha, scale } => {
                let is_positive = x.gt(0.0)?;
                let below = (is_positive.where_cond(&zeros, x)?.exp()? - 1.0)?;
                is_positive.where_cond(x, &(below * alpha)?)? * scale
            }
        }
    }

    /// Candle's own kernel, if it has one.
    pub(super) fn stock(self, x: &Tensor) -> Option<Result<Tensor>> {
        match self {
            Self::Silu => Some(x.silu()),
            Self::GeluTanh => Some(x.gelu()),
            Self::GeluErf => Some(x.gelu_erf()),
            Self::Sigmoid => Some(x.contiguous().and_then(|x| candle_nn::ops::sigmoid(&x))),
            Self::Relu => Some(x.relu()),
            _ => None,
        }
    }
}

/// ln(1 + eˣ) = m + ln(exp(x - m) + exp(-m)) for any constant m, which has no kink and no overflow.
pub(crate) fn compose_softplus(x: &Tensor) -> Result<Tensor> {
    let m = x.detach().relu()?;
    ((x - &m)?.exp()? + m.neg()?.exp()?)?.log()? + m
}
