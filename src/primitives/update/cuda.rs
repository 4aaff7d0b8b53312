use candle_core::backend::BackendStorage;
use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::AdamStep;
use crate::base::compute_dtype;
use crate::cuda::{Any, Gpu, Module, Parameter, args, module, pack_len};

static KERNELS: Module = module!("update");

pub(super) fn total(gpu: &Gpu, x: &Tensor, squares: bool) -> Result<Storage> {
    let (span, input) = (gpu.span(x.elem_count(), pack_len(x.dtype())), gpu.input(x)?);
    let mut totals = gpu.block_totals(span.blocks)?;
    gpu.over_span(
        KERNELS.kernel("sum_elements", x.dtype()),
        span,
        args![gpu; &input, squares, &mut totals],
    )?;
    let [total, _] =
        gpu.finish_totals(&totals, span.blocks, Some(1.0), compute_dtype(x.dtype()))?;
    Ok(Storage::Cuda(total))
}

/// `y = x * constant * scalar + addend`, where `x` is `y` itself if it is absent.
fn scale_and_add(
    y: &mut CudaStorage,
    len: usize,
    [x, scalar, addend]: [Option<&Tensor>; 3],
    constant: f64,
) -> Result<()> {
    let (gpu, kernel) = (&Gpu::new(&y.device)?, KERNELS.kernel("scale_and_add", y.dtype()));
    let [x, scalar, addend] = [gpu.optional(x)?, gpu.optional(scalar)?, gpu.optional(addend)?];
    gpu.over_elements(
        kernel,
        len,
        args![gpu; y, x.as_ref(), addend.as_ref(), constant, Any(scalar.as_ref())],
    )
}

pub(super) fn scaled(gpu: &Gpu, x: &Tensor, factor: f64) -> Result<Storage> {
    let mut y = gpu.like(x)?;
    scale_and_add(&mut y, x.elem_count(), [Some(x), None, None], factor)?;
    Ok(Storage::Cuda(y))
}

pub(super) fn scale(x: &mut CudaStorage, len: usize, factor: &Tensor) -> Result<()> {
    scale_and_add(x, len, [None, Some(factor), None], 1.0)
}

pub(super) fn add(gpu: &Gpu, a: &Tensor, b: &Tensor) -> Result<Storage> {
    let mut sum = gpu.like(a)?;
    scale_and_add(&mut sum, a.elem_count(), [Some(a), None, Some(b)], 1.0)?;
    Ok(Storage::Cuda(sum))
}

pub(super) fn add_into(total: &mut CudaStorage, addend: &Tensor) -> Result<()> {
    scale_and_add(total, addend.elem_count(), [None, None, Some(addend)], 1.0)
}

pub(super) fn adamw(
    p: &mut CudaStorage,
    moments: [&mut CudaStorage; 2],
    gradient: &Tensor,
    step: AdamStep,
) -> Result<()> {
    let AdamStep { blend1, blend2, decay, rate, unbias, eps } = step;
    let (gpu, kernel) = (&Gpu::new(&p.device)?, KERNELS.kernel("adamw", p.dtype()));
    let g = gpu.input(gradient)?;
    gpu.over_elements(
        kernel,
        gradient.elem_count(),
        args![gpu; p, moments, Parameter(&g), [blend1, blend2, decay, rate, unbias, eps]],
    )
}
