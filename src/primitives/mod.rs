//! Work on tensors outside the graph. Each function picks the device once, and records nothing.

mod fingerprint;
mod in_place;
mod indices;
pub(crate) mod matmul;
mod tensors;
pub(crate) mod update;

pub(crate) use fingerprint::fingerprint;
use in_place::StorageMut;
pub(crate) use in_place::in_place;
#[cfg(feature = "cuda")]
pub(crate) use indices::cuda::sort_by_index;
pub(crate) use indices::{Indices, SKIPPED};
pub(crate) use tensors::{
    converted, copy_of, filled, filled_like, leaf, require_room, to_host, untracked, widened,
};
