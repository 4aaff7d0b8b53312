//! A gradient on its way from one op to another, and how two of them add up.

use candle_core::{Result, Shape, Storage, Tensor};

use super::factors::Factors;
use super::slice::Slice;
use crate::base::{has_kernels, is_real};
use crate::primitives::{copy_of, untracked, update};

/// One entry for each input of an op.
pub(crate) type Gradients = Vec<Option<Gradient>>;

pub(crate) enum Gradient {
    /// A whole storage that nothing else refers to, so another gradient may be added into it.
    Own(Tensor),
    /// A view, or a tensor that Candle, a hook or another input may hold too.
    Shared(Tensor),
    Slice(Slice),
    Sparse(Box<dyn Sparse>),
    Factors(Factors),
    /// For the node of an op with several outputs: the gradients of some of them, each with its position.
    Several(Vec<(usize, Gradient)>),
}

/// A gradient that is mostly zeros, and is not written out if there is another to add it to.
pub(crate) trait Sparse: Send {
    fn dense(&self) -> Result<Tensor>;
    fn add_into(&self, total: &Tensor) -> Result<()>;
}

/// Whether Candle keeps the graphs of gradients, for second derivatives. Like Candle, this reads
/// the environment once per thread.
pub(crate) fn keeps_gradient_graphs() -> bool {
    thread_local! {
        static KEEPS: bool = std::env::var("CANDLE_GRAD_DO_NOT_DETACH")
            .is_ok_and(|value| !value.is_empty() && value != "0");
    }
    KEEPS.with(|keeps| *keeps)
}

/// Whether the crate's kernels may work on a gradient like `tensor`. If not, plain Candle calls do.
pub(super) fn suits_kernels(tensor: &Tensor) -> bool {
    let is_possible = has_kernels(tensor.device()) && is_real(tensor.dtype());
    is_possible && tensor.elem_count() > 0 && !keeps_gradient_graphs()
}

impl Gradient {
    pub fn new(storage: Storage, shape: &Shape) -> Self {
        Self::Own(untracked(storage, shape))
    }

    /// The result of an op that always makes a new storage.
    pub fn fresh(tensor: Tensor) -> Self {
        if suits_kernels(&tensor) { Self::Own(tensor) } else { Self::Shared(tensor) }
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Own(tensor) | Self::Shared(tensor) => Ok(tensor),
            Self::Slice(slice) if suits_kernels(&slice.values) => slice.dense(),
            Self::Slice(slice) => slice.padded(),
            Self::Sparse(sparse) => sparse.dense(),
            Self::Factors(factors) => factors.multiply(),
            Self::Several(_) => unreachable!("such a node has no tensor"),
        }
    }

    /// The same values, as `Own` or `Shared`.
    pub(super) fn dense(self) -> Result<Self> {
        match self {
            Self::Own(_) | Self::Shared(_) => Ok(self),
            other => other.into_tensor().map(Self::fresh),
        }
    }

    /// The same values, in a tensor that nothing else refers to. One with a graph stays as it is.
    pub(super) fn into_own(self) -> Result<Self> {
        match self.dense()? {
            Self::Shared(tensor) if !tensor.track_op() => {
                Ok(Self::new(copy_of(&tensor)?, tensor.shape()))
            }
            other => Ok(other),
        }
    }

    pub(super) fn plus(self, other: Self) -> Result<Self> {
        match (self, other) {
            (Self::Several(mut some), Self::Several(others)) => {
                some.extend(others);
                Ok(Self::Several(some))
            }
            (one, other) => one.sum_with(other),
        }
    }

    fn sum_with(self, other: Self) -> Result<Self> {
        if self.needs_candle() || other.needs_candle() {
            return (self.into_tensor()? + other.into_tensor()?).map(Self::Shared);
        }
        let total = match (self, other) {
            (Self::Own(total), addend) | (addend, Self::Own(total)) => addend.added_into(total)?,
            (Self::Shared(a), Self::Shared(b)) => untracked(update::add(&a, &b)?, a.shape()),
            (Self::Shared(addend), other) => {
                Self::Shared(addend).added_into(other.into_tensor()?)?
            }
            (other, addend) => addend.added_into(other.into_tensor()?)?,
        };
        Ok(Self::Own(total))
    }

    fn added_into(self, total: Tensor) -> Result<Tensor> {
        match self {
            Self::Own(addend) | Self::Shared(addend) => update::add_into(&total, &addend),
            Self::Slice(slice) => slice.add_into(&total),
            Self::Sparse(sparse) => sparse.add_into(&total),
            Self::Factors(factors) => factors.add_into(&total),
            Self::Several(_) => unreachable!("such a node has no tensor"),
        }?;
        Ok(total)
    }

    fn needs_candle(&self) -> bool {
        match self {
            Self::Own(tensor) | Self::Shared(tensor) => tensor.track_op() || !suits_kernels(tensor),
            Self::Slice(slice) => !suits_kernels(&slice.values),
            Self::Sparse(_) | Self::Factors(_) | Self::Several(_) => false,
        }
    }
}
