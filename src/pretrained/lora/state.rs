//! What a `Lora` has borrowed from its base, and what it owns.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use candle_core::{Result, Tensor, Var};

use super::LoraConfig;
use crate::base::{Moment, has_changed_since, require};
use crate::ops::adapter::{Adapter, AdapterSet, CHECK};
use crate::pretrained::files::Stored;
use crate::pretrained::names::{self, layer_of};
use crate::pretrained::{Architecture, Weights};

/// All keys are the model's own, as in the base's files.
pub(crate) struct State {
    pub config: LoraConfig,
    pub architecture: Architecture,
    /// The base, if it is one of ours.
    pub weights: Option<Weights>,
    /// The tensors of a saved adapter.
    pub stored: Option<BTreeMap<String, Stored>>,
    pub handed_out: BTreeMap<String, Tensor>,
    /// The base's tensor for each of those keys, where it has one.
    pub borrowed: BTreeMap<String, Tensor>,
    /// The keys that the model ties to another, each with that key.
    pub ties: BTreeMap<String, String>,
    /// One for each matrix.
    pub adapters: BTreeMap<String, Arc<Adapter>>,
    /// The keys that were handed out as a copy.
    pub own: BTreeMap<String, Own>,
    /// What an optimizer steps.
    pub variables: BTreeMap<String, Var>,
    pub set: Arc<AdapterSet>,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Own {
    /// It trains in full, as part of this module.
    Trained(String),
    /// BatchNorm updates it.
    Statistic,
    /// The saved adapter has other values than the base, under this key.
    Frozen(String),
}

impl State {
    pub fn new(config: LoraConfig, weights: Option<Weights>) -> Self {
        Self {
            config,
            architecture: Architecture::default(),
            weights,
            stored: None,
            handed_out: BTreeMap::new(),
            borrowed: BTreeMap::new(),
            ties: BTreeMap::new(),
            adapters: BTreeMap::new(),
            own: BTreeMap::new(),
            variables: BTreeMap::new(),
            set: Arc::default(),
        }
    }

    /// Takes a saved adapter's tensors. The model refuses to run until each has found its place.
    pub fn set_stored(&mut self, stored: BTreeMap<String, Stored>) {
        // PEFT saves copies for a head that follows its table. One that is tied by hand never asks for them.
        let changes_table = |key: &String| {
            names::ends("embed_tokens.weight", key)
                || names::ends("embed_tokens.lora_embedding_A", key)
        };
        let head_follows = self.config.keeps_ties && stored.keys().any(changes_table);
        for key in stored.keys() {
            let is_copy = head_follows && key.starts_with("lm_head.");
            if !is_copy && !names::ends("num_batches_tracked", key) {
                let complaint = format!("the adapter has {key}, expected only keys of the model");
                self.set.await_use(key, complaint);
            }
        }
        self.stored = Some(stored);
    }

    pub fn declare(&mut self, architecture: Architecture) {
        if !self.handed_out.is_empty() {
            return;
        }
        if let Some(stored) = self.stored.take() {
            stored.keys().for_each(|key| self.set.note_use(key));
            let renamed =
                stored.into_iter().map(|(key, tensor)| (architecture.name_in_files(&key), tensor));
            self.set_stored(renamed.collect());
        }
        self.architecture = architecture;
    }

    /// Notes that `key` is tied to `shared`. False if that is not ours.
    pub fn tie(&mut self, key: &str, shared: &Tensor) -> bool {
        let mut untied = self.handed_out.clone();
        untied.retain(|key, _| !self.is_shared(key));
        let Some(shared) = names::key_of(&untied, shared) else { return false };
        if !self.handed_out.contains_key(key) {
            self.ties.insert(key.to_owned(), shared);
        }
        true
    }

    /// Whether `key` was handed out as the very tensor that it is tied to.
    pub fn is_shared(&self, key: &str) -> bool {
        let id = |key: &str| self.handed_out.get(key).map(Tensor::id);
        self.ties.get(key).is_some_and(|shared| id(key) == id(shared))
    }

    pub fn saved(&self, key: &str) -> Option<&Stored> {
        self.stored.as_ref()?.get(key)
    }

    /// Whether `pattern` is the end of the layer's name, in the files or in transformers.
    pub fn names_layer(&self, pattern: &str, layer: &str) -> bool {
        names::ends(pattern, layer)
            || names::ends(pattern, &self.architecture.name_in_memory(layer))
    }

    /// The module around `key` whose name ends in `pattern`, under transformers' name.
    pub fn module_around(&self, pattern: &str, key: &str) -> Option<String> {
        let layers = [layer_of(key).to_owned(), self.architecture.name_in_memory(layer_of(key))];
        let module = layers.iter().find_map(|layer| names::up_to(pattern, layer))?;
        Some(self.architecture.name_in_memory(&module))
    }

    /// Whether the copy of `key` may have other values than the base's.
    pub fn differs_from_base(&self, key: &str) -> bool {
        let tensor = &self.handed_out[key];
        match self.own.get(key) {
            Some(Own::Statistic) => {
                self.saved(key).is_some() || has_changed_since(Moment::of(tensor), tensor)
            }
            own => own.is_some(),
        }
    }

    pub fn require_unmerged(&self) -> Result<()> {
        require!(
            CHECK,
            !self.set.is_merged.load(Ordering::SeqCst),
            "the adapter has been merged, expected its base to be used from then on"
        );
        require!(
            CHECK,
            !self.set.is_off.load(Ordering::SeqCst),
            "the adapter is disabled, expected this call outside `Lora::disabled`"
        );
        Ok(())
    }

    /// Everything that the config or the saved adapter names has found a layer that applies it.
    pub fn require_complete(&self) -> Result<()> {
        self.require_unmerged()?;
        if self.stored.is_none() {
            self.require_all_named()?;
            self.require_fit_for_peft()?;
        }
        self.adapters.values().try_for_each(|adapter| adapter.require_fitting_layers())?;
        self.set.require_all_used()
    }

    fn require_all_named(&self) -> Result<()> {
        let has = |pattern: &str, is_wanted: fn(&Adapter) -> bool| {
            let is_named = |key: &str| self.names_layer(pattern, layer_of(key));
            let mut keys = self.handed_out.keys().filter(|key| is_named(key));
            keys.any(|key| {
                let key = if self.is_shared(key) { &self.ties[key] } else { key };
                self.adapters.get(key).is_some_and(|adapter| is_wanted(adapter))
            })
        };
        let matrices = || names::listed(self.adapters.keys());
        for target in &self.config.targets {
            require!(
                CHECK,
                has(target, |adapter| adapter.updates.low_rank.is_some()),
                "the target {target:?} is no layer of the model, expected one with a weight such as {}",
                matrices()
            );
        }
        for (layer, _) in &self.config.tokens {
            require!(
                CHECK,
                has(layer, |adapter| adapter.updates.rows.is_some()),
                "{layer:?} has trainable tokens, expected a layer with a weight such as {}",
                matrices()
            );
        }
        for module in &self.config.whole {
            require!(
                CHECK,
                self.handed_out.keys().any(|key| self.module_around(module, key).is_some()),
                "the module to save {module:?} is not in the model, expected part of a key"
            );
        }
        Ok(())
    }
}
