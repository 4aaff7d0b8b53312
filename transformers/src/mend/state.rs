//! What depends on the mode: caches, the positions that get logits, BatchNorm and dropout.

use std::borrow::Borrow;

use candle::{IndexOp, ModuleT, Result, Tensor, bail};
use candle_nn::kv_cache::{ConcatKvCache, KvCache, RotatingKvCache};
use candle_nn::{BatchNorm, Mode, mode, ops};

use super::refusals::Refuse;

pub fn is_training() -> bool {
    mode() == Mode::Training
}

/// Whether a call continues the sequence of the last one, and wants only the next token.
pub fn keeps_state() -> bool {
    mode() == Mode::Inference
}

pub fn dropout_share(rate: f64) -> f32 {
    if is_training() { rate as f32 } else { 0.0 }
}

pub fn recall<T>(cache: &Option<T>) -> Option<&T> {
    cache.as_ref().filter(|_| keeps_state())
}

pub fn keep<T>(entry: T) -> Option<T> {
    keeps_state().then_some(entry)
}

/// A count of earlier positions, of which there are none outside inference.
pub fn kept(positions: usize) -> usize {
    keep(positions).unwrap_or(0)
}

pub fn require_inference(reason: &str) -> Result<()> {
    if !keeps_state() {
        bail!("cannot give the logits of all positions: {reason}")
    }
    Ok(())
}

pub trait ByMode: Borrow<Tensor> {
    fn mended_dropout(&self, rate: f64) -> Result<Tensor> {
        ops::dropout(self.borrow(), dropout_share(rate))
    }

    fn mended_apply_t(&self, layer: &impl ModuleT, train: bool) -> Result<Tensor> {
        layer.forward_t(self.borrow(), train || is_training())
    }

    fn mended_norm_relu(&self, norm: &BatchNorm) -> Result<Tensor> {
        norm.forward_relu_t(self.borrow(), is_training())
    }

    fn mended_last(&self, len: usize) -> Result<Tensor> {
        match keeps_state() {
            true => self.borrow().narrow(1, last(len)?, 1),
            false => Ok(self.borrow().clone()),
        }
    }

    fn mended_last_squeezed(&self, len: usize) -> Result<Tensor> {
        match keeps_state() {
            true => self.borrow().i((.., last(len)?, ..)),
            false => Ok(self.borrow().clone()),
        }
    }
}

impl ByMode for Tensor {}

fn last(len: usize) -> Result<usize> {
    match len.checked_sub(1) {
        Some(last) => Ok(last),
        None => bail!("the input has no positions, expected one or more"),
    }
}

pub trait Cache {
    fn mended_append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)>;
}

macro_rules! bypassed_outside_inference {
    ($($cache:ty),+) => {$(
        impl Cache for $cache {
            fn mended_append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
                if !keeps_state() {
                    self.reset();
                    return Ok((k.contiguous()?, v.contiguous()?));
                }
                let (keys, values) = self.append(k, v)?;
                Ok((cut_off(&keys, k)?, cut_off(&values, v)?))
            }
        }
    )+};
}
bypassed_outside_inference!(KvCache, RotatingKvCache, ConcatKvCache);

/// candle-nn's caches cut the graph between what they take and what they give.
fn cut_off(cached: &Tensor, new: &Tensor) -> Result<Tensor> {
    cached.mended_refusing(
        &[new],
        "a KV cache passes no gradient, so call the model inside `training`",
    )
}
