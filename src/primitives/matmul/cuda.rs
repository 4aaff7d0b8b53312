use candle_core::{CudaStorage, DType, Result, Storage, Tensor};

use super::{as_multiplied, batch_size, matrix_shape, stored_form};
use crate::base::modes::{self, Precision};
use crate::cuda::{Gpu, Matrices};

pub(super) fn product(
    gpu: &Gpu,
    a: &Tensor,
    b: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Storage> {
    let shape = (a.dim(0)?, b.dim(1)?);
    let mut c = match bias {
        Some(bias) => gpu.copy_of(&bias.detach().to_dtype(dtype)?.broadcast_as(shape)?)?,
        None => gpu.buffer(dtype, shape.0 * shape.1)?,
    };
    multiply(gpu, a, b, &mut c, bias.is_some())?;
    Ok(Storage::Cuda(c))
}

pub(super) fn batched_product(gpu: &Gpu, a: &Tensor, b: &Tensor) -> Result<Storage> {
    let mut c = gpu.buffer(a.dtype(), batch_size(a) * matrix_shape(a)[0] * matrix_shape(b)[1])?;
    multiply(gpu, a, b, &mut c, false)?;
    Ok(Storage::Cuda(c))
}

pub(super) fn product_over(
    total: &mut CudaStorage,
    a: &Tensor,
    b: &Tensor,
    adds: bool,
) -> Result<()> {
    multiply(&Gpu::new(&total.device)?, a, b, total, adds)
}

fn multiply(gpu: &Gpu, a: &Tensor, b: &Tensor, c: &mut CudaStorage, adds: bool) -> Result<()> {
    let layout = |(stored, transposed): &(Tensor, bool)| {
        let [rows, columns] = matrix_shape(stored);
        let matrix = Matrices::new(rows, columns);
        if *transposed { matrix.t() } else { matrix }
    };
    let (batch, rows, columns) = (batch_size(a), matrix_shape(a)[0], matrix_shape(b)[1]);
    let (product, a, b) = (Matrices::new(rows, columns), stored_form(a)?, stored_form(b)?);
    // Tensor cores gain nothing on a single row, such as the sum for a bias.
    let precision = if rows == 1 { Precision::Full } else { modes::current().precision };
    modes::with_precision(precision, || {
        let (a_values, b_values) =
            (as_multiplied(&a.0, b.0.dtype())?, as_multiplied(&b.0, a.0.dtype())?);
        let (left, right) = (gpu.input(&a_values)?, gpu.input(&b_values)?);
        gpu.multiply(
            batch,
            (left.data(), layout(&a)),
            (right.data(), layout(&b)),
            (c, product),
            adds,
        )
    })
}
