//! A config that was changed in code is saved with those changes.

use candle::{Error, bail};
use candle_nn::VarBuilder;
use candle_nn::pretrained::amend_config;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::models::clip::ClipConfig;
use crate::models::llama::{self, LlamaConfig};

/// A key with one of these in its name changes no logits, or is up to `Weights`.
const WITHOUT_EFFECT: [&str; 12] = [
    "drop",
    "initializer",
    "label",
    "use_flash_attn",
    "use_cache",
    "max_position_embeddings",
    "bos_token",
    "eos_token",
    "model_type",
    "padding_row",
    "untrainable",
    "suppress_tokens",
];
/// Any other null in a struct stands for whatever the file says.
const NULL_IS_NONE: [&str; 4] =
    ["sliding_window", "rope_scaling", "final_logit_softcapping", "attn_logit_softcapping"];

/// Tells the `Weights` behind `vb` what the model is built from.
pub(crate) fn declare<C: Serialize + DeserializeOwned>(config: &C, vb: &VarBuilder) {
    declare_as(json!(config), |file| Ok(json!(C::deserialize(file)?)), vb);
}

pub(crate) fn declare_llama(config: &llama::Config, vb: &VarBuilder) {
    declare_as(
        json!(config),
        |file| Ok(json!(LlamaConfig::deserialize(file)?.into_config(false))),
        vb,
    );
}

/// The shapes of its weights show all but these.
pub(crate) fn declare_clip(config: &ClipConfig, vb: &VarBuilder) {
    let tower = |layers: usize, heads: usize| json!({ "num_hidden_layers": layers, "num_attention_heads": heads });
    let fields = |ClipConfig { text_config: text, vision_config: vision, .. }: &ClipConfig| {
        json!({
            "text_config": tower(text.num_hidden_layers, text.num_attention_heads),
            "vision_config": tower(vision.num_hidden_layers, vision.num_attention_heads),
        })
    };
    declare_as(fields(config), |file| Ok(fields(&ClipConfig::deserialize(file)?)), vb);
}

/// `read` gives the fields that a file leads to.
fn declare_as(built: Value, read: impl Fn(&Value) -> serde_json::Result<Value>, vb: &VarBuilder) {
    amend_config(vb, |file| {
        let changes = match read(file) {
            Ok(from_file) => differences(&built, &from_file),
            // The model is a part of another, or the file is not transformers'.
            Err(error)
                if file["model_type"].is_null() || error.to_string().starts_with("model_type") =>
            {
                return Ok(());
            }
            Err(error) => bail!("the model does not follow its config.json, where {error}"),
        };
        apply(file, changes);
        let left = differences(&built, &read(file).map_err(Error::msg)?);
        match left.keys().next() {
            Some(key) => bail!("the model was built with another {key} than its config.json gives"),
            None => Ok(()),
        }
    });
}

fn differences(built: &Value, read: &Value) -> Map<String, Value> {
    let mut changes = Map::new();
    for (key, value) in built.as_object().into_iter().flatten() {
        let is_idle_window = built["use_sliding_window"] == false
            && ["sliding_window", "max_window_layers"].contains(&&**key);
        let is_open = value.is_null() && !NULL_IS_NONE.contains(&&**key);
        if *value == read[key]
            || is_idle_window
            || is_open
            || WITHOUT_EFFECT.iter().any(|part| key.contains(part))
        {
            continue;
        }
        let inner = || differences(value, &read[key]);
        match key.as_str() {
            "extras" => changes.extend(inner()),
            "text_config" | "vision_config" if inner().is_empty() => {}
            "text_config" | "vision_config" => drop(changes.insert(key.clone(), inner().into())),
            _ => drop(changes.insert(key.clone(), value.clone())),
        }
    }
    changes
}

fn apply(file: &mut Value, changes: Map<String, Value>) {
    let layers = changes.get("num_hidden_layers").and_then(Value::as_u64);
    if let (Some(layers), Some(Value::Array(kinds))) = (layers, file.get_mut("layer_types")) {
        kinds.truncate(layers as usize);
    }
    for (key, value) in changes {
        match value {
            Value::Object(part) if key.ends_with("_config") => apply(&mut file[&key], part),
            value => file[&key] = value,
        }
    }
}
