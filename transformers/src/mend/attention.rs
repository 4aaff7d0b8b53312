//! The kinds of attention that the models have.

use candle::{D, Result, Tensor};
use candle_nn::ops::{self, Sdpa};

use super::state::dropout_share;
use crate::options;

/// Attention with this rate of dropout in training.
pub fn dropping(rate: f64) -> Sdpa {
    Sdpa::new().dropout(dropout_share(rate))
}

/// A decoder's attention. A `window` counts the query's own position.
pub fn causal(window: Option<usize>) -> Sdpa {
    padded_causal(None, window)
}

/// The same, with the model's own padding mask in place of that of the options.
pub fn padded_causal(visible_keys: Option<&Tensor>, window: Option<usize>) -> Sdpa {
    let mask = visible_keys.cloned().or_else(options::padding_mask);
    let before = window.map_or(usize::MAX, |window| window.saturating_sub(1));
    dropping(options::attention_dropout()).causal(true).window(before, 0).mask(mask.as_ref())
}

/// A caller's own mask says all about which keys are seen.
pub fn causal_unless(mask: Option<&Tensor>, window: Option<usize>) -> Sdpa {
    match mask {
        Some(mask) => dropping(options::attention_dropout()).mask(mask),
        None => causal(window),
    }
}

/// The heads of queries, keys and values that lie side by side.
pub fn split_qkv(qkv: &Tensor, heads: usize) -> Result<[Tensor; 3]> {
    let width = qkv.dim(D::Minus1)? / 3;
    let part =
        |index: usize| ops::split_heads(&qkv.narrow(D::Minus1, index * width, width)?, heads);
    Ok([part(0)?, part(1)?, part(2)?])
}

pub trait Attend {
    /// Attention, with the heads merged again.
    fn mended_attend(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor>;

    /// This rate of dropout, if the options have set none.
    fn mended_default_dropout(self, rate: f64) -> Self;
}

impl Attend for Sdpa {
    fn mended_default_dropout(self, rate: f64) -> Self {
        if options::attention_dropout() == 0.0 { self.dropout(dropout_share(rate)) } else { self }
    }

    fn mended_attend(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        ops::merge_heads(&self.forward(q, k, v)?)
    }
}
