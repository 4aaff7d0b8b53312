mod blocks;
mod fused;

use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::Attention;
use crate::autograd::{CudaKernel, Storages};
use crate::cuda::Gpu;

impl CudaKernel for Attention {
    /// The fused kernel's normalizer of each query.
    type Saved = Option<CudaStorage>;

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, Self::Saved)> {
        let (y, normalizers) = match self.fused_form() {
            Some(form) => self.forward_fused(gpu, form)?,
            None => (self.forward_by_blocks(gpu)?, None),
        };
        Ok((Storage::Cuda(y), normalizers))
    }

    fn backward(&self, gpu: &Gpu, normalizers: &Self::Saved, grad: &Tensor) -> Result<Storages> {
        match (self.fused_form(), normalizers, &self.y) {
            (Some(form), Some(normalizers), Some(y)) => {
                self.backward_fused(gpu, form, normalizers, [y, grad])
            }
            _ => self.backward_by_blocks(gpu, grad),
        }
    }
}
