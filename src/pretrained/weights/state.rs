//! Which tensors a model's files have, and what has become of each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;

use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::Init;
use serde_json::Value;

use super::CHECK;
use super::loans::Loans;
use crate::base::quantized::type_of;
use crate::base::{Moment, has_changed_since, is_real, note_change, require};
use crate::layers::initial_values::drawn;
use crate::pretrained::files::Stored;
use crate::pretrained::{Architecture, names};
use crate::primitives::{copy_of, leaf};

/// The head of transformers' language models.
pub(crate) const HEAD_KEY: &str = "lm_head.weight";

#[derive(Default)]
pub(crate) struct State {
    /// Read at the start, so that a damaged one is not first found after the training.
    pub config: Option<Value>,
    /// Whether a model has confirmed it, and why it does not describe that model.
    pub is_config_in_use: bool,
    pub config_fault: Option<String>,
    /// The model's other files. They are held open, since their folder may be gone by the time of a save.
    pub companions: Vec<(String, Arc<File>)>,
    pub stored: BTreeMap<String, Stored>,
    /// What the model was given.
    pub handed_out: BTreeMap<String, Tensor>,
    /// Further names of those tensors, each with the key of its tensor.
    pub ties: BTreeMap<String, String>,
    pub labels: Option<Vec<String>>,
    pub architecture: Architecture,
    pub loans: Loans,
    pub saved_at: Moment,
    pub allows_missing_dropout: bool,
    /// Patterns, each with whether it freezes. The last that matches decides.
    pub freezing: Vec<(String, bool)>,
    /// Patterns.
    pub new: Vec<String>,
    /// The type that matrices are rounded to, and the patterns of those that stay floats.
    pub quantizing: Option<GgmlDType>,
    pub floats: Vec<String>,
    pub missing: BTreeSet<String>,
    pub misshapen: BTreeSet<String>,
}

impl State {
    pub fn is_new(&self, key: &str) -> bool {
        let is_of_new_head = self.labels.is_some()
            && self.architecture.head_module(key).is_some()
            && !self.stored.contains_key(key);
        is_of_new_head || self.is_named_as_new(key)
    }

    pub fn is_named_as_new(&self, key: &str) -> bool {
        self.new.iter().any(|pattern| names::within(pattern, key))
    }

    pub fn is_in_use(&self, key: &str) -> bool {
        self.handed_out.contains_key(key) || self.ties.contains_key(key)
    }

    /// Whether a tensor that was handed out has values that are in no file.
    pub fn is_unsaved(&self, tensor: &Tensor) -> bool {
        has_changed_since(self.saved_at.max(Moment::of(tensor)), tensor)
    }

    pub fn is_encoder_decoder(&self) -> bool {
        self.config.as_ref().is_some_and(|config| config["is_encoder_decoder"] == true)
    }

    fn is_frozen(&self, key: &str) -> bool {
        let last = self.freezing.iter().rfind(|(pattern, _)| names::within(pattern, key));
        last.is_some_and(|(_, is_frozen)| *is_frozen) && !names::is_statistic(key)
    }

