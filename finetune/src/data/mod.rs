//! Text and chats as batches of tokens, for a [`CausalLm`](crate::causal_lm::CausalLm).
//!
//! docs/finetune.md of candle-fused says which files are read, and which tokens count.

mod batches;
mod chat;
mod dataset;
mod decoding;
mod description;
mod encoder;
mod files;
mod model_files;
mod reading;
mod records;
mod template;
mod tokenizer;

pub use batches::{Batch, Batches};
pub use dataset::{Dataset, Example};
pub use decoding::TextStream;
pub(crate) use description::Description;
pub use encoder::Encoder;
pub use reading::Findings;
