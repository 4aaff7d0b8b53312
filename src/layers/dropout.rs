//! Dropout, with masks from the thread's random stream.

use candle_core::{ModuleT, Result, Tensor};

use crate::{autograd, ops};

/// Zeroes each element with probability `drop_p`, and divides the rest by `1 - drop_p`.
///
/// The mask is the next draw of the stream that [`manual_seed`](crate::manual_seed) seeds. It is not
/// stored: backward makes it again.
pub fn dropout(xs: &Tensor, drop_p: f32) -> Result<Tensor> {
    ops::dropout::dropout(xs, drop_p)
}

/// Applies [`dropout`](crate::ops::dropout()) when training.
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
        if train { dropout(xs, self.drop_p) } else { Ok(autograd::as_recorded(xs)) }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, xs: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(xs, train)
    }
}
