//! Running sums along one dimension, in linear time. The gradient is the running sum from the other end.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::shape::Dim;
use candle_core::{Result, Storage, Tensor};

use crate::autograd::{self, Gradient, Gradients, Kernels, Operator, Upstream};
use crate::base::{Check, Fibers, Operand};
use crate::cpu::pool;
use crate::primitives::widened;

const CHECK: Check = Check("cumsum");

struct Cumsum {
    x: Operand,
    dim: usize,
}

/// The running sums of a float tensor along `dim`, which are added in f64. `Tensor::cumsum` multiplies by a triangular
/// matrix, whose time and memory grow with the square of the length.
pub fn cumsum<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    CHECK.float("input", xs)?;
    autograd::apply(Cumsum { x: Operand::new(xs), dim: dim.to_index(xs.shape(), CHECK.0)? })
}

impl Cumsum {
    fn fibers(&self) -> Fibers {
        Fibers::along(self.x.dims(), self.dim)
    }

    fn scan(&self, x: &Tensor, from_the_end: bool) -> Result<Storage> {
        match x.device() {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(device) => {
                cuda::scan(&crate::cuda::Gpu::new(device)?, x, self.fibers(), from_the_end)
            }
            _ if x.dtype() == candle_core::DType::F64 => {
                cpu::scan::<f64>(x, self.fibers(), from_the_end)
            }
            _ => cpu::scan::<f32>(x, self.fibers(), from_the_end),
        }
    }
}

impl Operator for Cumsum {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        vec![&self.x]
    }

    fn save(&mut self, _: &Tensor) {
        self.x.forget();
    }

    fn working_memory(&self) -> usize {
        let (fibers, count) = (self.fibers(), self.x.elem_count());
        let jobs = cpu::Jobs::new(fibers);
        // A half type is widened, and then copied.
        2 * pool::threads_for(jobs.count, count) * jobs.len * self.x.wide_size()
    }

    /// Each round doubles the number of terms that a sum has.
    fn compose(&self) -> Result<Tensor> {
        let (mut sums, len, mut reach) = (widened(&self.x)?, self.fibers().len, 1);
        while reach < len {
            sums = (sums.narrow(self.dim, 0, len - reach)?.pad_with_zeros(self.dim, reach, 0)?
                + sums)?;
            reach *= 2;
        }
        sums.to_dtype(self.x.dtype())
    }
}

impl Kernels for Cumsum {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        Ok((self.scan(&self.x, false)?, ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Gradients> {
        Ok(vec![Some(Gradient::new(self.scan(grad, true)?, self.x.shape()))])
    }
}