    pub fn without_base_prefix<'k>(&self, key: &'k str) -> Option<&'k str> {
        key.strip_prefix(self.architecture.base_prefix.as_ref()?)
    }

    /// The key under which the tensor `key` is kept. Files of a model without a head take on its prefix.
    pub fn settle_name(&mut self, key: &str) -> String {
        if let Some(shared) = self.ties.get(key) {
            return shared.clone();
        }
        match self.without_base_prefix(key).filter(|_| !self.stored.contains_key(key)) {
            Some(bare) if self.handed_out.contains_key(bare) => return bare.to_owned(),
            Some(bare) => {
                let stored = self.stored.remove(bare);
                self.stored.extend(stored.map(|stored| (key.to_owned(), stored)));
            }
            None => {}
        }
        key.to_owned()
    }

    pub fn hand_out(
        &mut self,
        key: &str,
        shape: Shape,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let (mut tensor, is_variable) = self.make(key, &shape, init, dtype, device)?;
        if is_variable && is_real(dtype) {
            tensor = leaf(copy_of(&tensor)?, shape);
        }
        self.handed_out.insert(key.to_owned(), tensor.clone());
        Ok(tensor)
    }

    /// The first values of a key, and whether they are to be a variable.
    fn make(
        &mut self,
        key: &str,
        shape: &Shape,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<(Tensor, bool)> {
        let stored = self.stored.get(key);
        if stored.is_some_and(|stored| stored.info.shape != shape.dims()) {
            self.misshapen.insert(key.to_owned());
        }
        if self.is_new(key) {
            return Ok((drawn(init, self.architecture.cutoff, shape, dtype, device)?, true));
        }
        let Some(stored) = stored else { return self.lacks(key) };
        require!(
            CHECK,
            stored.info.shape == shape.dims(),
            "{key} has shape {:?} in the files, expected {:?}; for a new head, name it in `initialize`",
            stored.info.shape,
            shape.dims()
        );
        let tensor = self.load(key, stored, dtype, device)?;
        let is_variable = stored.is_float() && !self.is_frozen(key) && type_of(&tensor).is_none();
        Ok((tensor, is_variable))
    }

    pub fn lacks<T>(&mut self, key: &str) -> Result<T> {
        self.missing.insert(key.to_owned());
        if self.architecture.head_module(key).is_some() {
            bail!("{}: the files have no {key}, expected `with_labels` for a new head", CHECK.0)
        }
        let similar = |other: &&String| names::ends(key, other) || names::ends(other, key);
        match self.stored.keys().find(similar) {
            Some(other) => bail!(
                "{}: the files have no {key}, but have {other}; expected the same prefix",
                CHECK.0
            ),
            None => bail!(
                "{}: the files have no {key}, expected it there or named in `initialize`",
                CHECK.0
            ),
        }
    }

    /// Makes `key` another name of `shared`, unless it has values of its own. False if `shared` is not ours.
    pub fn tie(&mut self, key: &str, shared: &Tensor) -> Result<bool> {
        let Some(shared) = names::key_of(&self.handed_out, shared) else { return Ok(false) };
        let is_tied = match (self.stored.get(key), self.stored.get(&shared)) {
            _ if self.is_in_use(key) => return Ok(true),
            _ if self.is_new(&shared) => true,
            _ if self.is_new(key) => false,
            (Some(own), Some(shared)) => own.has_values_of(shared)?,
            (own, _) => own.is_none(),
        };
        if is_tied {
            let picks =
                |pattern: &str| names::within(pattern, key) || names::within(pattern, &shared);
            if let Some((pattern, is_frozen)) =
                self.freezing.iter().rfind(|(pattern, _)| picks(pattern))
            {
                require!(
                    CHECK,
                    *is_frozen == self.is_frozen(&shared),
                    "{pattern:?} matches {key}, which is tied to {shared}; expected that name in `freeze` or `unfreeze`"
                );
            }
            self.missing.remove(key);
            self.misshapen.remove(key);
            self.ties.insert(key.to_owned(), shared);
        }
        Ok(true)
    }

    /// Gives a tied key a copy of these values, and returns it.
    pub fn untie(&mut self, key: &str, values: &Tensor) -> Result<Tensor> {
        let variable = leaf(copy_of(values)?, values.shape());
        let is_frozen = self.ties.remove(key).is_some_and(|shared| self.is_frozen(&shared));
        let tensor = if is_frozen { variable.detach() } else { variable };
        note_change(&tensor);
        self.handed_out.insert(key.to_owned(), tensor.clone());
        Ok(tensor)
    }

    /// The key in use of which an unused tensor was a copy in the files.
    pub fn original_of(&self, unused: &Stored) -> Result<Option<&String>> {
        let (bytes, info) = (unused.bytes()?, &unused.info);
        // Tensors of one repeated value, such as zero biases, are equal by chance.
        let size = info.dtype.bitsize().div_ceil(8);
        let varies = bytes.chunks(size).any(|value| value != &bytes[..size]);
        for key in self.handed_out.keys().filter(|_| varies && unused.is_float()) {
            let Some(used) = self.stored.get(key) else { continue };
            if (&used.info.shape, used.info.dtype) == (&info.shape, info.dtype)
                && used.equals(&bytes)?
            {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    pub fn require_unbuilt(&self, pattern: &str) -> Result<()> {
        match self.handed_out.keys().find(|key| names::within(pattern, key)) {
            Some(key) => bail!(
                "{}: {key} is in use already, expected this call before the model is built",
                CHECK.0
            ),
            None => Ok(()),
        }
    }

    /// The pattern picks some keys of the files, and none that is in use.
    pub fn require_fresh_keys(&self, pattern: &str) -> Result<()> {
        self.require_unbuilt(pattern)?;
        require!(
            CHECK,
            self.stored.keys().any(|key| names::within(pattern, key)),
            "{pattern:?} matches no key, expected parts of a key such as {}",
            names::listed(self.stored.keys())
        );
        Ok(())
    }

    /// Otherwise a model would seem to train in full, while only its norms do.
    pub fn require_quantized_frozen(&self) -> Result<()> {
        let mut tensors = self.handed_out.iter();
        match tensors.find(|(key, tensor)| type_of(tensor).is_some() && !self.is_frozen(key)) {
            Some((key, _)) => bail!(
                "{}: {key} is quantized and cannot train; expected a `Lora` on these weights, or that key named in `freeze` or `keep_float`",
                CHECK.0
            ),
            None => Ok(()),
        }
    }

    /// What would make the training differ from transformers', or the save fail after it.
    pub fn require_trainable(&self) -> Result<()> {
        self.require_fitting_config()?;
        self.require_own_head_used()?;
        self.require_fitting_labels()?;
        let must_be_zero = self.architecture.lacks_dropout && !self.allows_missing_dropout;
        match self.config.as_ref().filter(|_| must_be_zero).and_then(dropout_rate) {
            Some((key, rate)) => bail!(
                "{}: the config has {key} {rate}, expected 0 for a model that has no dropout here; `allow_missing_dropout` trains without it",
                CHECK.0
            ),
            None => Ok(()),
        }
    }

    pub fn require_fitting_config(&self) -> Result<()> {
        match &self.config_fault {
            Some(fault) => {
                bail!("{}: {fault}; expected `with_config` with the config to save", CHECK.0)
            }
            None => Ok(()),
        }
    }

    /// A model that ties its head by the config alone would train one head, and be saved with another.
    pub fn require_own_head_used(&self) -> Result<()> {
        let is_tied =
            self.config.as_ref().is_some_and(|config| config["tie_word_embeddings"] == true);
        let is_left_out = !self.is_in_use(HEAD_KEY) && !self.handed_out.is_empty();
        let head = self.stored.get(HEAD_KEY).filter(|_| is_tied && is_left_out);
        let Some(head) = head.filter(|_| !self.is_encoder_decoder()) else { return Ok(()) };
        require!(
            CHECK,
            self.original_of(head)?.is_some(),
            "the config ties {HEAD_KEY}, but the files have other values for it; expected the model to get it from `pretrained::tied_weight`"
        );
        Ok(())
    }

    pub fn require_fitting_labels(&self) -> Result<()> {
        match (&self.labels, self.architecture.classes) {
            (Some(labels), Some(classes)) if labels.len() != classes => bail!(
                "{}: there are {} labels, expected one for each of the head's {classes} classes",
                CHECK.0,
                labels.len()
            ),
            _ => Ok(()),
        }
    }
}

/// The first key of a config or of its parts that asks for some kind of dropout.
fn dropout_rate(config: &Value) -> Option<(&str, f64)> {
    config.as_object()?.iter().find_map(|(key, value)| {
        let is_rate =
            ["dropout", "pdrop", "drop_path", "layerdrop"].iter().any(|kind| key.contains(kind));
        let rate = value.as_f64().filter(|&rate| is_rate && rate > 0.0);
        rate.map(|rate| (key.as_str(), rate)).or_else(|| dropout_rate(value))
    })
}
