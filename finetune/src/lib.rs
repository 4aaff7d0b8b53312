//! What the command `candle-finetune` is made of, for your own programs.
//!
//! - [`trainer`] trains any model on a task of yours, with accumulation, evaluation, checkpoints, resuming,
//!   Ctrl-C, progress, metrics and several processes.
//! - [`causal_lm`] is one decoder for every supported language model.
//! - [`text_encoder`] is one encoder for BERT and its relatives, with a classifier and an embedder.
//! - [`data`] turns files of records into tokens and labels.
//! - [`tasks`] joins a model and its data into a task for the trainer.
//! - [`source`] finds the files of a model, and [`gguf`] reads llama.cpp's.
//! - [`export`] writes a merged model as a folder or as a GGUF file.

#![deny(unsafe_code)]

pub mod causal_lm;
pub mod data;
pub mod export;
pub mod footprint;
pub mod gguf;
mod keys;
mod precision;
mod quoting;
pub mod source;
pub mod tasks;
pub mod text_encoder;
pub mod trainer;

pub use quoting::quoted;

/// Compiles and runs the Rust snippets of the README.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod manual {}
