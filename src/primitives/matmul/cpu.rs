use candle_core::{CpuStorage, DType, Result, Storage, Tensor};

use super::stored_form;
use crate::cpu::{Input, Matrix, Real, storage_of, values, wide};

pub(super) fn product<A: Real>(
    a: &Tensor,
    b: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Storage> {
    let bias = bias.map(values::<A>).transpose()?;
    storage_of(dtype, with_matrices(a, b, |lhs, rhs| lhs.times(rhs, bias.as_deref()))?)
}

pub(super) fn product_over<A: Real>(
    total: &mut CpuStorage,
    a: &Tensor,
    b: &Tensor,
    adds: bool,
) -> Result<()> {
    with_matrices::<A, _>(a, b, |lhs, rhs| {
        lhs.times_over(rhs, wide::<A>(total), adds);
        Ok(())
    })
}

fn with_matrices<A: Real, R>(
    a: &Tensor,
    b: &Tensor,
    multiply: impl FnOnce(Matrix<A>, Matrix<A>) -> Result<R>,
) -> Result<R> {
    fn matrix<'a, A: Real>(
        (stored, transposed): &(Tensor, bool),
        values: &'a [A],
    ) -> Matrix<'a, A> {
        let matrix = Matrix::new(values, stored.dims()[0], stored.dims()[1]);
        if *transposed { matrix.t() } else { matrix }
    }
    let (a, b) = (stored_form(a)?, stored_form(b)?);
    multiply(
        matrix(&a, &Input::new(&a.0)?.read_all(a.0.elem_count())?),
        matrix(&b, &Input::new(&b.0)?.read_all(b.0.elem_count())?),
    )
}
