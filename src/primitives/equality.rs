//! Compares tensors, of floats or quantized.

use candle_core::{Result, Tensor};

use super::quantized::to_floats;

/// Whether two tensors of one shape, dtype and device have the same values.
pub(crate) fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    if a.elem_count() == 0 {
        return Ok(true);
    }
    let [a, b] = [a, b].map(|tensor| to_floats(tensor, tensor.dtype()));
    let (a, b) = (a?, b?);
    Ok(a.detach().ne(&b.detach())?.max_all()?.to_scalar::<u8>()? == 0)
}
