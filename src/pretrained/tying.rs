//! Weights that two layers share.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::source::Source;
use super::weights::{own_or_shared, tied_in_base};
use crate::base::lock;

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
    match Source::of(vb, name) {
        Some((Source::Lora(state), key)) => {
            let knows_both = lock(&state).tie(&key, shared);
            own_or_shared(shared, vb, name, knows_both)
        }
        _ => tied_in_base(shared, vb, name),
    }
}
