//! Adapters in the format of the PEFT library. docs/formats.md describes it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::{VarBuilder, VarMap};
use serde_json::{Map, Value, json};

use super::state::Own;
use super::{Lora, State, naming, peft_config};
use crate::base::{lock, require};
use crate::ops::adapter::CHECK;
use crate::pretrained::files::{self, ADAPTER_CONFIG_FILE, ADAPTER_TENSORS_FILE, about};
use crate::pretrained::folder::{Content, Saved, write_folder};
use crate::pretrained::names::{self, layer_of};
use crate::pretrained::resuming::{named_tensors, set_from};
use crate::pretrained::saving::model_files;
use crate::pretrained::weights::HEAD_KEY;
use crate::quantized::dequantize;

/// PEFT's keys have this before the model's own.
const PREFIX: &str = "base_model.model.";

impl<'a> Lora<'a> {
    /// The adapters that PEFT or [`save`](Self::save) wrote to `folder`, for the model in `base`.
    /// Variants such as DoRA, and ranks that differ by layer, are refused. So is a forward of the model,
    /// if one of the saved tensors has found no layer in it.
    pub fn load(base: VarBuilder<'a>, folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(ADAPTER_TENSORS_FILE);
        let mut stored = BTreeMap::new();
        for (key, tensor) in files::open(std::slice::from_ref(&path))? {
            let Some(key) = key.strip_prefix(PREFIX) else {
                return Err(about(
                    &path,
                    format!("has {key:?}, expected keys that start with {PREFIX}"),
                ));
            };
            stored.insert(key.to_owned(), tensor);
        }
        let mut config = peft_config::read(&folder.as_ref().join(ADAPTER_CONFIG_FILE), &stored)?;
        let stored = naming::named_as_in(&base.root(), &mut config, stored);
        let lora = Self::new(base, config).map_err(|error| about(folder.as_ref(), error))?;
        lock(&lora.state).set_stored(stored);
        Ok(lora)
    }

    /// [`trainable`](Self::trainable) under the keys that [`save`](Self::save) writes, so that `VarMap::load`
    /// takes a run's adapters back from its `adapter_model.safetensors`.
    pub fn trainable_as_saved(&self) -> Result<VarMap> {
        let (plain, saved) = (self.trainable()?, VarMap::new());
        let state = lock(&self.state);
        lock(saved.data())
            .extend(lock(plain.data()).drain().map(|(key, var)| (state.saved_key(&key), var)));
        Ok(saved)
    }

    /// Sets all that this `Lora` trains, and BatchNorm's statistics, to what [`save`](Self::save) wrote to `folder`.
    pub fn resume_from(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (path, vars) = (folder.as_ref().join(ADAPTER_TENSORS_FILE), self.trainable_as_saved()?);
        let (state, stored) = (lock(&self.state), files::open(std::slice::from_ref(&path))?);
        let mut tensors = named_tensors(&vars);
        for key in state.own.keys().filter(|key| names::is_statistic(key)) {
            // Those that had not changed are not in the file.
            if stored.contains_key(&state.saved_key(key)) {
                tensors.insert(state.saved_key(key), state.handed_out[key].clone());
            }
        }
        set_from(&path, &tensors)
    }

