//! llama.cpp's format. [`GgufModel`] reads a file for training, and [`export_gguf`](crate::export::export_gguf)
//! writes one.
//!
//! Reading follows llama.cpp's rules for each key. An export reads its own metadata back by those rules, and
//! refuses a model that would come out as another. docs/gguf.md of candle-fused has the limits.

pub(crate) mod architecture;
pub(crate) mod container;
pub(crate) mod layout;
mod model;
pub(crate) mod settings;
pub(crate) mod vocabulary;

use std::path::Path;

pub use container::{name_of, type_named};
pub use model::GgufModel;

/// Whether a path ends in `.gguf`, in either case.
pub fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}
