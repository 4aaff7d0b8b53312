//! A tied tensor as a base model has it.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::Weights;
use crate::base::lock;
use crate::primitives::are_equal;

/// [`tied_weight`](crate::pretrained::tied_weight) for a builder that is not a `Lora`'s.
pub(crate) fn tied_in_base(shared: &Tensor, vb: &VarBuilder, name: &str) -> Result<Tensor> {
    let knows_both = match Weights::behind(vb, name) {
        Some((weights, key)) => lock(&weights.state).tie(&key, shared)?,
        None => false,
    };
    own_or_shared(shared, vb, name, knows_both)
}

/// A backend that knows of the tie hands out the right tensor itself. For any other, the values decide.
pub(crate) fn own_or_shared(
    shared: &Tensor,
    vb: &VarBuilder,
    name: &str,
    knows_both: bool,
) -> Result<Tensor> {
    if !knows_both && !vb.contains_tensor(name) {
        return Ok(shared.clone());
    }
    let own = vb.get_with_hints_dtype(shared.shape(), name, Default::default(), shared.dtype())?;
    Ok(if !knows_both && are_equal(&own, shared)? { shared.clone() } else { own })
}
