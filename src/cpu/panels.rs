//! Copies blocks of a product's operands into the layouts that `gemm` reads without copying.
//!
//! `gemm` would transpose an operand one value at a time, which for a weight and a few hundred rows
//! of input is a quarter of the product's time.

use super::intrinsics::prefetch;
use super::{Real, Simd, Vector, vectorized};

/// Rows of `len` values that start `stride` apart.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a, A> {
    pub data: &'a [A],
    pub count: usize,
    pub len: usize,
    pub stride: usize,
}

impl<A: Real> Rows<'_, A> {
    /// A vector of one row, which is zero past the last row or column.
    #[inline(always)]
    fn load<S: Simd>(self, simd: S, row: usize, column: usize) -> Vector<S, A> {
        if row >= self.count {
            return Vector::splat(simd, 0.0);
        }
        Vector::load(simd, &self.data[row * self.stride..][column..self.len])
    }

    #[inline(always)]
    fn prefetch(self, row: usize, column: usize) {
        prefetch(self.data.as_ptr().wrapping_add(row * self.stride + column));
    }

    /// Cuts the rows into panels of `width` columns, and writes one to each `panel_len` values of `to`.
    pub fn cut_into(self, to: &mut [A], width: usize, panel_len: usize) {
        vectorized!(|simd| for row in 0..self.count {
            let mut start = row * width;
            for first in (0..self.len).step_by(width) {
                for column in (first..self.len.min(first + width)).step_by(A::LANES) {
                    self.prefetch(row + 4, column);
                    self.load(simd, row, column).store(&mut to[start + column - first..]);
                }
                start += panel_len;
            }
        })
    }

    /// Writes each column as a row of `to`. Both sizes are rounded up to whole vectors.
    #[expect(
        clippy::needless_range_loop,
        reason = "closures would not inherit the target features"
    )]
    pub fn transpose_into(self, to: &mut [A], to_stride: usize) {
        vectorized!(|simd| for row in (0..self.count).step_by(A::LANES) {
            for column in (0..self.len).step_by(A::LANES) {
                let mut tile = [Vector::splat(simd, 0.0); 16];
                let is_whole = row + A::LANES <= self.count && column + A::LANES <= self.len;
                if is_whole {
                    let from = &self.data[row * self.stride + column..];
                    for at in 0..A::LANES {
                        self.prefetch(row + A::LANES + at, column);
                        tile[at] = Vector::load_whole(simd, &from[at * self.stride..]);
                    }
                } else {
                    for at in 0..A::LANES {
                        tile[at] = self.load(simd, row + at, column);
                    }
                }
                // As many perfect shuffles as a lane's index has bits make a transpose.
                for _ in 0..A::LANES.ilog2() {
                    let before = tile;
                    for at in 0..A::LANES / 2 {
                        [tile[2 * at], tile[2 * at + 1]] =
                            before[at].interleave(before[at + A::LANES / 2]);
                    }
                }
                for at in 0..A::LANES {
                    tile[at].store(&mut to[(column + at) * to_stride + row..]);
                }
            }
        })
    }
}
