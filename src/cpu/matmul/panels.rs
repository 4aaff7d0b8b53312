//! Copies parts of a product's operands into the order in which tiles read them.

use fearless_simd::SimdBase;

use crate::cpu::simd::intrinsics::prefetch;
use crate::cpu::simd::{Real, Simd, Vector, has_wide_tiles, vectorized};

/// Rows of `len` values that start `stride` apart.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, A> {
    pub data: &'a [A],
    pub count: usize,
    pub len: usize,
    pub stride: usize,
}

impl<'a, T: Copy> Rows<'a, T> {
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [T] {
        &self.data[row * self.stride..][..self.len]
    }

    #[inline(always)]
    fn prefetch(self, row: usize, column: usize) {
        prefetch(self.data.as_ptr().wrapping_add(row * self.stride + column));
    }

    #[inline]
    pub(super) fn prefetch_row(self, row: usize) {
        (0..self.len).step_by(64 / size_of::<T>()).for_each(|column| self.prefetch(row, column));
    }
}

impl<A: Real> Rows<'_, A> {
    /// Cuts the rows into panels of `width` columns, and writes one to each `panel_len` values of `to`.
    pub fn cut_into(self, to: &mut [A], width: usize, panel_len: usize) {
        vectorized!(|simd| for row in 0..self.count {
            let (mut start, mut in_panel) = (row * width, 0);
            for (vector, from) in self.row(row).chunks(A::LANES).enumerate() {
                self.prefetch(row + 4, vector * A::LANES);
                Vector::load(simd, from).store(&mut to[start + in_panel..]);
                in_panel += A::LANES;
                if in_panel == width {
                    (start, in_panel) = (start + panel_len, 0);
                }
            }
        })
    }

    /// The same for panels that are narrower than a vector.
    pub fn cut_exactly_into<const WIDTH: usize>(self, to: &mut [A], panel_len: usize) {
        for row in 0..self.count {
            let (whole, rest) = self.row(row).as_chunks::<WIDTH>();
            let mut start = row * WIDTH;
            for values in whole {
                to[start..][..WIDTH].copy_from_slice(values);
                start += panel_len;
            }
            if !rest.is_empty() {
                to[start..][..rest.len()].copy_from_slice(rest);
            }
        }
    }

    /// Writes each column to a row of `to`. Those start `pitch` apart, and may be written up to a
    /// multiple of the lanes. The rows here must be whole vectors long.
    pub fn transpose(self, to: &mut [A], pitch: usize) {
        assert!(self.count <= pitch && pitch.is_multiple_of(A::LANES));
        assert!(self.len.is_multiple_of(A::LANES));
        if !vectorized!(|simd| self.transpose_wide(simd, to, pitch)) {
            self.transpose_into(to, pitch, 0)
        }
    }

    /// Transposes squares of whole vectors, unless those would not fit the registers.
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "closures would not inherit the target features"
    )]
    fn transpose_wide<S: Simd>(self, simd: S, to: &mut [A], pitch: usize) -> bool {
        if const { !has_wide_tiles::<S>() } {
            return false;
        }
        let half = A::LANES / 2;
        for first in (0..self.count).step_by(A::LANES) {
            for column in (0..self.len).step_by(A::LANES) {
                let mut square = [Vector::<S, A>::splat(simd, 0.0); 16];
                for at in 0..A::LANES {
                    let row = (first + at).min(self.count - 1);
                    square[at] = Vector::load_whole(simd, &self.data[row * self.stride + column..]);
                }
                macro_rules! shuffle {
                    () => {
                        let before = square;
                        for at in 0..half {
                            [square[2 * at], square[2 * at + 1]] =
                                before[at].interleave(before[at + half]);
                        }
                    };
                }
                shuffle!();
                shuffle!();
                shuffle!();
                if !A::IS_DOUBLE {
                    shuffle!();
                }
                for at in 0..A::LANES {
                    square[at].store(&mut to[(column + at) * pitch + first..]);
                }
            }
        }
        true
    }

    /// What [`cut_into`](Self::cut_into) would write for the transpose of these rows.
    pub fn transpose_into(self, to: &mut [A], width: usize, panel_len: usize) {
        vectorized!(|simd| self.transpose_squares(simd, to, width, panel_len))
    }

    /// Squares of 128-bit rows stay in registers, and their shuffles are cheap on every CPU.
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "closures would not inherit the target features"
    )]
    fn transpose_squares<S: Simd>(self, simd: S, to: &mut [A], width: usize, panel_len: usize) {
        type Short<S, A> = <<A as Real>::Register<S> as SimdBase<S>>::Block;
        let (side, zero) = (A::LANES / 4, Short::<S, A>::splat(simd, A::default()));
        let (mut panel, mut in_panel) = (0, 0);
        for first in (0..self.count).step_by(side) {
            if in_panel == width {
                (panel, in_panel) = (panel + panel_len, 0);
            }
            let to = &mut to[panel + in_panel..];
            in_panel += side;
            // The last row stands in for missing ones, whose products nobody stores.
            let mut rows = [&self.data[..0]; 4];
            for at in 0..side {
                rows[at] = self.row((first + at).min(self.count - 1));
            }
            let whole = self.len / A::LANES * A::LANES;
            for line in (0..whole).step_by(A::LANES) {
                let to = &mut to[line * width..][..(A::LANES - 1) * width + side];
                let mut lines = rows;
                for at in 0..side {
                    self.prefetch(first + 2 * side + at, line);
                    lines[at] = &rows[at][line..][..A::LANES];
                }
                for column in [0, side, 2 * side, 3 * side] {
                    let mut square = [zero; 4];
                    for at in 0..side {
                        square[at] = SimdBase::from_slice(simd, &lines[at][column..][..side]);
                    }
                    // As many perfect shuffles as a lane's index has bits make a transpose.
                    for _ in 0..side.ilog2() {
                        let before = square;
                        for at in 0..side / 2 {
                            (square[2 * at], square[2 * at + 1]) =
                                before[at].interleave(before[at + side / 2]);
                        }
                    }
                    for at in 0..side {
                        square[at].store_slice(&mut to[(column + at) * width..][..side]);
                    }
                }
            }
            for column in whole..self.len {
                for at in 0..side {
                    to[column * width + at] = rows[at][column];
                }
            }
        }
    }

    /// The cache lines of the rows, to be prefetched in so many steps.
    #[inline(always)]
    pub(super) fn lines(self, steps: usize) -> Lines {
        let (first, size) = (self.data.as_ptr().cast(), size_of::<A>());
        let lines = Lines::new(first, [self.count, self.len * size], self.stride * size, steps);
        // A longer burst would stall the arithmetic that it is meant to hide behind.
        if lines.per_step <= 16 { lines } else { Lines::default() }
    }
}

