//! Functions on tensors: the fused ones of this crate, and the rest of candle-nn's.

// There is a folder for each family of ops: its `mod.rs` has the checks, the formulas and the
// composition, and each other file the kernels of one device.
pub(crate) mod activation;
pub(crate) mod adapter;
pub(crate) mod add;
pub(crate) mod attention;
pub(crate) mod cast;
pub(crate) mod channel_norm;
pub(crate) mod conv;
pub(crate) mod cross_entropy;
pub(crate) mod cumsum;
pub(crate) mod dropout;
pub(crate) mod embedding;
pub(crate) mod formulas;
pub(crate) mod heads;
pub(crate) mod linear;
mod moments;
pub(crate) mod noise;
pub(crate) mod pointwise_loss;
pub(crate) mod pooling;
pub(crate) mod prelu;
pub(crate) mod recurrence;
pub(crate) mod resample;
pub(crate) mod rope;
pub(crate) mod row_norm;
pub(crate) mod softmax;

// Users find the functions here, as in candle-nn. Some of them are made of layers.
pub use crate::layers::functions::*;
