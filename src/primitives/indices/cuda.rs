//! Checking and sorting indices on the device.

use candle_core::{CudaStorage, DType, Device, Result, Storage, Tensor};

use super::{Indices, SKIPPED};
use crate::cuda::{Any, Gpu, InPlace, Module, args, module};
use crate::primitives::{checks, untracked};

static KERNELS: Module = module!("indices");

/// The length of the runs that `sort_runs` leaves.
const SORTED_RUN: usize = 256;

impl Indices {
    /// The indices as i64, each in range or [`SKIPPED`]. Unless checks are gathered, this waits for the
    /// device, to read whether one is out of range.
    pub fn resolve_on_gpu(&self, gpu: &Gpu) -> Result<CudaStorage> {
        if self.is_resolved {
            return gpu.copy_of(&self.tensor);
        }
        let count = self.tensor.elem_count();
        let (mut resolved, again) = (gpu.buffer(DType::I64, count)?, self.clone());
        let skipped: Vec<i64> = self.skipped.into_iter().flatten().collect();
        let values = [0, 1].map(|which| skipped.get(which).copied().unwrap_or(0));
        let launch = |faults: &Tensor| {
            let (raw, faults) = (gpu.input(&self.tensor)?, gpu.input(faults)?);
            let args = args![gpu; Any(&raw), self.bound, skipped.len(), values, &mut resolved, InPlace(&faults)];
            gpu.over_span(KERNELS.kernel("resolve_indices", DType::I64), gpu.span(count, 1), args)
        };
        checks::on_gpu(self.tensor.device(), launch, move || again.resolve_on_host().map(drop))?;
        Ok(resolved)
    }

    /// On a GPU, the same indices after one check, so that none of their parts needs another.
    pub fn checked_once(self) -> Result<Self> {
        let Device::Cuda(device) = self.tensor.device() else { return Ok(self) };
        let resolved = Storage::Cuda(self.resolve_on_gpu(&Gpu::new(device)?)?);
        let tensor = untracked(resolved, self.tensor.shape());
        Ok(Self { tensor, skipped: [Some(SKIPPED), None], is_resolved: true, ..self })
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
            "there are {count} indices into {bound} rows, expected their number times the rows to be below 2^63"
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
