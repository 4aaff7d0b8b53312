//! Where a product goes, and what is added to it.

use half::{bf16, f16};

/// Room for a product. A half type is summed in the compute type, and rounded once.
#[derive(Clone, Copy)]
pub(super) enum Target<A> {
    Wide(*mut A),
    F16(*mut f16),
    BF16(*mut bf16),
}

// SAFETY: the jobs of a product write disjoint parts of it.
unsafe impl<A: Send> Sync for Target<A> {}

#[derive(Clone, Copy)]
pub(super) enum Addend<'a, A> {
    Nothing,
    EachRow(&'a [A]),
    /// What a wide target holds.
    Total,
}
