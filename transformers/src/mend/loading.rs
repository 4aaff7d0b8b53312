//! Parameters that a checkpoint may lack, or name in several ways.

use candle::{Result, Tensor};
use candle_nn::{Activation, Init, VarBuilder, init};

use crate::models::with_tracing::Linear;
use crate::models::{bert, t5};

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

/// Whether T5's table goes by the name `shared`, as it does in a new model.
pub fn has_shared_table(vb: &VarBuilder) -> bool {
    let others = ["decoder.embed_tokens.weight", "encoder.embed_tokens.weight"];
    vb.contains_tensor("shared.weight") || !others.iter().any(|key| vb.contains_tensor(key))
}

/// T5's feed-forward layer when the config names none.
pub fn plain_relu() -> t5::ActivationWithOptionalGating {
    t5::ActivationWithOptionalGating { gated: false, activation: Activation::Relu }
}

/// `vb` is at `cls.predictions`, beside `bert`.
pub fn tied_bert_head(config: &bert::Config, vb: &VarBuilder) -> Result<Linear> {
    let prefix = vb.prefix();
    let model = prefix.strip_suffix("cls.predictions").unwrap_or_default();
    let table = vb.set_prefix(format!("{model}bert.embeddings.word_embeddings"));
    let table = candle_nn::embedding(config.vocab_size, config.hidden_size, table)?;
    let has_only_copy = vb.contains_tensor("decoder.bias") && !vb.contains_tensor("bias");
    let key = if has_only_copy { "decoder.bias" } else { "bias" };
    let bias = vb.get_with_hints(config.vocab_size, key, init::ZERO)?;
    Ok(Linear::from_weights(table.embeddings().clone(), Some(bias)))
}