#[derive(Default)]
pub(super) struct Lines {
    row: *const u8,
    stride: usize,
    per_row: usize,
    in_row: usize,
    left: usize,
    per_step: usize,
}

impl Lines {
    /// Those of so many rows of so many bytes, which start `stride` bytes apart.
    #[inline(always)]
    pub fn new(row: *const u8, [count, bytes]: [usize; 2], stride: usize, steps: usize) -> Self {
        let offset = if stride.is_multiple_of(64) { row.addr() % 64 } else { 63 };
        let per_row = (offset + bytes).div_ceil(64);
        let left = per_row * count;
        Self { row, stride, per_row, in_row: 0, left, per_step: left.div_ceil(steps) }
    }

    /// Leaves the first steps to others.
    pub fn skip(&mut self, steps: usize) {
        let lines = (steps * self.per_step).min(self.left);
        if lines > 0 {
            self.row = self.row.wrapping_add(lines / self.per_row * self.stride);
            (self.in_row, self.left) = (lines % self.per_row, self.left - lines);
        }
    }

    #[inline(always)]
    pub fn prefetch_some(&mut self) {
        for _ in 0..self.per_step.min(self.left) {
            prefetch(self.row.wrapping_add(64 * self.in_row));
            (self.in_row, self.left) = (self.in_row + 1, self.left - 1);
            if self.in_row == self.per_row {
                (self.in_row, self.row) = (0, self.row.wrapping_add(self.stride));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_transposes<A: Real>() {
        let (count, len, stride, pitch) = (37, 2 * A::LANES, 35, 48);
        let data: Vec<A> = (0..count * stride).map(|at| A::from_f64(at as f64)).collect();
        let rows = Rows { data: &data, count, len, stride };
        let [mut best, mut narrow] = [(); 2].map(|()| vec![A::default(); len * pitch]);
        rows.transpose(&mut best, pitch);
        rows.transpose_into(&mut narrow, pitch, 0);
        for (row, column) in (0..count * len).map(|at| (at / len, at % len)) {
            let (at, expected) = (column * pitch + row, rows.row(row)[column]);
            assert!(best[at] == expected && narrow[at] == expected, "{row}, {column}");
        }
    }

    #[test]
    fn both_kinds_of_square_transpose() {
        assert_transposes::<f32>();
        assert_transposes::<f64>();
    }
}
