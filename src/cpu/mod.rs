//! What the CPU kernels are built from: threads, buffers, vectors and loops over them.
//!
//! Kernels compute in a [`Real`] type. Half types are widened a cache-sized block at a time by
//! [`Input`] and rounded by [`Output`], so a kernel need only be compiled for `f32` and `f64`. Most also
//! take a [`Stored`] type, and then convert bf16 in their registers.

#[allow(unsafe_code)]
mod blocks;
#[allow(unsafe_code)]
mod gather;
#[allow(unsafe_code)]
mod halves;
#[allow(unsafe_code)]
mod in_place;
mod input;
#[allow(unsafe_code)]
mod intrinsics;
mod math;
#[allow(unsafe_code)]
mod matrix;
mod moments;
#[allow(unsafe_code)]
mod output;
mod panels;
pub(crate) mod pool;
mod scratch;
#[allow(unsafe_code)]
mod staged;
#[allow(unsafe_code)]
mod stored;
mod strip;
#[allow(unsafe_code)]
pub(crate) mod sweep;
#[allow(unsafe_code)]
mod tile;
mod vector;
mod walk;
#[allow(unsafe_code)]
mod writer;

pub(crate) use fearless_simd::Simd;
pub(crate) use in_place::{modify, wide};
pub(crate) use input::{Input, Reader, values};
pub(crate) use matrix::Matrix;
pub(crate) use moments::{Moments, Standardizer};
pub(crate) use output::{Output, allocate, gradient_from, storage_from, storage_of};
pub(crate) use staged::{Staged, finish, stage};
pub(crate) use stored::{Stored, with_stored};
pub(crate) use strip::Strip;
pub(crate) use sweep::{map, sum, update, vectorized};
pub(crate) use vector::{Mask, Real, Vector};
pub(crate) use walk::{Walk, add_partials};
pub(crate) use writer::Writer;

/// Elements that a kernel handles at once, so that its later passes find them in the L1 cache.
pub(crate) const BLOCK: usize = 2048;

/// Elements in one job of the thread pool. Such jobs depend on the tensor alone, never on the
/// number of threads, and that makes every sum repeatable.
pub(crate) const JOB: usize = 32 * 1024;

/// Terms that may be added one after another in `f32` before their sum must join a wider total.
pub(crate) const SHORT_SUM: usize = 16;

/// The size of the fewest equal parts of `len` that are at most `most` long.
pub(crate) fn even_part(len: usize, most: usize) -> usize {
    len.div_ceil(len.div_ceil(most))
}

/// Whether a tensor of `len` elements is so small that prefetching it is wasted work.
pub(crate) fn fits_cache(len: usize) -> bool {
    len <= JOB
}
