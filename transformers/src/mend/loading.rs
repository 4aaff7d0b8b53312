//! Parameters that a checkpoint may lack, or name in several ways.

use candle::{Result, Tensor};
use candle_nn::pretrained::Architecture;
use candle_nn::{Init, VarBuilder};

/// What `load` gives if it is wanted, unless the builder neither has `key` nor can make it.
pub fn optional<T>(
    is_wanted: bool,
    vb: &VarBuilder,
    key: &str,
    load: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    match is_wanted.then(load).transpose() {
        Err(_) if !vb.contains_tensor(key) => Ok(None),
        loaded => loaded,
    }
}

/// The scale of each channel of a residual branch, if the builder has one or a new model would.
pub fn layer_scale(
    is_usual: bool,
    vb: &VarBuilder,
    key: &str,
    channels: usize,
    initial: f64,
) -> Result<Option<Tensor>> {
    let load = || vb.get_with_hints(channels, key, Init::Const(initial));
    optional(is_usual || vb.contains_tensor(key), vb, key, load)
}

pub fn lacks_dropout(vb: &VarBuilder) {
    Architecture::default().lacking_dropout().declare(vb);
}

/// Whether T5's table goes by the name `shared`, as it does in a new model.
pub fn has_shared_table(vb: &VarBuilder) -> bool {
    let others = ["decoder.embed_tokens.weight", "encoder.embed_tokens.weight"];
    vb.contains_tensor("shared.weight") || !others.iter().any(|key| vb.contains_tensor(key))
}
