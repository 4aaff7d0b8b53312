//! Writes a model with its adapter merged in, as a folder for transformers: see [`export_folder`].
//!
//! [`gguf`](crate::gguf) writes llama.cpp's format, and shares the reading and the merging.

mod companions;
mod decoder;
mod encoder;
mod folder;
mod merging;
mod staging;
mod tensor_file;

pub(crate) use decoder::Decoder;
pub use encoder::is_encoder;
pub use folder::export_folder;
pub(crate) use merging::{merged_parts, require_in_range};

/// Without this check, an adapter would be merged into weights that it does not fit, in silence.
const CHANGED_BASE: &str =
    "the base's weights have changed since the adapter was trained, expected those of the run";

/// What has been written.
#[derive(Debug)]
#[non_exhaustive]
pub struct Exported {
    /// The size of the file with the weights.
    pub bytes: u64,
    /// What its user should know, such as where llama.cpp differs from transformers.
    pub notes: Vec<String>,
}

/// Whether the weights are in the checkpoint itself: fully tuned, or as a copy beside their adapter.
fn has_saved_base(source: &crate::source::Source) -> bool {
    source.adapter.as_deref().is_none_or(|adapter| adapter == source.base.folder())
}

/// A tensor to write.
struct Entry {
    /// What the source calls it.
    key: String,
    /// What the new file calls it.
    name: String,
    shape: Vec<usize>,
    /// `None` if the base lacks it.
    stored_as: Option<candle_core::DType>,
}
