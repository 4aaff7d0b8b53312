//! Weights that two layers share.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::source::Source;
use crate::base::lock;
use crate::primitives::are_equal;

/// The tensor `name` of a layer that the config ties to `shared`, as a head is tied to its table.
///
/// As in transformers, that is `shared` itself, unless the files have other values under that name. It
/// also gives the layer a name, so that a [`Lora`](super::Lora) can adapt it, and both are saved rightly.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_fused::pretrained::tied_weight;
/// use candle_fused::{Linear, VarBuilder, VarMap, embedding};
///
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
/// let table = embedding(100, 16, vb.pp("model.embed_tokens"))?;
/// let head = Linear::new(tied_weight(table.embeddings(), &vb, "lm_head.weight")?, None);
/// assert_eq!(head.weight().id(), table.embeddings().id());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn tied_weight(shared: &Tensor, vb: &VarBuilder, name: &str) -> Result<Tensor> {
    let knows_both = match Source::of(vb, name) {
        Some((Source::Weights(weights), key)) => lock(&weights.state).tie(&key, shared)?,
        Some((Source::Lora(state), key)) => lock(&state).tie(&key, shared),
        None => false,
    };
    if !knows_both && !vb.contains_tensor(name) {
        return Ok(shared.clone());
    }
    let own = vb.get_with_hints_dtype(shared.shape(), name, Default::default(), shared.dtype())?;
    Ok(if !knows_both && are_equal(&own, shared)? { shared.clone() } else { own })
}
