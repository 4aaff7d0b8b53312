//! The settings of rotary embeddings.

use candle_nn::pretrained::RopeScaling;
use serde_json::{Map, Value};

use super::keys::{Keys, Outcome};

pub(super) const CONTEXT: &str = "original_max_position_embeddings";

pub(super) fn settings(keys: &Keys, layer_type: &str) -> Outcome<Map<String, Value>> {
    RopeScaling::settings(keys.get("rope_scaling"), keys.get("rope_parameters"), layer_type)
        .map_err(|error| error.to_string())
}

/// Copies the base of the angles in layers of this type to `key`, and refuses any scaling of them.
pub(super) fn take_plain(keys: &mut Keys, layer_type: &str, key: &str) -> Outcome {
    let settings = settings(keys, layer_type)?;
    if settings["rope_type"] != "default" {
        let kind = &settings["rope_type"];
        return Err(format!(
            "rope_scaling or rope_parameters has the rope_type {kind}, expected none for {layer_type} in this model"
        ));
    }
    if let Some(theta) = settings.get("rope_theta") {
        keys.set(key, theta.clone());
    }
    keys.require_positive(key)
}
