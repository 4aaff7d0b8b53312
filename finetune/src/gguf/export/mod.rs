//! Writes a model or an adapter for llama.cpp.

mod adapter;
mod merged;

use std::collections::BTreeSet;
use std::path::Path;

pub use adapter::export_adapter;
use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fused::pretrained::TensorStream;
pub use merged::export_model;

use super::architecture::Architecture;
use super::layout::{self, Slot};
use crate::causal_lm::Config;
use crate::source::{Base, Source};

/// What has been written.
#[derive(Debug)]
#[non_exhaustive]
pub struct Exported {
    /// The size of the file.
    pub bytes: u64,
    /// What its user should know, such as where llama.cpp differs from transformers.
    pub notes: Vec<String>,
}

/// The tensors of a source, of which none is read yet but a tied table.
struct Model {
    architecture: Architecture,
    config: Config,
    stream: TensorStream,
    slots: Vec<Slot>,
    /// Whether the head is the table in the base, and with the adapter.
    is_tied: [bool; 2],
}

impl Model {
    fn open(source: &Source, path: &Path) -> Result<Self> {
        require_free(source, path)?;
        let config = Config::read(source.base.folder())?;
        let architecture = Architecture::of(&config)?;
        let weights = source.base.weights(DType::F32, &Device::Cpu)?;
        let stored = weights.report().unused;
        let stream = TensorStream::new(weights.clone(), source.adapter.as_deref())?;
        let [body, head] = config.declare(&stream.var_builder());
        let (table, shape) =
            (format!("{body}.embed_tokens.weight"), [config.vocab_size, config.hidden_size]);
        let is_tied = if config.is_tied { stream.tie(head, &table, &shape)? } else { [false; 2] };
        let has_head = !(is_tied[1] && architecture.may_tie_head());
        let slots = layout::slots(architecture, &config, body, has_head.then_some(head));
        require_all_used(&stored, &slots)?;
        if let Some(expected) = source.settings["base"].as_u64() {
            let keys = slots
                .iter()
                .flat_map(|slot| &slot.keys)
                .filter(|key| !(is_tied[0] && *key == head));
            ensure!(
                weights.fingerprint_of(&keys.cloned().collect())? == expected,
                "the base's weights have changed since the adapter was trained, expected those of the run"
            );
        }
        Ok(Self { architecture, config, stream, slots, is_tied })
    }
}

fn require_free(source: &Source, path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "it is a folder");
    // A rename would put the file in the place of a device or a pipe.
    ensure!(!path.exists() || path.is_file(), "it is no plain file");
    let Ok(path) = path.canonicalize() else { return Ok(()) };
    if let Base::Gguf(base) = &source.base {
        let is_source = path == base.path().canonicalize()?;
        ensure!(!is_source, "it is the file that the model is read from, expected another name");
    }
    let is_origin = source.settings["model"].as_str().is_some_and(|model| path == Path::new(model));
    ensure!(!is_origin, "it is the file that the run began from, expected another name");
    Ok(())
}

/// Files with more layers or biases than their config would lose those in silence.
fn require_all_used(stored: &[String], slots: &[Slot]) -> Result<()> {
    let used: BTreeSet<&String> = slots.iter().flat_map(|slot| &slot.keys).collect();
    let matters = |key: &&String| {
        key.contains(".layers.") && !key.contains("vision_tower") && !key.ends_with("inv_freq")
    };
    match stored.iter().filter(matters).find(|key| !used.contains(key)) {
        Some(key) => {
            bail!("the files have {key}, which the model of their config.json does not use")
        }
        None => Ok(()),
    }
}

fn in_order_of_file(rows: Tensor, slot: &Slot) -> Result<Tensor> {
    let Some(order) = slot.row_order() else { return Ok(rows) };
    Ok(rows.contiguous()?.index_select(&Tensor::new(order, rows.device())?, 0)?)
}
