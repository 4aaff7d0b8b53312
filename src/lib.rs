//! A drop-in `candle-nn` whose fast layers have gradients.
//!
//! Candle's fused LayerNorm, RmsNorm, softmax and rotary embeddings record no backward, so a model
//! built from them trains only its last layer, with no error. This crate has every public item of
//! candle-nn at the same path, and replaces those that matter for training with fused ops whose
//! backwards are derived by hand. Its [`backward`] also gives Candle's own ops PyTorch's gradients. With
//! the repository beside your project, one line of `Cargo.toml` switches to it:
//!
//! ```toml
//! candle-nn = { package = "candle-fused", path = "../candle-fused" }
//! ```
//!
//! ```
//! # use candle_fused as candle_nn;
//! use candle_core::{DType, Device, Tensor};
//! use candle_nn::{Module, VarBuilder, VarMap, gradcheck};
//!
//! let vars = VarMap::new();
//! let vb = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
//! let norm = candle_nn::layer_norm(8, 1e-5, vb)?;
//! let x = Tensor::randn(0f32, 1.0, (4, 8), &Device::Cpu)?;
//! let loss = candle_nn::loss::mse(&norm.forward(&x)?, &x)?;
//! assert!(gradcheck::audit(&vars, &loss.backward()?)?.passed());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! For an op that it lacks, write the formula in [`fuse`], or a backward of your own as a [`Function`].
//!
//! # What holds for every op of this crate
//!
//! - It takes f32, f64, f16 and bf16, with any strides or offset, and empty tensors.
//! - Half types are computed in f32 and rounded once. The output has the input's dtype. Parameters may
//!   be f32 beside a half input.
//! - Every float input that requires a gradient gets one. Where the op offers none, as for a class
//!   weight, such an input is an error in the forward pass.
//! - Results are the same bit for bit from run to run, whatever the number of threads.
//! - It holds only what its backward reads, and under [`no_grad`] it records nothing.
//! - Inputs are never changed, apart from running statistics and the variables of an optimizer. A
//!   backward that needs a value which has changed so is an error. On the CPU that holds for
//!   `Var::set` too.
//! - Bad input is an error that names the op and the argument, and it changes nothing.
//! - Where the docs are silent, the op does what PyTorch's does.

#![deny(unsafe_code)]

pub mod distributed;
pub mod gradcheck;
pub mod loss;
pub mod ops;
pub mod optim;
pub mod pretrained;
pub mod quantized;

mod autograd;
mod base;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod fuse;
mod hooks;
mod layers;
mod primitives;

#[cfg(test)]
#[allow(dead_code, unused_imports, reason = "the users of the crate `op-table` need the rest")]
mod table;
// The table is also a crate, so it calls this one by name.
#[cfg(test)]
extern crate self as candle_fused;

// A local item shadows the item of the same name in this glob.
pub use candle_nn::*;

pub use layers::{
    activation, batch_norm, conv, embedding, group_norm, layer_norm, linear, rnn, rotary_emb,
};

pub use autograd::{Function, FunctionContext, Tensors, backward, checkpoint, no_grad};
pub use base::Window;
pub use base::modes::{
    Mode, Precision, evaluating, is_grad_enabled, mode, precision, training, with_precision,
};
pub use base::random::{RngState, manual_seed, rng_state, set_rng_state};
pub use fuse::{Expr, Fused, Outputs, fuse};
pub use hooks::{
    BackwardHookCtx, BackwardHooked, BackwardHookedT, FiniteGuard, ForwardHookCtx, ForwardHooked,
    ForwardHookedT, LayerStats, Recorder, Stats,
};
pub use layers::activation::{PReLU, prelu};
pub use layers::batch_norm::{BatchNorm, batch_norm};
pub use layers::conv::{
    Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, conv_transpose1d, conv_transpose1d_no_bias,
    conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use layers::dropout::Dropout;
pub use layers::embedding::{Embedding, embedding};
pub use layers::group_norm::{GroupNorm, group_norm};
pub use layers::initial_values::seeded;
pub use layers::layer_norm::{
    LayerNorm, RmsNorm, layer_norm, layer_norm_nd, layer_norm_no_bias, rms_norm, rms_norm_nd,
};
pub use layers::linear::{Linear, linear, linear_b, linear_no_bias};
pub use layers::pooling::{ClosestToTargetPool2d, MaxPool2d, MinChannelEnergyConv2d};
pub use layers::rnn::{
    Bidirectional, GRU, LSTM, Recurrent, bidirectional_gru, bidirectional_lstm, gru, lstm,
};
pub use ops::conv::Convolution;
pub use ops::noise::{multinomial, rand, randn, randperm};
pub use optim::{AdamW, ParamsSGD, SGD};
pub use primitives::checks::gather_checks;
pub use primitives::keep_freed_memory;
pub use primitives::matmul::has_fast_bf16;

/// Compiles and runs the Rust snippets of the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/checking.md")]
#[doc = include_str!("../docs/cuda.md")]
#[doc = include_str!("../docs/custom-ops.md")]
#[doc = include_str!("../docs/distributed.md")]
#[doc = include_str!("../docs/downloads.md")]
#[doc = include_str!("../docs/ops.md")]
#[doc = include_str!("../docs/pretrained.md")]
#[doc = include_str!("../docs/qlora.md")]
#[doc = include_str!("../docs/training.md")]
mod manual {}
