//! Checking and sorting indices on the device.

use candle_core::{CudaStorage, DType, Result};

use super::{Any, Gpu, Module, args, module};
use crate::op::Indices;

static KERNELS: Module = module!("indices");

/// The length of the runs that `sort_runs` leaves.
const SORTED_RUN: usize = 256;

impl Indices {
    /// The indices as i64, each in range or [`SKIPPED`](crate::op::SKIPPED). This waits for the
    /// device, to read whether one is out of range.
    pub fn resolve_on_gpu(&self, gpu: &Gpu) -> Result<CudaStorage> {
        let (count, raw) = (self.tensor.elem_count(), gpu.input(&self.tensor)?);
        let (mut resolved, mut fault) = (gpu.buffer(DType::I64, count)?, gpu.zeros(DType::I64, 1)?);
        let skipped: Vec<i64> = self.skipped.into_iter().flatten().collect();
        let values = [0, 1].map(|which| skipped.get(which).copied().unwrap_or(0));
        let args =
            args![gpu; Any(&raw), self.bound, skipped.len(), values, &mut resolved, &mut fault];
        gpu.over_span(KERNELS.kernel("resolve_indices", DType::I64), gpu.span(count, 1), args)?;
        if gpu.device.clone_dtoh(fault.as_cuda_slice::<i64>()?)?[0] != 0 {
            // The host makes the message, so that it is the same on both devices.
            self.resolve_on_host()?;
        }
        Ok(resolved)
    }
}

impl Gpu {
    /// The keys `index * count + position` in order, and where those of each index up to and
    /// including `bound` start.
    pub fn sort_by_index(
        &self,
        indices: &CudaStorage,
        count: usize,
        bound: usize,
    ) -> Result<[CudaStorage; 2]> {
        if (bound + 1).checked_mul(count).is_none_or(|keys| keys > i64::MAX as usize) {
            candle_core::bail!(
                "there are {count} indices into {bound} rows, expected a product below 2^63"
            )
        }
        let (kernel, span) = (|name| KERNELS.kernel(name, DType::I64), self.span(count, 1));
        let [mut keys, mut merged, mut starts] = [
            self.buffer(DType::I64, count)?,
            self.buffer(DType::I64, count)?,
            self.buffer(DType::I64, bound + 1)?,
        ];
        self.over_span(kernel("sort_runs"), span, args![self; indices, &mut keys])?;
        for run_len in std::iter::successors(Some(SORTED_RUN), |len| Some(2 * len))
            .take_while(|&len| len < count)
        {
            self.over_span(kernel("merge_runs"), span, args![self; &keys, &mut merged, run_len])?;
            std::mem::swap(&mut keys, &mut merged);
        }
        self.over_span(
            kernel("find_starts"),
            self.span(bound + 1, 1),
            args![self; &keys, count, &mut starts],
        )?;
        Ok([keys, starts])
    }
}
