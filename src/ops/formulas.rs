//! Functions that are a few lines on `fuse`.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor, bail};

use super::cast::{cast_up, to_dtype};
use crate::base::{Check, compute_dtype, require};
use crate::fuse::{Builtin, Expr};
use crate::primitives::converted;

/// `a + b` for shapes that broadcast. The result has the dtype of `a`, and `b` may be f32 beside a half type.
///
/// Unlike Candle's `broadcast_add`, it keeps neither input alive.
pub fn broadcast_add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    static SUM: Builtin<2> = Builtin::new(|[a, b]| a + b);
    SUM.apply(Check("broadcast_add"), [a, b], &[])
}

/// `a * b` for shapes that broadcast. The result has the dtype of `a`, and `b` may be f32 beside a half type.
pub fn broadcast_mul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    static PRODUCT: Builtin<2> = Builtin::new(|[a, b]| a * b);
    PRODUCT.apply(Check("broadcast_mul"), [a, b], &[])
}

/// The Euclidean length of each row, but at least `least`.
fn length(x: Expr, least: f64) -> Expr {
    x.sqr().row_sum().sqrt().maximum(least)
}

/// Scales each vector along `dim` to length 1: `x / max(|x|, 1e-12)`, as `F.normalize` does.
pub fn normalize<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    static UNIT: Builtin<1> = Builtin::new(|[x]| x / length(x, 1e-12));
    let check = Check("normalize");
    check.float("input", xs)?;
    let (dim, last) = (dim.to_index(xs.shape(), check.0)?, xs.rank() - 1);
    UNIT.apply(check, [&xs.transpose(dim, last)?], &[])?.transpose(dim, last)
}

/// The cosine of the angle between the vectors of `a` and `b` along `dim`, which the result lacks. The shapes
/// broadcast, and each length counts as at least 1e-8, as in `F.cosine_similarity`.
pub fn cosine_similarity<D: Dim>(a: &Tensor, b: &Tensor, dim: D) -> Result<Tensor> {
    static COSINE: Builtin<2> =
        Builtin::new(|[a, b]| (a * b).row_sum() / length(a, 1e-8) / length(b, 1e-8));
    let check = Check("cosine_similarity");
    check.float("a", a)?;
    check.parameter("b", b, a)?;
    let Ok(shape) = a.shape().broadcast_shape_binary_op(b.shape(), check.0) else {
        bail!(
            "{}: a has shape {:?} and b has {:?}, expected shapes that broadcast",
            check.0,
            a.dims(),
            b.dims()
        )
    };
    let dim = dim.to_index(&shape, check.0)?;
    let order: Vec<usize> = (0..shape.rank()).filter(|&other| other != dim).chain([dim]).collect();
    let with_dim_last = |x: &Tensor| {
        let mut dims = [&vec![1; shape.rank() - x.rank()], x.dims()].concat();
        // The gradient of a value that is repeated along `dim` is summed before it is rounded.
        let x = if dims[dim] == shape.dims()[dim] { x.clone() } else { cast_up(x)? };
        dims[dim] = shape.dims()[dim];
        let x = if dims == x.dims() { x } else { x.broadcast_as(dims)? };
        if dim + 1 == shape.rank() { Ok(x) } else { x.permute(&order[..]) }
    };
    let cosines = COSINE.apply(check, [&with_dim_last(a)?, &with_dim_last(b)?], &[])?;
    to_dtype(&cosines, a.dtype())?.squeeze(shape.rank() - 1)
}

/// The mean along `dim` of the values where `mask` is not 0, as in the mean pooling of a padded batch.
///
/// `mask` may be of any dtype, and has the leading dimensions of `xs` up to `dim` at least: `[batch, time]` for
/// `[batch, time, hidden]`. It may have a size of 1 in any of them. A value that it hides adds nothing, even if it
/// is NaN. Where it hides all, the mean is 0. The result lacks `dim`.
pub fn masked_mean<D: Dim>(xs: &Tensor, mask: &Tensor, dim: D) -> Result<Tensor> {
    static COUNT: Builtin<1> = Builtin::new(|[mask]| mask.ne(0.0));
    static SHARE: Builtin<3> = Builtin::new(|[x, mask, count]| mask.select(x * count.recip(), 0.0));
    let check = Check("masked_mean");
    check.float("input", xs)?;
    let dim = dim.to_index(xs.shape(), check.0)?;
    if mask.dtype().is_float() {
        check.constant("mask", mask, xs)
    } else {
        check.device("mask", mask, xs)
    }?;
    let fits = mask.dims().iter().zip(xs.dims()).all(|(&own, &size)| own == size || own == 1);
    require!(
        check,
        fits && (dim + 1..=xs.rank()).contains(&mask.rank()),
        "mask has shape {:?}, expected the first {} or more dimensions of the input, {:?}",
        mask.dims(),
        dim + 1,
        xs.dims()
    );
    let mut mask_dims = [mask.dims(), &vec![1; xs.rank() - mask.rank()]].concat();
    let mask = match (mask.elem_count(), compute_dtype(xs.dtype())) {
        (0, dtype) => Tensor::zeros(&mask_dims[..], dtype, xs.device())?,
        (_, dtype) => converted(&mask.detach(), dtype)?.reshape(&mask_dims[..])?,
    };
    mask_dims[dim] = xs.dims()[dim];
    let mask = mask.broadcast_as(&mask_dims[..])?;
    let without_dim = |dims: &[usize]| [&dims[..dim], &[1], &dims[dim + 1..]].concat();
    let count = COUNT.sum(check, [&mask], &[], &without_dim(&mask_dims))?;
    SHARE.sum(check, [xs, &mask, &count], &[], &without_dim(xs.dims()))?.squeeze(dim)
}
