use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::Exchange;
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::cuda::{Gpu, Module, args, module, pack_len};

static KERNELS: Module = module!("heads");

impl CudaKernel for Exchange {
    type Saved = ();

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, ())> {
        Ok((Storage::Cuda(exchange(gpu, &self.x, self.axes)?), ()))
    }

    fn backward(&self, gpu: &Gpu, _: &(), grad: &Tensor) -> Result<Storages> {
        Ok(cuda_gradients([Some(exchange(gpu, grad, self.exchanged_axes())?)]))
    }
}

fn exchange(gpu: &Gpu, x: &Tensor, [_, first, second, dim]: [usize; 4]) -> Result<CudaStorage> {
    let (input, mut y) = (gpu.input(x)?, gpu.like(x)?);
    let span = gpu.span(x.elem_count(), pack_len(x.dtype())).in_rows_of(dim);
    let args = args![gpu; &input, &mut y, first, second, dim];
    gpu.over_span(KERNELS.kernel("exchange_axes", x.dtype()), span, args)?;
    Ok(y)
}
