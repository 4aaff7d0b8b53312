//! Writes a model with its adapter merged in: as a folder for transformers with [`export_folder`], or as a file for
//! llama.cpp with [`export_gguf`].

mod companions;
mod decoder;
mod encoder;
mod folder;
mod gguf;
mod merging;
mod staging;
mod tensor_file;

use decoder::Decoder;
pub use folder::export_folder;
pub use gguf::{export_gguf, export_gguf_adapter};
use merging::merged_parts;

/// What has been written.
#[derive(Debug)]
#[non_exhaustive]
pub struct Exported {
    /// The size of the file with the weights.
    pub bytes: u64,
    /// What its user should know, such as where llama.cpp differs from transformers.
    pub notes: Vec<String>,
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
