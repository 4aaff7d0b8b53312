//! Keeps the config that will be saved true to the model that is built.

use candle_core::Result;
use candle_nn::VarBuilder;
use serde_json::Value;

use super::source::Source;
use crate::base::lock;

/// For a model that may be built from other settings than its folder's `config.json`. `amend` gets that
/// config from the [`Weights`](super::Weights) behind `vb`, if there are any, and makes it describe the model.
///
/// An error from `amend` does not stop the model from being built, but its weights then refuse to train or be saved.
pub fn amend_config(vb: &VarBuilder, amend: impl FnOnce(&mut Value) -> Result<()>) {
    let weights = Source::of(vb, "").and_then(|(source, _)| source.weights());
    let Some(weights) = weights else { return };
    let mut state = lock(&weights.state);
    let Some(mut config) = state.config.clone() else { return };
    match amend(&mut config) {
        Err(error) => state.config_fault = Some(error.to_string()),
        Ok(()) if state.is_config_in_use && state.config.as_ref() != Some(&config) => {
            state.config_fault =
                Some("two models with different configs share these weights".to_owned());
        }
        Ok(()) => state.config = Some(config),
    }
    state.is_config_in_use = true;
}
