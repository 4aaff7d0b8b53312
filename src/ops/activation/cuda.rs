use candle_core::{Result, Storage, Tensor};

use super::Activation;
use crate::autograd::{CudaKernel, Operator, Storages, cuda_gradients};
use crate::cuda::{Args, Gpu, Input, Module, Span, args, module, pack_len};

static KERNELS: Module = module!("activation");

impl Activation {
    /// The outputs, and the fields of `Gate`.
    fn launch<'a>(&self, gpu: &'a Gpu, x: &'a Input, up: Option<&'a Input>) -> (Span, Args<'a>) {
        let half = if self.packed { self.half() } else { 0 };
        let span =
            gpu.span(self.output_shape().elem_count(), pack_len(self.x.dtype())).in_rows_of(half);
        // The enum in curves.cuh has the same order.
        (span, args![gpu; self.function as usize, x, up, half])
    }
}

impl CudaKernel for Activation {
    type Saved = ();

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, ())> {
        let (x, up) = (gpu.input(&self.x)?, gpu.optional(self.up.as_deref())?);
        let mut y = gpu.buffer(self.x.dtype(), self.output_shape().elem_count())?;
        let (span, args) = self.launch(gpu, &x, up.as_ref());
        gpu.over_span(
            KERNELS.kernel("activation_forward", self.x.dtype()),
            span,
            args.with(&mut y),
        )?;
        Ok((Storage::Cuda(y), ()))
    }

    fn backward(&self, gpu: &Gpu, _: &(), grad: &Tensor) -> Result<Storages> {
        let (x, up, dy) =
            (gpu.input(&self.x)?, gpu.optional(self.up.as_deref())?, gpu.input(grad)?);
        let [mut dx, mut dup] = [gpu.gradient_of(&self.x)?, gpu.gradient_of(self.up.as_ref())?];
        let (span, args) = self.launch(gpu, &x, up.as_ref());
        gpu.over_span(
            KERNELS.kernel("activation_backward", self.x.dtype()),
            span,
            args.with(&dy).with([dx.as_mut(), dup.as_mut()]),
        )?;
        Ok(cuda_gradients([dx, dup]))
    }
}
