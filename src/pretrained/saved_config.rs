//! Brings the source's config up to date with the model that is saved.

use candle_core::{DType, Result};
use serde_json::{Map, Value, json};

use super::weights::{HEAD_KEY, State};

type Entries = Map<String, Value>;

pub(super) fn saved_config(state: &State, dtype: DType) -> Result<Option<Value>> {
    state.require_fitting_labels()?;
    let Some(Value::Object(mut config)) = state.config.clone() else {
        return Ok(state.config.clone());
    };
    set_config_dtype(&mut config, dtype);
    if config.contains_key("architecture") {
        set_classes_for_timm(&mut config, state);
        return Ok(Some(config.into()));
    }
    set_classes(&mut config, state);
    if let Some(name) = &state.architecture.name {
        config.insert("architectures".into(), json!([name]));
    }
    // Some readers trust this key more than the files. In T5 it also scales the logits.
    let has_own_head = state.handed_out.contains_key(HEAD_KEY);
    if has_own_head && config.contains_key("model_type") && !state.is_encoder_decoder() {
        config.insert("tie_word_embeddings".into(), false.into());
    }
    Ok(Some(config.into()))
}

/// Makes a model's `config.json` name the dtype of its weights. transformers would round them to the dtype that
/// the config names, or else to that of any one.
pub fn set_config_dtype(config: &mut Entries, dtype: DType) {
    let name = match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        DType::F64 => "float64",
        _ => "float32",
    };
    if config.contains_key("model_type") && !config.contains_key("torch_dtype") {
        config.insert("dtype".into(), name.into());
    }
    for (key, value) in config {
        match value {
            Value::Object(part) if key.ends_with("_config") => set_config_dtype(part, dtype),
            _ if key == "dtype" || key == "torch_dtype" => *value = name.into(),
            _ => {}
        }
    }
}

fn set_classes(config: &mut Entries, state: &State) {
    let named = config.get("id2label").and_then(Value::as_object).map(Map::len);
    let labels = match (&state.labels, state.architecture.classes) {
        (Some(labels), _) => labels.clone(),
        (None, Some(classes)) if named != Some(classes) => {
            (0..classes).map(|id| format!("LABEL_{id}")).collect()
        }
        (None, _) => return,
    };
    let numbered = || labels.iter().enumerate();
    let by_id = numbered().map(|(id, label)| (id.to_string(), json!(label)));
    let by_label = numbered().map(|(id, label)| (label.clone(), json!(id)));
    config.insert("id2label".into(), by_id.collect::<Entries>().into());
    config.insert("label2id".into(), by_label.collect::<Entries>().into());
    config.remove("num_labels");
    // What the old head was trained for, which decides between softmax and sigmoid.
    if named != Some(labels.len()) || state.handed_out.keys().any(|key| state.is_new(key)) {
        config.remove("problem_type");
    }
}

fn set_classes_for_timm(config: &mut Entries, state: &State) {
    let layer = config.get("pretrained_cfg").and_then(|about| about["classifier"].as_str());
    let head = layer.map(|layer| format!("{layer}.weight")).filter(|key| state.is_new(key));
    let rows = head.and_then(|key| state.handed_out.get(&key)?.dims().first().copied());
    let Some(classes) = state.labels.as_ref().map(Vec::len).or(rows) else { return };
    config.insert("num_classes".into(), classes.into());
    config.remove("label_descriptions");
    match &state.labels {
        Some(labels) => config.insert("label_names".into(), json!(labels)),
        None => config.remove("label_names"),
    };
}
