//! Places that a backward must not pass, since it would give wrong gradients or useless ones.

use std::borrow::Borrow;

use candle::{Module, Result, Tensor, bail};
use candle_nn::BackwardHooked;
use candle_nn::ops::Identity;

pub trait Refuse: Borrow<Tensor> {
    /// For a tensor that is computed from parameters when the model is built.
    fn mended_stale(&self, what: &str) -> Result<Tensor> {
        let reason = format!(
            "{what} is computed once, when the model is built, so training would not update it"
        );
        refused(self.borrow(), &reason)
    }

    /// For a tensor that depends on `causes`, though the graph does not say so.
    fn mended_refusing(&self, causes: &[&Tensor], reason: &str) -> Result<Tensor> {
        let tensor = self.borrow();
        let cause = causes.iter().find(|cause| cause.track_op() && cause.elem_count() > 0);
        let Some(cause) = cause.filter(|_| candle_nn::is_grad_enabled()) else {
            return Ok(tensor.clone());
        };
        // Joined to an element of the cause, and cut off again.
        let link = refused(&cause.flatten_all()?.narrow(0, 0, 1)?, reason)?;
        let joined = Tensor::cat(&[tensor.flatten_all()?, link.to_dtype(tensor.dtype())?], 0)?;
        joined.narrow(0, 0, tensor.elem_count())?.reshape(tensor.shape())
    }
}

impl Refuse for Tensor {}

fn refused(tensor: &Tensor, reason: &str) -> Result<Tensor> {
    let message = format!(
        "cannot train through this part of the model, unless all the layers before it are frozen: {reason}"
    );
    BackwardHooked::new(Identity::new(), move |_| bail!("{message}")).forward(tensor)
}
