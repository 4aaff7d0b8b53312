//! Writes a model or an adapter for llama.cpp.

mod adapter;
mod merged;

use std::path::Path;

pub use adapter::export_gguf_adapter;
use anyhow::{Result, ensure};
use candle_core::Tensor;
use candle_fused::pretrained::{TensorStream, read_json};
pub use merged::export_gguf;

use super::{Decoder, Exported};
use crate::causal_lm::Config;
use crate::gguf::architecture::Architecture;
use crate::gguf::layout::{self, Slot};
use crate::source::{Base, Source};
use crate::text_encoder;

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
        ensure!(
            !text_encoder::Config::is_of_encoder(&read_json(
                source.base.folder().join("config.json")
            )?),
            "the model is a classifier or an embedder, and only language models are written as GGUF; export it as a folder, with a name that does not end in .gguf"
        );
        let Decoder { config, stream, body, head, is_tied, .. } = Decoder::open(source)?;
        let architecture = Architecture::of(&config)?;
        let has_head = !(is_tied[1] && architecture.may_tie_head());
        let slots = layout::slots(architecture, &config, body, has_head.then_some(head));
        Ok(Self { architecture, config, stream, slots, is_tied })
    }
}

fn require_free(source: &Source, path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "it is a folder");
    // A rename would put the file in the place of a device or a pipe.
    ensure!(!path.exists() || path.is_file(), "it is not a regular file");
    let Ok(path) = path.canonicalize() else { return Ok(()) };
    if let Base::Gguf(base) = &source.base {
        let is_source = path == base.path().canonicalize()?;
        ensure!(!is_source, "it is the file that the model is read from, expected another name");
    }
    let is_origin = source.settings["model"].as_str().is_some_and(|model| path == Path::new(model));
    ensure!(!is_origin, "it is the file that the run started from, expected another name");
    Ok(())
}

fn in_order_of_file(rows: Tensor, slot: &Slot) -> Result<Tensor> {
    let Some(order) = slot.row_order() else { return Ok(rows) };
    Ok(rows.contiguous()?.index_select(&Tensor::new(order, rows.device())?, 0)?)
}
