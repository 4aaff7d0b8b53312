//! Text and chats as batches of tokens, for a [`CausalLm`](crate::causal_lm::CausalLm).
//!
//! docs/finetune.md of candle-fused says which files are read, and which tokens count.

mod batches;
mod dataset;
mod encoder;
mod files;
mod records;
mod template;

pub use batches::{Batch, Batches};
pub use dataset::{Dataset, Example};
pub use encoder::Encoder;
