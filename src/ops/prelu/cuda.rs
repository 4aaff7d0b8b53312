use candle_core::{Result, Storage, Tensor};

use super::Prelu;
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::base::{Fibers, compute_dtype};
use crate::cuda::{Any, Gpu, Module, args, module, pack_len};

static KERNELS: Module = module!("prelu");

/// One slope for all sums its gradient in pieces of this length, so that many blocks share the work.
const PIECE: usize = 4096;

impl CudaKernel for Prelu {
    type Saved = ();

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, ())> {
        let (Fibers { len, inner, .. }, dtype) = (self.extent, self.x.dtype());
        let (x, weight, mut y) =
            (gpu.input(&self.x)?, gpu.input(&self.weight)?, gpu.like(&self.x)?);
        let span = gpu.span(self.x.elem_count(), pack_len(dtype)).in_rows_of(inner);
        let args = args![gpu; &x, Any(&weight), len, inner, &mut y];
        gpu.over_span(KERNELS.kernel("prelu_forward", dtype), span, args)?;
        Ok((Storage::Cuda(y), ()))
    }

    fn backward(&self, gpu: &Gpu, _: &(), grad: &Tensor) -> Result<Storages> {
        let (count, channels, dtype) = (self.x.elem_count(), self.extent.len, self.x.dtype());
        let piece = if channels == 1 { PIECE.min(count) } else { self.extent.inner };
        // Only whole packs may be read, so the last piece must end on one.
        let piece =
            if channels == 1 && !count.is_multiple_of(pack_len(dtype)) { piece | 1 } else { piece };
        let (pieces, wide) = (count.div_ceil(piece), compute_dtype(dtype));
        let (x, weight, dy) = (gpu.input(&self.x)?, gpu.input(&self.weight)?, gpu.input(grad)?);
        let [mut dx, mut dw] = [gpu.gradient_of(&self.x)?, gpu.gradient_of(&self.weight)?];
        let mut partials = gpu.buffer_if(dw.is_some(), wide, pieces)?;
        let plan = gpu
            .fibers(KERNELS.kernel("prelu_backward", dtype), Fibers::rows(pieces, piece))?
            .ending_at(count);
        let args = args![gpu; &x, &dy, Any(&weight), channels, dx.as_mut(), partials.as_mut()];
        gpu.over_fibers(plan, args)?;
        if let Some((partials, dw)) = partials.zip(dw.as_mut()) {
            gpu.sum_rows(&partials, [pieces / channels, channels], dw)?;
        }
        Ok(cuda_gradients([dx, dw]))
    }
}
