use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::Softmax;
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::base::compute_dtype;
use crate::cuda::{Gpu, Module, args, module};

static KERNELS: Module = module!("softmax");

impl CudaKernel for Softmax {
    /// Each fiber's max and sum.
    type Saved = Option<CudaStorage>;

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, Self::Saved)> {
        let (fibers, dtype, x) = (self.fibers(), self.x.dtype(), gpu.input(&self.x)?);
        let (mut y, mut saved) = (
            gpu.like(&self.x)?,
            gpu.buffer_if(self.remakes_p(), compute_dtype(dtype), 2 * fibers.count())?,
        );
        let args = args![gpu; &x, &mut y, saved.as_mut(), self.log];
        gpu.over_fibers(gpu.fibers(KERNELS.kernel("softmax_forward", dtype), fibers)?, args)?;
        Ok((Storage::Cuda(y), saved))
    }

    fn backward(&self, gpu: &Gpu, saved: &Self::Saved, grad: &Tensor) -> Result<Storages> {
        let x_or_y = gpu.input(self.y.as_ref().unwrap_or_else(|| &self.x))?;
        let (dtype, dy, mut dx) = (grad.dtype(), gpu.input(grad)?, gpu.like(grad)?);
        let args = args![gpu; &x_or_y, &dy, saved.as_ref(), &mut dx, self.log];
        gpu.over_fibers(
            gpu.fibers(KERNELS.kernel("softmax_backward", dtype), self.fibers())?,
            args,
        )?;
        Ok(cuda_gradients([Some(dx)]))
    }
}
