//! Rotary position embeddings.
//!
//! Each pair `(a, b)` of a head's values becomes `(a cos - b sin, b cos + a sin)`. The tables have
//! the shape `[time, dim / 2]` or `[batch, time, dim / 2]`, and may have more rows than the input
//! has time steps. With a half input they may be f32. Tables that require a gradient get one.

use candle_core::{Result, Tensor};
pub use candle_nn::rotary_emb::*;

use crate::ops::rope::{self as kernel, Form};

/// Rotates `[batch, heads, time, dim]`, pairing value `i` with value `i + dim / 2`.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    kernel::rope(Form::Halves, xs, cos, sin)
}

/// Rotates `[batch, heads, time, dim]`, pairing value `2i` with value `2i + 1`.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    kernel::rope(Form::Interleaved, xs, cos, sin)
}

/// Rotates `[batch, time, heads, dim]`, paired as in [`rope`].
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    kernel::rope(Form::TimeMajor, xs, cos, sin)
}
