//! Products of two matrices of one dtype and any strides, summed in the compute type.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Result, Storage, Tensor};

use super::{StorageMut, copy_of, filled, in_place, untracked};

/// `a · b + bias`, where `dtype` is that of the operands or their compute type, and so is the bias.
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

/// Writes `a · b` over the start of `total`, which is of the compute type, or `adds` it there.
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
