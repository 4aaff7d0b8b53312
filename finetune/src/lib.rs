//! What the command `candle-finetune` is made of, for your own programs.
//!
//! - [`trainer`] trains any model on a task of yours, with accumulation, evaluation, checkpoints, resuming,
//!   Ctrl-C, progress, metrics and several processes.
//! - [`causal_lm`] is one decoder for every supported language model.
//! - [`data`] turns text and chats into tokens and labels.
//! - [`tasks`] joins those two into a task for the trainer.
//! - [`source`] finds the files of a model, and [`gguf`] reads and writes llama.cpp's.
//! - [`export`] writes a merged model as a folder.

#![deny(unsafe_code)]

pub mod causal_lm;
pub mod data;
pub mod export;
pub mod gguf;
pub mod source;
pub mod tasks;
pub mod trainer;

/// Compiles and runs the Rust snippets of the README.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod manual {}
