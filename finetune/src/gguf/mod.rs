//! llama.cpp's format: [`GgufModel`] reads a file for training, and [`export_model`] and [`export_adapter`]
//! write one.
//!
//! Reading follows llama.cpp's rules for each key. An export reads its own metadata back by those rules, and
//! refuses a model that would come out as another. docs/gguf.md of candle-fused has the limits.

mod architecture;
mod container;
mod export;
mod layout;
mod model;
mod settings;
mod vocabulary;

use std::path::Path;

pub use container::{name_of, type_named};
pub use export::{export_adapter, export_model};
pub(crate) use layout::shapes_by_key;
pub use model::GgufModel;

pub use crate::export::Exported;

/// Whether a path ends in `.gguf`, in either case.
pub fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
}
