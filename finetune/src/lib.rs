//! Fine-tuning of language models: what the command `candle-finetune` is made of, for your own programs.

pub use candle_fused_transformers::causal_lm;
pub mod data;
