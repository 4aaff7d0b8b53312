//! The files beside the weights: the config, the tokenizer, the chat template and the like.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_fused::pretrained::{Weights, read_json};
use serde_json::Value;

use super::Entry;
use crate::source::Source;

/// If an adapter has a tokenizer, these files of its base would add to that one, or overrule it.
const OF_TOKENIZER: [&str; 6] = [
    "added_tokens.json",
    "additional_chat_templates",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
];

/// The `config.json` of the merged model. A classifier's adapter has its own, which names the classes.
pub(super) fn config_of(source: &Source) -> Result<Value> {
    let path = source.folder_of_config().join("config.json");
    let config = read_json(&path)?;
    ensure!(config.is_object(), "{} is not a JSON object", path.display());
    Ok(config)
}

/// With another config, transformers would leave the adapter's head out, or put a random one in its place.
pub(super) fn require_fitting_head(source: &Source, config: &Value, all: &[Entry]) -> Result<()> {
    const LAST_LAYERS: [&str; 3] =
        ["classifier.weight", "classifier.out_proj.weight", "score.weight"];
    const WAY_OUT: &str = "expected the classifier's own config.json in the adapter's folder";
    if source.adapter.is_none() {
        return Ok(());
    }
    let last = all.iter().find(|entry| LAST_LAYERS.contains(&entry.name.as_str()));
    let class = config["architectures"][0].as_str().unwrap_or_default();
    if !class.ends_with("Classification") {
        ensure!(
            last.is_none() && source.adapter_config["task_type"] != "SEQ_CLS",
            "the adapter is a classifier's, and the config is for {class:?}; {WAY_OUT}"
        );
        return Ok(());
    }
    // transformers leaves the usual two labels out of a config.
    let labels = config["id2label"].as_object().map(|labels| labels.len() as u64);
    let labels = labels.or(config["num_labels"].as_u64()).unwrap_or(2);
    let classes = last.and_then(|entry| entry.shape.first()).map_or(0, |&rows| rows as u64);
    ensure!(
        classes == labels,
        "the head has {classes} classes, and the config has {labels} labels; {WAY_OUT}"
    );
    Ok(())
}

/// Copies the base's other files into `folder`, and the adapter's over them.
pub(super) fn copy(source: &Source, folder: &Path) -> Result<()> {
    source.base.weights(DType::F32, &Device::Cpu)?.save_tokenizer(folder)?;
    let Some(adapter) = &source.adapter else { return Ok(()) };
    if adapter.join("tokenizer.json").is_file() {
        for path in OF_TOKENIZER.map(|name| folder.join(name)).iter().filter(|path| path.exists()) {
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
        }
    }
    let own = Weights::open(adapter.join("adapter_model.safetensors"), DType::F32, &Device::Cpu)?;
    Ok(own.save_tokenizer(folder)?)
}
