//! A gradient on its way from one op to another, and how two of them add up.

use candle_core::{Result, Shape, Storage, Tensor};

use super::Factors;
use crate::base::has_kernels;
use crate::primitives::{copy_of, untracked, update};

/// One entry for each input of an op.
pub(crate) type Gradients = Vec<Option<Gradient>>;

pub(crate) enum Gradient {
    /// A whole storage that nothing else refers to, so another gradient may be added into it.
    Own(Tensor),
    /// Candle, a hook or another input may hold this too.
    Shared(Tensor),
    Sparse(Box<dyn Sparse>),
    Factors(Factors),
}

/// A gradient that is mostly zeros, and is not written out if there is another to add it to.
pub(crate) trait Sparse: Send {
    fn dense(&self) -> Result<Tensor>;
    fn add_into(&self, total: &Tensor) -> Result<()>;
}

impl Gradient {
    pub fn new(storage: Storage, shape: &Shape) -> Self {
        Self::Own(untracked(storage, shape))
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Own(tensor) | Self::Shared(tensor) => Ok(tensor),
            Self::Sparse(sparse) => sparse.dense(),
            Self::Factors(factors) => factors.multiply(),
        }
    }

    /// The same values, in a tensor that nothing else refers to.
    pub(super) fn into_own(self) -> Result<Self> {
        match self {
            Self::Shared(tensor) => Ok(Self::new(copy_of(&tensor)?, tensor.shape())),
            other => other.into_tensor().map(Self::Own),
        }
    }

    /// The sum of those of the two that there are.
    pub(super) fn sum(a: Option<Self>, b: Option<Self>) -> Result<Option<Self>> {
        match (a, b) {
            (Some(a), Some(b)) => a.plus(b).map(Some),
            (a, b) => Ok(a.or(b)),
        }
    }

    pub(super) fn plus(self, other: Self) -> Result<Self> {
        if self.needs_candle() || other.needs_candle() {
            return (self.into_tensor()? + other.into_tensor()?).map(Self::Shared);
        }
        match (self, other) {
            (Self::Factors(factors), other) | (other, Self::Factors(factors)) => {
                Self::Own(factors.multiply()?).plus(other)
            }
            (Self::Own(total), Self::Sparse(sparse)) | (Self::Sparse(sparse), Self::Own(total)) => {
                sparse.add_into(&total).map(|()| Self::Own(total))
            }
            (Self::Sparse(sparse), other) | (other, Self::Sparse(sparse)) => {
                Self::Own(sparse.dense()?).plus(other)
            }
            (Self::Own(total), Self::Own(addend) | Self::Shared(addend))
            | (Self::Shared(addend), Self::Own(total)) => {
                update::add_into(&total, &addend).map(|()| Self::Own(total))
            }
            (Self::Shared(a), Self::Shared(b)) => Ok(Self::new(update::add(&a, &b)?, a.shape())),
        }
    }

    /// A gradient that is tracked for second derivatives must stay so, and kernels take no empty tensor.
    fn needs_candle(&self) -> bool {
        match self {
            Self::Own(tensor) | Self::Shared(tensor) => {
                tensor.track_op() || tensor.elem_count() == 0 || !has_kernels(tensor.device())
            }
            Self::Sparse(_) | Self::Factors(_) => false,
        }
    }
}
