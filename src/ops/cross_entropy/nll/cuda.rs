use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::Nll;
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::cuda::{Any, Gpu, Module, args, module, pack_len};

static KERNELS: Module = module!("nll");

impl CudaKernel for Nll {
    /// The classes, and the factor of the mean.
    type Saved = [CudaStorage; 2];

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, Self::Saved)> {
        let (x, classes) = (gpu.input(&self.x)?, self.classes.resolve_on_gpu(gpu)?);
        let kernel = KERNELS.kernel("nll_forward", self.x.dtype());
        let span = gpu.span(self.classes.tensor.elem_count(), 1).summing(gpu, kernel)?;
        let mut totals = gpu.block_totals(span.blocks)?;
        let args = args![gpu; &x, &classes, self.classes.bound, &mut totals];
        gpu.over_span(kernel, span, args)?;
        let [loss, scale] = gpu.finish_totals(&totals, span.blocks, None, self.x.dtype())?;
        Ok((Storage::Cuda(loss), [classes, scale]))
    }

    fn backward(
        &self,
        gpu: &Gpu,
        [classes, scale]: &Self::Saved,
        grad: &Tensor,
    ) -> Result<Storages> {
        let (upstream, mut dx) = (gpu.input(grad)?, gpu.gradient_of(&self.x)?);
        let (dtype, width) = (self.x.dtype(), self.classes.bound);
        let span = gpu.span(self.x.elem_count(), pack_len(dtype)).in_rows_of(width);
        let args = args![gpu; classes, width, Any(&upstream), scale, dx.as_mut()];
        gpu.over_span(KERNELS.kernel("nll_backward", dtype), span, args)?;
        Ok(cuda_gradients([dx]))
    }
}
