//! The tensors of a language model, checked against its config and its run.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_fused::pretrained::TensorStream;
use serde_json::{Value, json};

use super::Entry;
use crate::causal_lm::{Config, require_no_unused_layers};
use crate::gguf::layout::shapes_by_key;
use crate::source::{CHANGED_BASE, Source};

/// The head of a language model that classifies.
const SCORE: &str = "score.weight";

/// No tensor is read yet but a tied table.
pub(super) struct Decoder {
    pub config: Config,
    pub stream: TensorStream,
    /// The prefix of the body's keys, and the key of the head.
    pub body: &'static str,
    pub head: &'static str,
    /// Whether the head is the table in the base, and with the adapter.
    pub is_tied: [bool; 2],
    stored: BTreeMap<String, (DType, Vec<usize>)>,
    /// The shapes of the tensors that the config asks for, the head's included.
    needed: BTreeMap<String, Vec<usize>>,
}

impl Decoder {
    pub fn open(source: &Source) -> Result<Self> {
        let config = Config::read(source.base.folder())?;
        let weights = source.base.weights(DType::F32, &Device::Cpu)?;
        let stored = weights.stored_tensors()?;
        let stream = TensorStream::new(weights.clone(), source.adapter.as_deref())?;
        let [body, head] = config.declare(&stream.var_builder());
        let (table, shape) =
            (format!("{body}.embed_tokens.weight"), [config.vocab_size, config.hidden_size]);
        let is_tied = if config.is_tied { stream.tie(head, &table, &shape)? } else { [false; 2] };
        let needed = shapes_by_key(&config, body, head)?;
        require_no_unused_layers(stored.keys().filter(|key| !needed.contains_key(*key)))?;
        if let Some(expected) = source.settings["base"].as_u64() {
            let read = needed.keys().filter(|key| !(is_tied[0] && *key == head));
            ensure!(weights.fingerprint_of(&read.cloned().collect())? == expected, CHANGED_BASE);
        }
        Ok(Self { config, stream, body, head, is_tied, stored, needed })
    }

    /// All that transformers reads, such as a vision tower too, in an order in which it can be taken.
    pub(super) fn entries(&self) -> Vec<Entry> {
        let mut shapes: BTreeMap<_, _> =
            self.stored.iter().map(|(key, (_, shape))| (key.clone(), shape.clone())).collect();
        shapes.extend(self.stream.whole_in_adapter().remove_entry(SCORE));
        shapes.extend(self.needed.clone());
        // Old files have the rotary speeds, which every reader computes.
        shapes.retain(|key, _| !key.ends_with("inv_freq"));
        // The head comes before the table that it may be made from.
        let head = shapes.remove_entry(self.head).filter(|_| !self.is_tied[1]);
        let entry = |(key, shape): (String, _)| {
            let stored_as = self.stored.get(&key).map(|(dtype, _)| *dtype);
            Entry { name: key.clone(), key, shape, stored_as }
        };
        head.into_iter().chain(shapes).map(entry).collect()
    }

    /// Makes a `config.json` true to those entries.
    pub(super) fn amend(&self, json: &mut Value) {
        if json["architectures"].is_null() {
            json["architectures"] = json!([self.config.class]);
        }
        json["tie_word_embeddings"] = self.is_tied[1].into();
        if let Some(text) = json.get_mut("text_config").and_then(Value::as_object_mut) {
            text.insert("tie_word_embeddings".to_owned(), self.is_tied[1].into());
        }
    }
}
