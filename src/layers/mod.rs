//! The public layers and functions. `lib.rs` puts each at candle-nn's path.

pub mod activation;
pub mod batch_norm;
pub mod conv;
pub(crate) mod dropout;
pub mod embedding;
mod exact_statistics;
pub(crate) mod functions;
pub mod group_norm;
pub(crate) mod initial_values;
pub mod layer_norm;
pub mod linear;
pub(crate) mod pooling;
pub mod rnn;
pub mod rotary_emb;
mod stock;
