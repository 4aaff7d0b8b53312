use candle_core::{CpuStorage, DType, Result, Storage, Tensor};

use super::{batch_size, matrix_shape, stored_form};
use crate::base::modes::allows_bf16;
use crate::cpu::{Factor, Format, Input, Product, Real, values, wide};

pub(super) fn product<A: Real>(
    a: &Tensor,
    b: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Storage> {
    let bias = bias.map(values::<A>).transpose()?;
    with_product(a, b, |product| product.into_storage(dtype, bias.as_deref()))?
}

pub(super) fn product_over<A: Real>(
    total: &mut CpuStorage,
    a: &Tensor,
    b: &Tensor,
    adds: bool,
) -> Result<()> {
    with_product::<A, _>(a, b, |product| match adds {
        true => product.add_to(wide::<A>(total)),
        false => product.write_over(total),
    })
}

pub(super) fn batched_product<A: Real>(a: &Tensor, b: &Tensor) -> Result<Storage> {
    let ((a, transposes_a), (b, transposes_b)) = (stored_form(a)?, stored_form(b)?);
    let inputs = [Input::new(&a)?, Input::new(&b)?];
    let product = |matrix: usize| Product::<A> {
        a: Factor::in_batch(&inputs[0], matrix, matrix_shape(&a), transposes_a),
        b: Factor::in_batch(&inputs[1], matrix, matrix_shape(&b), transposes_b),
        format: Format::of_floats::<A>(allows_bf16([a.dtype(), b.dtype()])),
    };
    Product::all_into_storage((0..batch_size(&a)).map(product).collect(), a.dtype())
}

fn with_product<A: Real, R>(
    a: &Tensor,
    b: &Tensor,
    finish: impl FnOnce(Product<A>) -> R,
) -> Result<R> {
    let ((a, transposes_a), (b, transposes_b)) = (stored_form(a)?, stored_form(b)?);
    let inputs = [Input::new(&a)?, Input::new(&b)?];
    Ok(finish(Product {
        a: Factor::new(&inputs[0], a.dims2()?.into(), transposes_a),
        b: Factor::new(&inputs[1], b.dims2()?.into(), transposes_b),
        format: Format::of_floats::<A>(allows_bf16([a.dtype(), b.dtype()])),
    }))
}
