//! Makes quantized weights, and reads some of their rows as floats.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor, bail};

use super::{SKIPPED, StorageMut, converted, filled, in_place, untracked};
use crate::base::has_kernels;
use crate::base::quantized::{Quantized, byte_count, padded_len, type_of};
use crate::cpu::{Blocks, JOB, Output, Scratch, allocate, pool, values};

/// An empty vector with room for the blocks of a matrix, and for their padding.
fn room_for(kind: GgmlDType, [rows, columns]: [usize; 2]) -> Result<Vec<u8>> {
    allocate(padded_len(kind, byte_count(kind, rows * columns))?)
}

/// A weight of this shape and dtype, with a copy of `blocks`.
pub(crate) fn from_blocks(
    kind: GgmlDType,
    blocks: &[u8],
    shape: [usize; 2],
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let mut bytes = room_for(kind, shape)?;
    bytes.extend_from_slice(blocks);
    holding(kind, bytes, shape, dtype, device)
}

/// The same with the blocks of a matrix on the CPU.
pub(crate) fn quantize(
    matrix: &Tensor,
    kind: GgmlDType,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    holding(kind, blocks_of(matrix, kind)?, matrix.dims2()?.into(), dtype, device)
}

/// Rounds a matrix on the CPU whose rows are whole blocks. The threads take a few rows at a time, so a half
/// matrix is never whole in f32.
pub(crate) fn blocks_of(matrix: &Tensor, kind: GgmlDType) -> Result<Vec<u8>> {
    let (rows, columns) = matrix.dims2()?;
    let (mut bytes, rows_per_job) = (room_for(kind, [rows, columns])?, JOB.div_ceil(columns));
    bytes.resize(byte_count(kind, rows * columns), 0);
    let jobs = bytes.chunks_mut(byte_count(kind, rows_per_job * columns)).collect();
    let outcomes = pool::map(rows * columns, jobs, &|job, blocks: &mut [u8]| {
        let first = job * rows_per_job;
        round_into(blocks, &matrix.detach().narrow(0, first, rows_per_job.min(rows - first))?, kind)
    });
    outcomes.into_iter().collect::<Result<()>>().map(|()| bytes)
}

fn round_into(blocks: &mut [u8], rows: &Tensor, kind: GgmlDType) -> Result<()> {
    // A copy, since Candle's quantizer reads from the start of a storage, whatever the view.
    let mut values = values::<f32>(rows)?;
    if !values.iter().all(|value| value.abs() <= half::f16::MAX.to_f32()) {
        bail!("it has NaN, infinite or huge values, expected ones that f16 can hold")
    }
    // In these types, it would turn a group of equal values into zeros.
    if matches!(kind, GgmlDType::Q2K | GgmlDType::Q4K | GgmlDType::Q5K) {
        for group in values.chunks_mut(16) {
            if group[0] != 0.0 && group.iter().all(|value| *value == group[0]) {
                group[0] = group[0].next_up();
            }
        }
    }
    let rows = Tensor::from_vec(values, rows.shape(), &Device::Cpu)?;
    blocks.copy_from_slice(&QTensor::quantize(&rows, kind)?.data()?);
    Ok(())
}

fn holding(
    kind: GgmlDType,
    mut bytes: Vec<u8>,
    shape: [usize; 2],
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    if !has_kernels(device) {
        bail!("a quantized weight is to be on {device:?}, expected the CPU or CUDA")
    }
    bytes.resize(padded_len(kind, bytes.len())?, 0);
    // A tensor keeps the dtype of its first storage.
    let tensor = untracked(filled(0.0, 1, dtype, device)?, &shape);
    in_place(&tensor, |storage| {
        match storage {
            StorageMut::Cpu(storage) => *storage = CpuStorage::F8E8M0(bytes),
            #[cfg(feature = "cuda")]
            StorageMut::Cuda(storage) => cuda::replace(storage, &bytes)?,
        }
        Ok(())
    })?;
    Ok(tensor)
}

/// Which rows of a stored matrix to read.
pub(crate) enum Picked<'a> {
    Range(std::ops::Range<usize>),
    /// Each is in range, or [`SKIPPED`] for a row of zeros.
    OnHost(&'a [i64]),
    #[cfg(feature = "cuda")]
    OnGpu(&'a candle_core::CudaStorage, usize),
}

impl Picked<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Range(rows) => rows.len(),
            Self::OnHost(rows) => rows.len(),
            #[cfg(feature = "cuda")]
            Self::OnGpu(_, len) => *len,
        }
    }
}

/// Some stored rows of `weight`, which has this layout, in `dtype`.
pub(crate) fn rows(
    weight: &Tensor,
    layout: Quantized,
    picked: Picked,
    dtype: DType,
) -> Result<Storage> {
    let (storage, columns) = (weight.storage_and_layout().0, layout.shape[1]);
    #[cfg(feature = "cuda")]
    if let Storage::Cuda(blocks) = &*storage {
        return cuda::rows(blocks, layout, picked, dtype);
    }
    let (blocks, count) = (Blocks::new(&storage, layout)?, picked.len());
    let single = if dtype == DType::F64 { DType::F32 } else { dtype };
    let (mut output, rows_per_job) = (Output::new(single, count * columns)?, JOB.div_ceil(columns));
    pool::run(count * columns, output.split::<f32>(rows_per_job * columns), &|job, mut output| {
        let mut values = Scratch::<f32>::new(columns);
        for at in (job * rows_per_job..count).take(rows_per_job) {
            let row = match &picked {
                Picked::OnHost(rows) if rows[at] == SKIPPED => {
                    output.append_zeros(columns);
                    continue;
                }
                Picked::OnHost(rows) => rows[at] as usize,
                Picked::Range(rows) => rows.start + at,
                #[cfg(feature = "cuda")]
                Picked::OnGpu(..) => unreachable!("the op has checked its devices"),
            };
            blocks.read(row..row + 1, 0..columns, &mut values, columns);
            output.append(&values);
        }
    });
    match dtype {
        DType::F64 => super::cast(&untracked(output.finish(), count * columns), dtype),
        _ => Ok(output.finish()),
    }
}

/// The values of a quantized weight in `dtype`. Any other tensor is only converted.
pub(crate) fn to_floats(weight: &Tensor, dtype: DType) -> Result<Tensor> {
    let Some(layout) = Quantized::of(weight)? else { return converted(weight, dtype) };
    if weight.elem_count() == 0 {
        return super::zeros(weight.dims(), dtype, weight.device());
    }
    let stored =
        untracked(rows(weight, layout, Picked::Range(0..layout.shape[0]), dtype)?, &layout.shape);
    if layout.is_transposed { stored.t() } else { Ok(stored) }
}

/// A quantized matrix as floats, a few rows at a time. Any other tensor comes whole.
pub(crate) fn in_parts(tensor: &Tensor) -> impl Iterator<Item = Result<Tensor>> {
    const VALUES: usize = 1 << 20;
    let (rows, step) = match (type_of(tensor), tensor.dims()) {
        (Some(_), &[rows, columns]) => (rows, VALUES.div_ceil(columns)),
        _ => (1, 1),
    };
    (0..rows).step_by(step).map(move |first| match type_of(tensor) {
        Some(_) => to_floats(&tensor.narrow(0, first, step.min(rows - first))?, DType::F32),
        None => Ok(tensor.clone()),
    })
}
