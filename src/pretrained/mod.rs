//! Fine-tuning: a pretrained model's [`Weights`] as variables, and [`Lora`] adapters for them.
//!
//! Both stand behind a `VarBuilder`, so the model needs no edit. docs/pretrained.md has recipes.

mod amending;
mod architecture;
mod checkpoints;
mod companions;
mod declaring;
mod files;
mod folder;
mod hub;
mod lora;
mod names;
mod question;
mod report;
mod resuming;
mod rope_scaling;
mod saved_config;
mod saving;
mod source;
mod streaming;
mod tying;
mod weights;

pub use amending::amend_config;
pub use architecture::Architecture;
pub use checkpoints::{Checkpoint, Checkpoints};
pub use files::read_json;
#[cfg(feature = "hub")]
pub use hub::HubSettings;
pub use hub::{find, find_if};
pub use lora::{Lora, LoraConfig};
pub use report::Report;
pub use rope_scaling::RopeScaling;
pub use saved_config::set_config_dtype;
pub use streaming::{StreamedTensor, TensorStream};
pub use tying::tied_weight;
pub use weights::{LazyTensor, Weights};
