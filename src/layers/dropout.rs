//! candle-nn's dropout, with masks that a checkpoint can replay.

use candle_core::{ModuleT, Result, Tensor};

use crate::base::{Check, compute_dtype, replay, require};
use crate::primitives::widened;

/// Zeroes each element with probability `drop_p`, and divides the rest by `1 - drop_p`.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    require!(
        Check("dropout"),
        (0.0..1.0).contains(&drop_p),
        "drop_p is {drop_p}, expected 0 or more, and less than 1"
    );
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    let kept = replay::remembered(|| Tensor::rand(0f32, 1.0, xs.shape(), xs.device())?.ge(drop_p))?;
    // A factor rounded to a half type would bias every value the same way.
    let factors = (kept.to_dtype(compute_dtype(xs.dtype()))? / (1.0 - f64::from(drop_p)))?;
    (widened(xs)? * factors)?.to_dtype(xs.dtype())
}

/// Applies [`dropout`](crate::ops::dropout) when training.
#[derive(Clone, Debug)]
pub struct Dropout {
    drop_p: f32,
}

impl Dropout {
    /// A layer that zeroes this share of its input.
    pub fn new(drop_p: f32) -> Self {
        Self { drop_p }
    }

    /// `xs` with dropout if `train`, and as it is otherwise.
    pub fn forward(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        if train { dropout(xs, self.drop_p) } else { Ok(xs.clone()) }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}
