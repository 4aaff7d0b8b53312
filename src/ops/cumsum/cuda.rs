use candle_core::{Result, Storage, Tensor};

use crate::base::Fibers;
use crate::cuda::{Gpu, Module, args, module};

static KERNELS: Module = module!("cumsum");

const WARP: usize = 32;

pub(super) fn scan(gpu: &Gpu, x: &Tensor, fibers: Fibers, from_the_end: bool) -> Result<Storage> {
    // Neighbouring threads must read neighbouring memory: along a fiber, or else across fibers.
    let lanes = if fibers.inner < 8 && fibers.len >= WARP { WARP } else { 1 };
    let (input, mut sums) = (gpu.input(x)?, gpu.like(x)?);
    let args = args![gpu; &input, &mut sums, fibers.len, fibers.inner, lanes, from_the_end];
    gpu.over_span(KERNELS.kernel("cumsum", x.dtype()), gpu.span(fibers.count() * lanes, 1), args)?;
    Ok(Storage::Cuda(sums))
}
