//! candle-transformers, compiled against candle-fused so that its models train.
//!
//! ```toml
//! candle-nn = { package = "candle-fused", path = "../candle-fused" }
//! candle-transformers = { package = "candle-fused-transformers", path = "../candle-fused/transformers" }
//! ```
//!
//! Every item of candle-transformers is at the same path. Call a model inside [`training`] for a training
//! loss, inside [`evaluating`] for a held-out one, and outside both to generate. [`Options`] has padding
//! masks, checkpoints, and a loss that never holds all the logits.
//!
//! The build script finds the source of candle-transformers 0.11.1 where Cargo has put it, checks it, and
//! edits a copy. The README says which models are tested, and where they differ from upstream.

mod configs;
mod dinov2;
mod heads;
mod mend;
mod options;

pub use candle_nn::{evaluating, training};
pub use configs::Extras;
pub use options::Options;

include!(concat!(env!("OUT_DIR"), "/lib.rs"));

/// Compiles the Rust snippets of the README.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod manual {}