    /// Writes the adapters as a folder for PEFT's `PeftModel.from_pretrained`. Nothing in the folder is
    /// replaced until both files have been written.
    ///
    /// It is an error if the base has been trained or merged into since it was loaded or saved.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        write_folder(folder.as_ref(), self.files()?)
    }

    /// Writes the adapters and their base, which is a [`Weights`](crate::pretrained::Weights), into one folder.
    /// transformers loads that as a whole model and applies the adapters. It is the only form in which it
    /// finds a classifier's labels, since PEFT's files have no place for them.
    pub fn save_with_base(&self, folder: impl AsRef<Path>) -> Result<()> {
        let Some(base) = lock(&self.state).weights.clone() else {
            candle_core::bail!(
                "{}: the base is another kind of builder, expected a `Weights`",
                CHECK.0
            )
        };
        let mut files = self.files()?;
        files.extend(model_files(&lock(&base.state), base.dtype, folder.as_ref())?);
        write_folder(folder.as_ref(), files)
    }

    /// [`LoraConfig::for_model`](super::LoraConfig::for_model) for adapters that were [loaded](Self::load).
    #[must_use]
    pub fn for_model(self, name_or_path: &str, task_type: &str) -> Self {
        lock(&self.state).config.base = Some([name_or_path, task_type].map(str::to_owned));
        self
    }

    fn files(&self) -> Result<Vec<(String, Content)>> {
        let state = lock(&self.state);
        state.require_complete()?;
        state.require_saved_base()?;
        let contents = state.contents()?;
        let config = state.saved_config(&contents);
        let tensors = contents.tensors.into_iter();
        let tensors = tensors.map(|(key, tensor)| {
            Ok((state.saved_key(&key), Saved::Tensor(dequantize(&tensor.detach())?)))
        });
        Ok(vec![
            (ADAPTER_CONFIG_FILE.to_owned(), Content::Json(config)),
            (ADAPTER_TENSORS_FILE.to_owned(), Content::Tensors(tensors.collect::<Result<_>>()?)),
        ])
    }
}

#[derive(Default)]
struct Contents {
    tensors: BTreeMap<String, Tensor>,
    modules_to_save: BTreeSet<String>,
    has_tied_head: bool,
}

impl State {
    fn saved_key(&self, key: &str) -> String {
        format!("{PREFIX}{}", self.name_in_peft(key))
    }

    /// Checked before the training, which would otherwise end in an adapter that PEFT cannot load.
    pub(super) fn require_fit_for_peft(&self) -> Result<()> {
        for (key, adapter) in &self.adapters {
            require!(
                CHECK,
                adapter.updates.rows.is_none() || adapter.updates.low_rank.is_none(),
                "{key} is a target and has trainable tokens, or is tied to a table that has; expected one of the two, as in PEFT"
            );
        }
        self.require_rows_tied_as_in_peft()
    }

    /// PEFT goes by the config. It gives the table, with its rows, to all layers that are tied to it there, or
    /// to none if one has other rows.
    pub(super) fn require_rows_tied_as_in_peft(&self) -> Result<()> {
        let rows_of = |key: &str| self.adapters.get(key)?.updates.rows.as_ref();
        for (layer, table) in &self.ties {
            let Some(rows) = rows_of(table) else { continue };
            let has_other_rows =
                |layer: &String| rows_of(layer).is_some_and(|own| own.ids != rows.ids);
            let is_tied_there =
                !self.ties.iter().any(|(layer, to)| to == table && has_other_rows(layer));
            let is_tied_here = self.table_of(layer).is_some() && !has_other_rows(layer);
            require!(
                CHECK,
                is_tied_here == is_tied_there || !self.handed_out.contains_key(layer),
                "{table} has trainable tokens, with which PEFT would {} {layer}, unlike the model here; expected that table among the `modules_to_save`",
                if is_tied_there { "put it in place of" } else { "untie it from" }
            );
        }
        Ok(())
    }

    fn require_saved_base(&self) -> Result<()> {
        let Some(weights) = &self.weights else { return Ok(()) };
        let weights = lock(&weights.state);
        for (key, tensor) in &self.borrowed {
            let key = if self.is_shared(key) { &self.ties[key] } else { key };
            require!(
                CHECK,
                self.differs_from_base(key) || !weights.is_unsaved(tensor),
                "{key} of the base has changed since it was loaded or saved, so the adapter would fit no saved model; expected `Weights::save` before the adapter was made, or `merge` now"
            );
        }
        Ok(())
    }

