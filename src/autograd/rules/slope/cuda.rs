use candle_core::{Result, Storage, Tensor};

use super::Slope;
use crate::cuda::{Gpu, Module, args, module};

static KERNELS: Module = module!("slope");

pub(super) fn chain(
    gpu: &Gpu,
    slope: Slope,
    g: &Tensor,
    [a, b]: [Option<&Tensor>; 2],
) -> Result<Storage> {
    // The place in the enum of slope.cu, and the factor.
    let (code, factor): (usize, f64) = match slope {
        Slope::Scale(factor) => (0, factor),
        Slope::Times(factor) => (1, factor),
        Slope::Over(factor) => (2, factor),
        Slope::Divisor => (3, 1.0),
        Slope::Tanh => (4, 1.0),
        Slope::Sign => (5, 1.0),
        Slope::Positive => (6, 1.0),
        Slope::Exceeds => (7, 1.0),
        Slope::Equal => (8, 1.0),
        Slope::Larger => (9, 1.0),
    };
    let (mut dx, dy, a, b) = (gpu.like(g)?, gpu.input(g)?, gpu.optional(a)?, gpu.optional(b)?);
    let args = args![gpu; code, factor, &dy, a.as_ref(), b.as_ref(), &mut dx];
    gpu.over_elements(KERNELS.kernel("slope", g.dtype()), g.elem_count(), args)?;
    Ok(Storage::Cuda(dx))
}
