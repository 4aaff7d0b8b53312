//! What the CPU kernels are built from: threads, buffers, vectors and loops over them.
//!
//! Kernels compute in a [`Real`] type. Half types are widened a cache-sized block at a time by
//! [`Input`] and rounded by [`Output`], so a kernel need only be compiled for `f32` and `f64`. Most also
//! take a [`Stored`] type, and then convert bf16 in their registers.

mod buffer;
mod dequantize;
mod long_sum;
#[allow(unsafe_code)]
mod matmul;
pub(crate) mod pool;
mod simd;
mod walk;

pub(crate) use buffer::{
    Bytes, Elementwise, GROUP, Input, Output, Reader, Scattered, Scratch, Strided, Values,
    WORTH_ASKING, Writer, allocate, cast, copy_of, filled, gradient_from, keep_freed_memory,
    modify, require_room, storage_from, to_cache_line, values, wide,
};
pub(crate) use dequantize::Blocks;
pub(crate) use long_sum::LongSum;
#[cfg(test)]
pub(crate) use matmul::{AS_IF_WITH_AMX, AS_IF_WITH_BF16};
pub(crate) use matmul::{
    Banded, FEW_ROWS, Factor, Format, Matrix, PRODUCTS_PER_ELEMENT, Packed, Pairs, Patches,
    Product, RUN, Rows, Sheets, Source, Word, multiply_few_rows, prefers_library, zip,
};
pub(crate) use simd::intrinsics::prefetch;
pub(crate) use simd::{
    Abreast, Mask, Real, Simd, Stored, Vector, converts_in_registers, vectorized, with_stored,
};
pub(crate) use walk::sweep::{self, finish, map, stage, sum, update};
pub(crate) use walk::{ColumnSums, Strip, Walk};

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

/// A length of at least `len`, in an odd number of vectors, so that rows which start that far apart
/// do not compete for the same cache sets.
pub(crate) fn pitch_for<A: Real>(len: usize) -> usize {
    (len.div_ceil(A::LANES) | 1) * A::LANES
}

/// Whether a tensor of `len` elements is so small that prefetching it is wasted work.
pub(crate) fn fits_cache(len: usize) -> bool {
    len <= JOB
}
