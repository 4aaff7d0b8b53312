//! The elementwise formulas that the rules are made of, each in one pass over memory.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Result, Tensor};

use crate::autograd::gradient::{Gradient, suits_kernels};
use crate::autograd::upstream::Upstream;

/// A function of the gradient g and of up to two tensors a and b, all of one shape and dtype.
#[derive(Clone, Copy)]
pub(super) enum Slope {
    /// c g
    Scale(f64),
    /// c g a
    Times(f64),
    /// c g / a
    Over(f64),
    /// -g a / b
    Divisor,
    /// g (1 - a²)
    Tanh,
    /// g sign(a)
    Sign,
    /// 0 where a ≤ 0, and otherwise g.
    Positive,
    /// g where a > b, and otherwise 0.
    Exceeds,
    /// g where a = b, and otherwise 0.
    Equal,
    /// 0 where a < b, g / 2 where they are equal, and otherwise g.
    Larger,
}

impl Slope {
    pub fn chain(self, g: Gradient, operands: &[&Tensor]) -> Result<Gradient> {
        let g = Upstream::new(g)?;
        if !suits_kernels(&g) {
            return self.compose(&g, operands).map(Gradient::Shared);
        }
        let operands = [0, 1].map(|at| operands.get(at).copied());
        let storage = match g.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(device) => {
                cuda::chain(&crate::cuda::Gpu::new(device)?, self, &g, operands)
            }
            _ if g.dtype() == DType::F64 => cpu::chain::<f64>(self, &g, operands),
            _ => cpu::chain::<f32>(self, &g, operands),
        };
        Ok(Gradient::new(storage?, g.shape()))
    }

    /// The same in plain Candle calls: for Metal, and for second derivatives.
    fn compose(self, g: &Tensor, operands: &[&Tensor]) -> Result<Tensor> {
        let (a, b) = (|| operands[0], || operands[1]);
        match self {
            Self::Scale(factor) => g * factor,
            Self::Times(factor) => (g * a())? * factor,
            Self::Over(factor) => (g / a())? * factor,
            Self::Divisor => (g * (a() / b())?)?.neg(),
            Self::Tanh => g * (1.0 - a().sqr()?)?,
            Self::Sign => g * a().detach().sign()?,
            Self::Positive => a().le(0.0)?.where_cond(&g.zeros_like()?, g),
            Self::Exceeds => a().gt(b())?.where_cond(g, &g.zeros_like()?),
            Self::Equal => a().eq(b())?.where_cond(g, &g.zeros_like()?),
            Self::Larger => {
                let shared = a().eq(b())?.where_cond(&(g * 0.5)?, g)?;
                a().lt(b())?.where_cond(&g.zeros_like()?, &shared)
            }
        }
    }
}
