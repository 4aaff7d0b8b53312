//! Checking and sorting indices on the device.

use candle_core::{CudaStorage, DType, Result};

use super::Indices;
use crate::cuda::{Any, Gpu, Module, args, module};

static KERNELS: Module = module!("indices");

/// The length of the runs that `sort_runs` leaves.
const SORTED_RUN: usize = 256;

impl Indices {
    /// The indices as i64, each in range or [`SKIPPED`](super::SKIPPED). This waits for the
    /// device, to read whether one is out of range.
    pub fn resolve_on_gpu(&self, gpu: &Gpu) -> Result<CudaStorage> {
        let (count, raw) = (self.tensor.elem_count(), gpu.input(&self.tensor)?);
        let (mut resolved, mut fault) = (gpu.buffer(DType::I64, count)?, gpu.zeros(DType::I64, 1)?);
        let skipped: Vec<i64> = self.skipped.into_iter().flatten().collect();
        let values = [0, 1].map(|which| skipped.get(which).copied().unwrap_or(0));
        let args =
            args![gpu; Any(&raw), self.bound, skipped.len(), values, &mut resolved, &mut fault];
        gpu.over_span(KERNELS.kernel("resolve_indices", DType::I64), gpu.span(count, 1), args)?;
        if fault.device.clone_dtoh(fault.as_cuda_slice::<i64>()?)?[0] != 0 {
            // The host makes the message, so that it is the same on both devices.
            self.resolve_on_host()?;
        }
        Ok(resolved)
    }
}

/// The keys `index * count + position` in order, and where those of each index up to and
/// including `bound` start.
pub(crate) fn sort_by_index(
    gpu: &Gpu,
    indices: &CudaStorage,
    count: usize,
    bound: usize,
) -> Result<[CudaStorage; 2]> {
    if (bound + 1).checked_mul(count).is_none_or(|keys| keys > i64::MAX as usize) {
        candle_core::bail!(
            "there are {count} indices into {bound} rows, expected a product below 2^63"
        )
    }
    let (kernel, span) = (|name| KERNELS.kernel(name, DType::I64), gpu.span(count, 1));
    let [mut keys, mut merged, mut starts] = [
        gpu.buffer(DType::I64, count)?,
        gpu.buffer(DType::I64, count)?,
        gpu.buffer(DType::I64, bound + 1)?,
    ];
    gpu.over_span(kernel("sort_runs"), span, args![gpu; indices, &mut keys])?;
    for run_len in
        std::iter::successors(Some(SORTED_RUN), |len| Some(2 * len)).take_while(|&len| len < count)
    {
        gpu.over_span(kernel("merge_runs"), span, args![gpu; &keys, &mut merged, run_len])?;
        std::mem::swap(&mut keys, &mut merged);
    }
    gpu.over_span(
        kernel("find_starts"),
        gpu.span(bound + 1, 1),
        args![gpu; &keys, count, &mut starts],
    )?;
    Ok([keys, starts])
}
