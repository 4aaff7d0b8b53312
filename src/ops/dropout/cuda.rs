use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::{Dropout, Mask};
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::cuda::{Gpu, Module, args, module};

static KERNELS: Module = module!("dropout");

impl CudaKernel for Dropout {
    type Saved = ();

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, ())> {
        Ok((Storage::Cuda(self.launch(gpu, &self.x)?), ()))
    }

    fn backward(&self, gpu: &Gpu, _: &(), grad: &Tensor) -> Result<Storages> {
        Ok(cuda_gradients([Some(self.launch(gpu, grad)?)]))
    }
}

impl Dropout {
    fn launch(&self, gpu: &Gpu, x: &Tensor) -> Result<CudaStorage> {
        let (input, mut y) = (gpu.input(x)?, gpu.like(x)?);
        let (words, scale) = Mask::fields(Some(self.mask));
        let args = args![gpu; &input, &mut y, words, scale];
        gpu.over_elements(KERNELS.kernel("dropout", x.dtype()), x.elem_count(), args)?;
        Ok(y)
    }
}
