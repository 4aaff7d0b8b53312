//! Reads PEFT's `adapter_config.json`. An option that is not known to be harmless is refused.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::Result;
use serde_json::{Value, json};

use super::LoraConfig;
use super::building::ROWS;
use crate::pretrained::files::{self, Stored, about};
use crate::pretrained::names;

const FOLLOWED: [&str; 11] = [
    "base_model_name_or_path",
    "ensure_weight_tying",
    "init_lora_weights",
    "lora_alpha",
    "lora_dropout",
    "modules_to_save",
    "peft_type",
    "r",
    "task_type",
    "trainable_token_indices",
    "use_rslora",
];
/// These pick what the saved tensors name anyway, or mean nothing without another option.
const WITHOUT_EFFECT: [&str; 13] = [
    "auto_mapping",
    "bias",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
];
/// The other ways to start, such as PiSSA's, move part of each weight into its adapter.
const STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub(super) fn read(path: &Path, stored: &BTreeMap<String, Stored>) -> Result<LoraConfig> {
    let json = files::read_json(path)?;
    if json["peft_type"] != "LORA" {
        return Err(about(path, format!("peft_type is {}, expected LORA", json["peft_type"])));
    }
    if let Some((key, value)) = json.as_object().into_iter().flatten().find(is_unsupported) {
        return Err(about(path, format!("{} is {value}, expected plain LoRA", key.escape_debug())));
    }
    let rank = json["r"].as_u64().and_then(|rank| usize::try_from(rank).ok());
    let (Some(rank), Some(alpha)) = (rank, json["lora_alpha"].as_f64()) else {
        return Err(about(path, "expected the numbers r and lora_alpha"));
    };
    let layers_with = |name: &str| -> Vec<String> {
        let layers = stored.keys().filter_map(|key| key.strip_suffix(name)?.strip_suffix('.'));
        layers.map(str::to_owned).collect()
    };
    let whole = json["modules_to_save"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let tokens = tokens(&json["trainable_token_indices"], &layers_with(ROWS)).ok_or_else(|| {
        about(path, "expected the ids of each layer's saved rows in trainable_token_indices")
    })?;
    // PEFT always writes `bias`. Version 1 of our own format lacks it, and has tied heads without saying so.
    let is_of_version_1 = json.get("bias").is_none();
    Ok(LoraConfig {
        // The config may pick layers by a regular expression, but the keys name them plainly.
        targets: [layers_with("lora_A.weight"), layers_with("lora_embedding_A")].concat(),
        whole: whole.map(str::to_owned).collect(),
        tokens,
        rank,
        alpha,
        dropout: json["lora_dropout"].as_f64().unwrap_or(0.0) as f32,
        is_rank_stabilized: json["use_rslora"] == true,
        is_of_version_1,
        has_bare_keys: false,
        keeps_ties: json["ensure_weight_tying"] == true || is_of_version_1,
        base: (json["base_model_name_or_path"].as_str().zip(json["task_type"].as_str()))
            .map(|(name, task)| [name, task].map(str::to_owned)),
    })
}

fn is_unsupported((key, value): &(&String, &Value)) -> bool {
    if let ("init_lora_weights", Some(start)) = (key.as_str(), value.as_str()) {
        return !STARTS.contains(&start);
    }
    let is_known = FOLLOWED.iter().chain(&WITHOUT_EFFECT).any(|known| known == key);
    !is_known && ![Value::Null, json!(false), json!({}), json!([])].contains(value)
}

/// The indices are a list for the model's table, or a list for each layer's name.
fn tokens(indices: &Value, layers: &[String]) -> Option<Vec<(String, Vec<u32>)>> {
    let of_layer = |layer: &String| {
        let ids = match indices.as_object() {
            Some(by_name) => by_name.iter().find(|(name, _)| names::ends(name, layer))?.1,
            None => indices,
        };
        Some((layer.clone(), serde_json::from_value(ids.clone()).ok()?))
    };
    layers.iter().map(of_layer).collect()
}
