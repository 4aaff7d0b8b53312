//! The gradient of an op's output, as its backward gets it.

use std::ops::Deref;

use candle_core::{Result, Tensor};

use super::Gradient;
use crate::base::Operand;
use crate::cpu::{Input, Output, Stored, Walk};
use crate::primitives::output_over;

pub(crate) struct Upstream {
    tensor: Tensor,
    /// Whether nothing else refers to it.
    is_own: bool,
}

impl Upstream {
    pub fn new(gradient: Gradient) -> Result<Self> {
        let is_own = !matches!(gradient, Gradient::Shared(_));
        Ok(Self { tensor: gradient.into_tensor()?, is_own })
    }

    /// This gradient to read, and room for that of `input`, for a walk that has the latter as its first
    /// output. Where it can, the new gradient replaces this one, which saves a buffer and fetching that
    /// from memory. Afterwards only the shape and dtype of this one may be used.
    pub fn with_room_for<T: Stored>(
        &self,
        input: &Operand,
        walk: &Walk,
    ) -> Result<(Input<'_>, Output)> {
        let is_alike = self.dtype() == T::DTYPE
            && input.dtype() == T::DTYPE
            && input.elem_count() == self.elem_count();
        if !(self.is_own && input.is_wanted() && is_alike && walk.gains_by_overwriting()) {
            return Ok((Input::new(self)?, Output::gradient_of(input)?));
        }
        Ok((Input::under_first_output(), output_over::<T>(self)?))
    }
}

impl Deref for Upstream {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}
