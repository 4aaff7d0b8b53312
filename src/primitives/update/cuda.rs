use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, Result, Storage, Tensor};

use crate::base::{Fibers, compute_dtype};
use crate::cuda::{Any, Gpu, Module, args, module, pack_len};

static KERNELS: Module = module!("update");

pub(super) fn sum(gpu: &Gpu, x: &Tensor) -> Result<Storage> {
    let (kernel, input) = (KERNELS.kernel("sum_elements", x.dtype()), gpu.input(x)?);
    let span = gpu.span(x.elem_count(), pack_len(x.dtype())).summing(gpu, kernel)?;
    let mut totals = gpu.block_totals(span.blocks)?;
    gpu.over_span(kernel, span, args![gpu; &input, &mut totals])?;
    let [total, _] =
        gpu.finish_totals(&totals, span.blocks, Some(1.0), compute_dtype(x.dtype()))?;
    Ok(Storage::Cuda(total))
}

pub(super) fn fiber_sums(gpu: &Gpu, x: &Tensor, fibers: Fibers) -> Result<Storage> {
    let mut sums = gpu.buffer(compute_dtype(x.dtype()), fibers.count())?;
    gpu.sum_fibers(gpu.input(x)?.data(), fibers, &mut sums)?;
    Ok(Storage::Cuda(sums))
}

/// `y = x * factor + addend`, where `x` is `y` itself if it is absent.
fn scale_and_add(
    y: &mut CudaStorage,
    len: usize,
    [x, factor, addend]: [Option<&Tensor>; 3],
) -> Result<()> {
    let (gpu, kernel) = (&Gpu::new(&y.device)?, KERNELS.kernel("scale_and_add", y.dtype()));
    let [x, factor, addend] = [gpu.optional(x)?, gpu.optional(factor)?, gpu.optional(addend)?];
    gpu.over_elements(kernel, len, args![gpu; y, x.as_ref(), addend.as_ref(), Any(factor.as_ref())])
}

pub(super) fn scale(x: &mut CudaStorage, len: usize, factor: &Tensor) -> Result<()> {
    scale_and_add(x, len, [None, Some(factor), None])
}

pub(super) fn add(gpu: &Gpu, a: &Tensor, b: &Tensor) -> Result<Storage> {
    let mut sum = gpu.like(a)?;
    scale_and_add(&mut sum, a.elem_count(), [Some(a), None, Some(b)])?;
    Ok(Storage::Cuda(sum))
}

pub(super) fn add_into(total: &mut CudaStorage, addend: &Tensor) -> Result<()> {
    scale_and_add(total, addend.elem_count(), [None, None, Some(addend)])
}
