//! Work on tensors outside the graph. Each function picks the device once, and records nothing.

mod in_place;
mod indices;
pub(crate) mod matmul;
mod tensors;
pub(crate) mod update;

pub(crate) use in_place::{StorageMut, in_place, shares_storage};
#[cfg(feature = "cuda")]
pub(crate) use indices::cuda::sort_by_index;
pub(crate) use indices::{Indices, SKIPPED};
pub(crate) use tensors::{copy_of, leaf, to_host, untracked, widened};