    fn contents(&self) -> Result<Contents> {
        let mut contents = Contents::default();
        contents
            .tensors
            .extend(self.variables.iter().map(|(key, var)| (key.clone(), var.as_tensor().clone())));
        // PEFT wants all the tensors of a module, also the frozen ones.
        let mut layers = BTreeSet::new();
        for (key, own) in &self.own {
            match own {
                Own::Trained(module) => {
                    contents.modules_to_save.insert(module.clone());
                    contents.tensors.insert(key.clone(), self.handed_out[key].clone());
                }
                Own::Frozen(name) => {
                    drop(contents.tensors.insert(name.clone(), self.handed_out[key].clone()))
                }
                Own::Statistic => layers.extend(self.differs_from_base(key).then(|| layer_of(key))),
            }
        }
        for (head, table) in self.ties.iter().filter(|(head, _)| self.is_shared(head)) {
            let low_rank =
                self.adapters.get(table).and_then(|table| table.updates.low_rank.as_ref());
            let is_trained = self.variables.contains_key(table);
            contents.has_tied_head |=
                low_rank.is_some() || is_trained && self.adapters.contains_key(table);
            layers.extend(is_trained.then(|| layer_of(head)));
        }
        // PEFT can tie only a `Linear` layer. Any other gets its own copy there.
        contents.has_tied_head &=
            !self.ties.keys().any(|key| names::ends("embed_tokens.weight", key));
        for layer in layers {
            let name = self.architecture.name_in_memory(layer);
            if !contents
                .modules_to_save
                .iter()
                .any(|module| name.starts_with(&format!("{module}.")))
            {
                contents.modules_to_save.insert(name);
            }
            let own = self.handed_out.iter().filter(|(key, _)| layer_of(key) == layer);
            contents.tensors.extend(own.map(|(key, tensor)| (key.clone(), tensor.clone())));
        }
        self.add_heads_tied_by_hand(&mut contents);
        let norms = contents.tensors.keys().filter_map(|key| key.strip_suffix("running_mean"));
        for key in norms.map(|norm| format!("{norm}num_batches_tracked")).collect::<Vec<_>>() {
            contents.tensors.insert(key, Tensor::zeros((), DType::I64, &Device::Cpu)?);
        }
        Ok(contents)
    }

    /// Such a head has no name here, so it gets that of transformers' decoders.
    fn add_heads_tied_by_hand(&self, contents: &mut Contents) {
        for (key, adapter) in &self.adapters {
            let is_trained = adapter.weight.is_variable();
            let is_changed = is_trained || adapter.updates.low_rank.is_some();
            if !is_changed
                || !adapter.is_table_and_head()
                || self.ties.values().any(|table| table == key)
            {
                continue;
            }
            contents.has_tied_head = true;
            if is_trained && names::ends("embed_tokens.weight", key) {
                contents.tensors.insert(HEAD_KEY.to_owned(), adapter.weight.clone());
            }
        }
    }

    fn saved_config(&self, contents: &Contents) -> Value {
        let config = &self.config;
        let named = |key: &String| self.name_in_peft(layer_of(key));
        let adapted =
            self.adapters.iter().filter(|(_, adapter)| adapter.updates.low_rank.is_some());
        let adapted: Vec<String> = adapted.map(|(key, _)| named(key)).collect();
        // The short names, if they pick the same layers in PEFT.
        let picks = |layer: &String| config.targets.iter().any(|target| names::ends(target, layer));
        let same_there = adapted.iter().all(picks) && self.architecture.not_adapted.is_empty();
        let targets = if same_there { &config.targets } else { &adapted };
        let tokens: Map<String, Value> = (self.adapters.iter())
            .filter_map(|(key, adapter)| {
                Some((named(key), json!(adapter.updates.rows.as_ref()?.ids)))
            })
            .collect();
        let whole: Vec<_> =
            contents.modules_to_save.iter().map(|module| self.name_in_peft(module)).collect();
        json!({
            "peft_type": "LORA",
            "base_model_name_or_path": config.base.as_ref().map(|[name, _]| name),
            "task_type": config.base.as_ref().map(|[_, task]| task),
            "r": config.rank,
            "lora_alpha": config.alpha,
            "lora_dropout": config.dropout.to_string().parse::<f64>().ok(),
            "use_rslora": config.is_rank_stabilized,
            "bias": "none",
            "target_modules": targets,
            "modules_to_save": (!whole.is_empty()).then_some(whole),
            "trainable_token_indices": (!tokens.is_empty()).then_some(tokens),
            "ensure_weight_tying": contents.has_tied_head,
        })
    }
}
