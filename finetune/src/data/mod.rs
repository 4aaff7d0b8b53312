//! Files of records as batches of tokens: a [`Dataset`] for language modelling, and a [`Table`] for the other tasks.
//!
//! docs/data.md of candle-fused says which files are read, and which tokens count.

mod batches;
mod chat;
mod classes;
mod dataset;
mod decoding;
mod description;
mod encoder;
mod fields;
mod files;
mod formats;
mod model_files;
mod order;
mod pairs;
mod preferences;
mod reading;
mod records;
mod refusal;
mod table;
mod template;
mod text_tokenizer;
mod tokenizer;
mod word_pieces;

pub use batches::{Batch, Batches};
pub use classes::Classes;
pub use dataset::{Dataset, Example};
pub use decoding::TextStream;
pub(crate) use description::Description;
pub use encoder::Encoder;
pub use files::Files;
pub use reading::Findings;
pub use table::{Row, RowBatches, Table};
pub use text_tokenizer::TextTokenizer;
