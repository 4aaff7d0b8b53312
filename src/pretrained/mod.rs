//! Fine-tuning: a pretrained model's [`Weights`] as variables, and [`Lora`] adapters for them.
//!
//! Both stand behind a `VarBuilder`, so the model needs no edit. docs/pretrained.md has recipes.

mod checkpoints;
mod companions;
mod files;
mod hub;
mod lora;
mod names;
mod peft;
mod report;
mod saving;
mod seeded;
mod weights;

pub use checkpoints::{Checkpoint, Checkpoints};
pub use files::read_json;
pub use hub::find;
pub use lora::{Lora, LoraConfig};
pub use report::Report;
pub use weights::Weights;
