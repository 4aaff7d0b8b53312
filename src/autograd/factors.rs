//! Gradients of weights that are multiplied out only when an optimizer gets to them.
//!
//! With few rows in a batch, dw = dyᵀ x is larger than dy, and the graph holds x in any case. A step
//! that makes each such gradient just before its update never holds them all, and finds each in the cache.

use candle_core::{DType, Result, Tensor};

use crate::base::modes::{self, Precision};
use crate::base::{compute_dtype, storage_address};
use crate::primitives::matmul::{product, product_over};
use crate::primitives::{untracked, update};

/// The gradient `dyᵀ · x` of the op `name`, as its two matrices.
pub(crate) struct Factors {
    name: &'static str,
    dy: Tensor,
    x: Tensor,
    /// The weight's.
    pub(super) dtype: DType,
    precision: Precision,
}

impl Factors {
    /// They will be multiplied at the precision that holds now.
    pub fn new(name: &'static str, [dy, x]: [Tensor; 2], dtype: DType) -> Self {
        Self { name, dy, x, dtype, precision: modes::current().precision }
    }

    pub fn dims(&self) -> [usize; 2] {
        [self.dy.dims()[1], self.x.dims()[1]]
    }

    /// Whether holding these saves memory, and their product can be made without any more.
    pub(super) fn are_worth_holding(&self) -> bool {
        let Self { dy, x, .. } = self;
        let is_ready = x.device().is_cpu() && x.is_contiguous() && dy.is_contiguous();
        is_ready && x.dims()[0] < x.dims()[1]
    }

    pub(super) fn multiply(&self) -> Result<Tensor> {
        let storage = self.as_in_backward(|| product(&self.dy.t()?, &self.x, None, self.dtype))?;
        Ok(untracked(storage, &self.dims()))
    }

    /// Writes the product over the start of `room`.
    pub(super) fn write_over(&self, room: &Tensor) -> Result<()> {
        self.as_in_backward(|| product_over(room, &self.dy.t()?, &self.x, false))
    }

    pub(super) fn add_into(&self, total: &Tensor) -> Result<()> {
        if self.dtype != compute_dtype(self.dtype) {
            return update::add_into(total, &self.multiply()?);
        }
        self.as_in_backward(|| product_over(total, &self.dy.t()?, &self.x, true))
    }

    pub(super) fn storage_addresses(&self) -> [usize; 2] {
        [&self.dy, &self.x].map(storage_address)
    }

    fn as_in_backward<T>(&self, work: impl FnOnce() -> T) -> T {
        let _span = tracing::trace_span!("backward", op = self.name).entered();
        modes::with_precision(self.precision, work)
    }
}
