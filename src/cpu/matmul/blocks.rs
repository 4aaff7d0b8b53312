//! One job of a large matrix product, ordered for the caches.
//!
//! A block of the right operand is copied into panels that stay in the L2 cache, and a sliver of the
//! left operand stays in L1 while it meets each of them. Meanwhile the next slivers are prefetched.

use super::dot::{Dot, Plain};
use super::matrix::Matrix;
use super::pairs::{Pairs, with_pairs};
use super::panels::Lines;
use super::tile::{Destination, TILE_ROWS, Tile};
use crate::cpu::buffer::Scratch;
use crate::cpu::even_part;
use crate::cpu::simd::{Real, Simd, has_wide_tiles, vectorized};

/// The most rows of a block, and so the most terms that are added one after another.
pub(super) const DEPTH: usize = 256;
/// The most vectors across a block, which then takes 640 KiB.
pub(super) const BLOCK_VECTORS: usize = 40;
/// The slivers of a transposed operand share cache lines, so this many are copied together.
const BAND: usize = 8;
/// The spare line keeps those copies out of each other's cache sets.
const SLIVER_LEN: usize = TILE_ROWS * DEPTH + 16;

/// Writes `a · b` to `destination`.
///
/// # Safety
/// That much of `destination` is this call's to write, and its addend is initialised.
pub(super) unsafe fn multiply<A: Real>(a: Matrix<A>, b: Matrix<A>, destination: Destination<A>) {
    // SAFETY: the caller's promise.
    vectorized!(|simd| unsafe { with_best_tile(simd, Plain, a, b, destination) })
}

/// The same for matrices of words.
///
/// # Safety
/// As for [`multiply`].
pub(super) unsafe fn multiply_words<A: Real>(
    pairs: Pairs,
    a: Matrix<A>,
    b: Matrix<A>,
    destination: Destination<A>,
) {
    // SAFETY: the caller's promise.
    with_pairs!(pairs, A, |simd, dot| unsafe { with_best_tile(simd, dot, a, b, destination) })
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
unsafe fn with_best_tile<S: Simd, D: Dot, A: Real>(
    simd: S,
    dot: D,
    a: Matrix<A>,
    b: Matrix<A>,
    destination: Destination<A>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if const { has_wide_tiles::<S>() } {
            multiply_in_tiles::<S, D, A, 4>(simd, dot, a, b, destination)
        } else {
            multiply_in_tiles::<S, D, A, 1>(simd, dot, a, b, destination)
        }
    }
}

/// # Safety
/// As for [`multiply`].
#[inline(always)]
pub(super) unsafe fn multiply_in_tiles<S: Simd, D: Dot, A: Real, const VECTORS: usize>(
    simd: S,
    dot: D,
    a: Matrix<A>,
    b: Matrix<A>,
    mut destination: Destination<A>,
) {
    let ([rows, depth], columns, width) = (a.shape, b.shape[1], VECTORS * A::LANES);
    let run = even_part(depth, DEPTH).next_multiple_of(A::LANES);
    let (panel_count, panel_len) = (columns.div_ceil(width), run * width + A::LANES);
    let band_slivers = if a.is_transposed() { BAND } else { 1 };
    let (band_rows, band_tiles) =
        (band_slivers * TILE_ROWS, band_slivers * columns.div_ceil(width));
    let mut scratch = Scratch::<A>::new(BAND * SLIVER_LEN + panel_count * panel_len);
    let (copies, panels) = scratch.split_at_mut(BAND * SLIVER_LEN);
    for start in (0..depth).step_by(run) {
        let (block, len) = (b.part([start, 0], [run, columns]), run.min(depth - start));
        match block.is_transposed() {
            true => block.dense_rows().transpose_into(panels, width, panel_len),
            false => block.dense_rows().cut_into(panels, width, panel_len),
        }
        for first in (0..rows).step_by(band_rows) {
            let band = a.part([first, start], [band_rows, len]);
            if a.is_transposed() {
                band.dense_rows().cut_exactly_into::<TILE_ROWS>(copies, SLIVER_LEN);
            }
            let mut ahead = match first + band_rows {
                next if next < rows => {
                    a.part([next, start], [band_rows, len]).dense_rows().lines(band_tiles)
                }
                _ => Lines::default(),
            };
            for (copy, row) in
                copies.chunks(SLIVER_LEN).zip((first..first + band.shape[0]).step_by(TILE_ROWS))
            {
                // The last row stands in for missing ones, whose sums are not stored.
                let (mut sliver, last) = ([&copy[..0]; TILE_ROWS], rows - 1 - row);
                for (at, values) in sliver.iter_mut().enumerate() {
                    *values = match a.is_transposed() {
                        true => &copy[at.min(last)..],
                        false => band.dense_rows().row(at.min(last)),
                    };
                }
                let mut column = 0;
                macro_rules! tile {
                    ($vectors:expr) => {{
                        let panel = (&panels[column / width * panel_len + column % width..], width);
                        let destination = destination.part(row, column);
                        Tile::<S, A, $vectors>::prefetch(destination);
                        let tile: Tile<S, A, $vectors> = match a.is_transposed() {
                            true => Tile::product(simd, dot, len, (sliver, TILE_ROWS), panel),
                            false => Tile::product(simd, dot, len, (sliver, 1), panel),
                        };
                        // SAFETY: the caller's promise, and the first run writes the addend of the next.
                        unsafe { tile.store([rows - row, columns - column], destination) };
                        column += $vectors * A::LANES;
                    }};
                }
                while column < columns {
                    ahead.prefetch_some();
                    if const { VECTORS == 1 } || columns - column > width - A::LANES {
                        tile!(VECTORS)
                    } else {
                        tile!(1)
                    }
                }
            }
        }
        destination = destination.continued();
    }
}
