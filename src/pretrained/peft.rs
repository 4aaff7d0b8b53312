//! Adapters in the format of the PEFT library.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::Result;
use candle_nn::{VarBuilder, VarMap};
use serde_json::{Value, json};

use super::files::{self, about};
use super::saving::{Saved, pretty, write_folder};
use super::{Lora, LoraConfig, names};
use crate::base::lock;

const CONFIG_FILE: &str = "adapter_config.json";
const TENSORS_FILE: &str = "adapter_model.safetensors";
/// PEFT's keys have this before the model's own.
const PREFIX: &str = "base_model.model.";
/// Options that change what the factors mean, and that leave no tensor by which to tell.
const UNSUPPORTED: [&str; 8] = [
    "alora_invocation_tokens",
    "alpha_pattern",
    "fan_in_fan_out",
    "layer_replication",
    "rank_pattern",
    "target_parameters",
    "use_dora",
    "use_qalora",
];

impl<'a> Lora<'a> {
    /// The adapters that PEFT or [`save`](Self::save) wrote to `folder`, for the model in `base`.
    /// Variants such as DoRA, and ranks that differ by layer, are refused.
    pub fn load(base: VarBuilder<'a>, folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(TENSORS_FILE);
        let mut stored = BTreeMap::new();
        for (key, tensor) in files::open(std::slice::from_ref(&path))? {
            let Some(key) = key.strip_prefix(PREFIX) else {
                return Err(about(
                    &path,
                    format!("has {key}, expected keys that start with {PREFIX}"),
                ));
            };
            stored.insert(key.to_owned(), tensor);
        }
        // The config may pick layers by a regular expression, but the keys name them plainly.
        let layers: Vec<_> =
            stored.keys().filter_map(|key| key.strip_suffix(".lora_A.weight")).collect();
        let config = read_config(&folder.as_ref().join(CONFIG_FILE), &layers)?;
        let lora = Self::new(base, config).map_err(|error| about(folder.as_ref(), error))?;
        lock(&lora.state).stored = Some(stored);
        Ok(lora)
    }

    /// [`trainable`](Self::trainable) under the keys that [`save`](Self::save) writes, so that `VarMap::load`
    /// takes a run's adapters back from its `adapter_model.safetensors`.
    pub fn trainable_as_saved(&self) -> Result<VarMap> {
        let (plain, saved) = (self.trainable()?, VarMap::new());
        lock(saved.data())
            .extend(lock(plain.data()).drain().map(|(key, var)| (format!("{PREFIX}{key}"), var)));
        Ok(saved)
    }

    /// Writes the adapters as a folder for PEFT's `PeftModel.from_pretrained`. Nothing in the folder is
    /// replaced until both files have been written.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let state = lock(&self.state);
        state.require_complete()?;
        let config = &state.config;
        let json = json!({
            "peft_type": "LORA",
            "base_model_name_or_path": config.base.as_ref().map(|[name, _]| name),
            "task_type": config.base.as_ref().map(|[_, task]| task),
            "r": config.rank,
            "lora_alpha": config.alpha,
            "lora_dropout": config.dropout.to_string().parse::<f64>().ok(),
            "use_rslora": config.is_rank_stabilized,
            "target_modules": config.targets,
            "modules_to_save": (!config.whole.is_empty()).then_some(&config.whole),
        });
        let tensors = (state.variables.iter())
            .map(|(key, var)| (format!("{PREFIX}{key}"), Saved::Tensor(var.as_detached_tensor())));
        write_folder(
            folder.as_ref(),
            (TENSORS_FILE, tensors.collect()),
            &[(CONFIG_FILE, pretty(&json))],
        )
    }
}

fn read_config(path: &Path, layers: &[&str]) -> Result<LoraConfig> {
    let json = files::read_json(path)?;
    if json["peft_type"] != "LORA" {
        return Err(about(path, format!("peft_type is {}, expected LORA", json["peft_type"])));
    }
    let is_set =
        |key: &&str| ![Value::Null, json!(false), json!({}), json!([])].contains(&json[key]);
    if let Some(key) = UNSUPPORTED.into_iter().find(is_set) {
        return Err(about(path, format!("{key} is {}, expected plain LoRA", json[key])));
    }
    // These move part of each weight into its adapter, so the adapter does not fit the original model.
    let start = json["init_lora_weights"].as_str().unwrap_or_default();
    if ["pissa", "olora", "corda", "loftq"].iter().any(|kind| start.starts_with(kind)) {
        return Err(about(path, format!("init_lora_weights is {start}, expected plain LoRA")));
    }
    let (Some(rank), Some(alpha)) = (json["r"].as_u64(), json["lora_alpha"].as_f64()) else {
        return Err(about(path, "expected the numbers r and lora_alpha"));
    };
    let whole = json["modules_to_save"].as_array().into_iter().flatten().filter_map(Value::as_str);
    Ok(LoraConfig {
        targets: names::owned(layers),
        whole: whole.map(str::to_owned).collect(),
        rank: rank as usize,
        alpha,
        dropout: json["lora_dropout"].as_f64().unwrap_or(0.0) as f32,
        is_rank_stabilized: json["use_rslora"] == true,
        base: (json["base_model_name_or_path"].as_str().zip(json["task_type"].as_str()))
            .map(|(name, task)| [name, task].map(str::to_owned)),
    })
}
