//! Products of two matrices of any strides, summed in the compute type, at this thread's precision.
//!
//! One operand may be f32 beside a half one. It is then rounded to that type where this is faster.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod layer;

use candle_core::{DType, Device, Result, Storage, Tensor};
pub(crate) use layer::{LayerProduct, thin_product};

use super::{StorageMut, copy_of, filled, in_place, on_cpu, untracked};
use crate::base::modes::allows_bf16;
use crate::base::quantized::type_of;
use crate::cpu::{Format, Word};

/// `a · b + bias`, where `dtype` is that of an operand or their compute type, and so is the bias's.
pub(crate) fn product(
    a: &Tensor,
    b: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Storage> {
    match a.device() {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => {
            cuda::product(&crate::cuda::Gpu::new(device)?, a, b, bias, dtype)
        }
        _ if dtype == DType::F64 => cpu::product::<f64>(a, b, bias, dtype),
        _ => cpu::product::<f32>(a, b, bias, dtype),
    }
}

/// `a · b` for each pair of matrices in two batches of one size and dtype.
pub(crate) fn batched_product(a: &Tensor, b: &Tensor) -> Result<Storage> {
    match a.device() {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => {
            cuda::batched_product(&crate::cuda::Gpu::new(device)?, a, b)
        }
        _ => on_cpu!(a, cpu::batched_product(a, b)),
    }
}

/// The number of rows and of columns of each matrix in a batch.
fn matrix_shape(batch: &Tensor) -> [usize; 2] {
    [2, 1].map(|from_end| batch.dims()[batch.rank() - from_end])
}

fn batch_size(batch: &Tensor) -> usize {
    batch.dims()[..batch.rank() - 2].iter().product()
}

/// Writes `a · b` over the start of `total`, or `adds` it there if that is of the compute type.
pub(crate) fn product_over(total: &Tensor, a: &Tensor, b: &Tensor, adds: bool) -> Result<()> {
    in_place(total, |storage| match storage {
        #[cfg(feature = "cuda")]
        StorageMut::Cuda(storage) => cuda::product_over(storage, a, b, adds),
        StorageMut::Cpu(storage) if total.dtype() == DType::F64 => {
            cpu::product_over::<f64>(storage, a, b, adds)
        }
        StorageMut::Cpu(storage) => cpu::product_over::<f32>(storage, a, b, adds),
    })
}

/// The row of ones whose product with `matrix` is its column sums.
pub(crate) fn summing_row(matrix: &Tensor) -> Result<Tensor> {
    let rows = matrix.dim(0)?;
    Ok(untracked(filled(1.0, rows, matrix.dtype(), matrix.device())?, (1, rows)))
}

/// `operand` as the device multiplies it with one of dtype `other`, for a caller with several products
/// to make. cuBLAS takes one dtype, and the CPU converts as it goes.
pub(crate) fn beside(operand: &Tensor, other: DType) -> Result<Tensor> {
    match operand.device().is_cuda() && operand.dtype() == DType::F32 && type_of(operand).is_none()
    {
        true => operand.detach().to_dtype(other),
        false => Ok(operand.detach()),
    }
}

/// The same for the products of this module, which round two f32 operands if the thread's precision says so.
pub(crate) fn as_multiplied(operand: &Tensor, other: DType) -> Result<Tensor> {
    let rounds = other == DType::F32 && rounds_to_bf16(operand.device());
    beside(operand, if rounds { DType::BF16 } else { other })
}

/// Whether this thread's precision has a GPU multiply f32 operands as bf16. cuBLAS would use TF32's
/// instructions for f32 buffers, which have half the rate.
pub(crate) fn rounds_to_bf16(device: &Device) -> bool {
    device.is_cuda() && allows_bf16([DType::F32; 2]) && has_fast_bf16(device)
}

/// Whether `device` multiplies bf16 faster than f32, so that [`Precision::Bf16`](crate::Precision::Bf16) gains there.
pub fn has_fast_bf16(device: &Device) -> bool {
    match device {
        Device::Cpu => Format::fastest(Word::Bf16).word() == Word::Bf16,
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => crate::cuda::Gpu::new(device)
            .and_then(|gpu| gpu.has_bf16_tensor_cores())
            .unwrap_or(false),
        _ => false,
    }
}

/// `tensor` without its graph, as a matrix with the same last dimension.
pub(crate) fn as_rows(tensor: &Tensor) -> Result<Tensor> {
    let columns = tensor.dim(candle_core::D::Minus1)?;
    match tensor.rank() {
        2 => Ok(tensor.detach()),
        _ if tensor.is_contiguous() => tensor.detach().reshape(((), columns)),
        _ => Ok(untracked(copy_of(tensor)?, (tensor.elem_count() / columns, columns))),
    }
}

/// The matrix or its transpose, whichever is row-major already, and whether it is the transpose.
fn stored_form(matrix: &Tensor) -> Result<(Tensor, bool)> {
    let transposed = matrix.detach().t()?;
    Ok(if !matrix.is_contiguous() && transposed.is_contiguous() {
        (transposed, true)
    } else {
        (matrix.detach(), false)
    })
}
