//! Matrix products by the `gemm` crate, split over the crate's own thread pool.

use candle_core::Result;

use super::intrinsics::prefetch;
use super::panels::Rows;
use super::scratch::Scratch;
use super::vector::Real;
use super::{SHORT_SUM, allocate, pool};

/// A strided view whose elements all lie in `data`.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, A> {
    data: &'a [A],
    shape: [usize; 2],
    strides: [usize; 2],
}

/// Where a product goes: `rows` × `columns` values in row-major order.
#[derive(Clone, Copy)]
struct Destination<A>(*mut A);

// SAFETY: the threads of a product write disjoint tiles.
unsafe impl<A: Send> Sync for Destination<A> {}

/// Multiply-adds that take about as long as one element of a memory-bound kernel.
const PRODUCTS_PER_ELEMENT: usize = 16;

/// The most rows for which `gemm` reads a panel in place.
const STRIP_ROWS: usize = 48;
/// A block of the right operand is at most this deep and this many panels wide, to fit the L2 cache.
const BLOCK_DEPTH: usize = 576;
const BLOCK_PANELS: usize = 5;
/// The most terms that a weight's gradient adds one after another. Shorter runs round less, and
/// with a transposed left operand they cost no time.
const TRANSPOSED_RUN: usize = 288;

impl<'a, A: Real> Matrix<'a, A> {
    /// The first `rows` × `columns` values of `data`, in row-major order.
    pub fn new(data: &'a [A], rows: usize, columns: usize) -> Self {
        Self { data: &data[..rows * columns], shape: [rows, columns], strides: [columns, 1] }
    }

    pub fn t(self) -> Self {
        let Self { data, shape: [rows, columns], strides: [down, across] } = self;
        Self { data, shape: [columns, rows], strides: [across, down] }
    }

    /// `self · rhs` in a new vector.
    pub fn times(self, rhs: Self) -> Result<Vec<A>> {
        let mut product = allocate(self.shape[0] * rhs.shape[1])?;
        self.times_into(rhs, &mut product);
        Ok(product)
    }

    /// Replaces the contents of `product` with `self · rhs`.
    pub fn times_into(self, rhs: Self, product: &mut Vec<A>) {
        let len = self.shape[0] * rhs.shape[1];
        product.clear();
        product.reserve(len);
        // SAFETY: there is room for `len` values, and the product writes all of them and reads none.
        unsafe {
            self.multiply(rhs, Destination(product.as_mut_ptr()), false);
            product.set_len(len);
        }
    }

    /// Adds `self · rhs` to the first rows of `total`.
    pub fn add_times(self, rhs: Self, total: &mut [A]) {
        let total = &mut total[..self.shape[0] * rhs.shape[1]];
        // SAFETY: `total` is initialised, exclusive and of the product's size.
        unsafe { self.multiply(rhs, Destination(total.as_mut_ptr()), true) }
    }

    /// # Safety
    /// `to` is valid for writes of the whole product, and for reads if `adds`.
    unsafe fn multiply(self, rhs: Self, to: Destination<A>, adds: bool) {
        let ([rows, depth], [rhs_depth, columns]) = (self.shape, rhs.shape);
        assert!(depth == rhs_depth && depth > 0);
        let work = (rows * columns).saturating_mul(depth) / PRODUCTS_PER_ELEMENT;
        let [height, width] = tile_shape(
            rows,
            columns,
            if pool::is_worth_threads(work) { pool::threads() } else { 1 },
        );
        let corners = (0..rows)
            .step_by(height)
            .flat_map(|row| (0..columns).step_by(width).map(move |column| (row, column)));
        // A few rows do not repay a copy that is no transpose.
        let in_blocks = has_avx512()
            && depth.min(columns) >= A::LANES
            && rows > if rhs.strides[1] == 1 { STRIP_ROWS } else { 1 };
        let run = if self.strides[1] == 1 { depth } else { even_part(depth, TRANSPOSED_RUN) };
        let to = &to;
        pool::run(work, corners.collect(), &|_, (row, column)| {
            for start in (0..depth).step_by(run) {
                let a = self.part([row, start], [height, run]);
                let b = rhs.part([start, column], [run, width]);
                // SAFETY: the tile lies within the product, no other job has any of it, and the
                // first run has written it.
                unsafe {
                    let to = to.0.add(row * columns + column);
                    match in_blocks {
                        true => a.multiply_blocks(b, to, columns, adds || start > 0),
                        false => a.multiply_tile(b, to, columns, adds || start > 0),
                    }
                }
            }
        });
    }

    /// At most `shape` of the matrix, from `corner` on.
    fn part(self, corner: [usize; 2], shape: [usize; 2]) -> Self {
        Self {
            data: &self.data[corner[0] * self.strides[0] + corner[1] * self.strides[1]..],
            shape: [0, 1].map(|axis| shape[axis].min(self.shape[axis] - corner[axis])),
            ..self
        }
    }

    /// The rows of a matrix whose columns are adjacent.
    fn rows(self) -> Rows<'a, A> {
        let Self { data, shape: [count, len], strides: [stride, _] } = self;
        Rows { data, count, len, stride }
    }

    /// Feeds `gemm` a strip of rows and a panel of columns at a time, both already in cache.
    ///
    /// # Safety
    /// As for [`multiply_tile`](Self::multiply_tile).
    unsafe fn multiply_blocks(self, rhs: Self, to: *mut A, row_stride: usize, adds: bool) {
        let ([rows, depth], columns, width) = (self.shape, rhs.shape[1], 4 * A::LANES);
        let block_depth = even_part(depth, BLOCK_DEPTH).next_multiple_of(A::LANES);
        let block_width = even_part(columns, BLOCK_PANELS * width).next_multiple_of(width);
        // The spare vector keeps the rows of a strip out of each other's cache sets.
        let (panel_len, strip_stride) = (block_depth * width, block_depth + A::LANES);
        let mut scratch = Scratch::new(block_depth * block_width + STRIP_ROWS * strip_stride);
        let (panels, strip_copy) = scratch.split_at_mut(block_depth * block_width);
        for column in (0..columns).step_by(block_width) {
            for start in (0..depth).step_by(block_depth) {
                let block = rhs.part([start, column], [block_depth, block_width]);
                let ([len, used], firsts) = (block.shape, (0..block.shape[1]).step_by(width));
                if block.strides[1] == 1 {
                    block.rows().cut_into(panels, width, panel_len);
                } else {
                    for (first, panel) in firsts.clone().zip(panels.chunks_mut(panel_len)) {
                        block
                            .part([0, first], [len, width])
                            .t()
                            .rows()
                            .transpose_into(panel, width);
                    }
                }
                for row in (0..rows).step_by(STRIP_ROWS) {
                    let mut strip = self.part([row, start], [STRIP_ROWS, len]);
                    if strip.strides[1] != 1 {
                        strip.t().rows().transpose_into(strip_copy, strip_stride);
                        strip = Matrix {
                            data: strip_copy,
                            shape: strip.shape,
                            strides: [strip_stride, 1],
                        };
                    }
                    let corner = |row: usize, first: usize| {
                        to.wrapping_add(row * row_stride + column + first)
                    };
                    for (first, data) in firsts.clone().zip(panels.chunks(panel_len)) {
                        let next = if first + width < used {
                            corner(row, first + width)
                        } else {
                            corner(row + STRIP_ROWS, 0)
                        };
                        for line in 0..4 * strip.shape[0] {
                            prefetch(
                                next.wrapping_add(line / 4 * row_stride + line % 4 * A::LANES),
                            );
                        }
                        let panel = Matrix {
                            data,
                            shape: [len, width.min(used - first)],
                            strides: [width, 1],
                        };
                        // SAFETY: this part lies within the tile, and the first block has written it.
                        unsafe {
                            strip.multiply_tile(
                                panel,
                                corner(row, first),
                                row_stride,
                                adds || start > 0,
                            )
                        };
                    }
                }
            }
        }
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply), with the rows of the product `row_stride` apart.
    unsafe fn multiply_tile(self, rhs: Matrix<A>, to: *mut A, row_stride: usize, adds: bool) {
        let ([rows, depth], columns, run) = (self.shape, rhs.shape[1], 2 * SHORT_SUM);
        // For a single row, gemm would add up all the rows of `rhs` one after another.
        if rows == 1 && rhs.strides[1] == 1 && depth > run {
            let (mut totals, mut sums) = (vec![0.0; columns], vec![A::default(); columns]);
            for start in (0..depth).step_by(run) {
                let len = run.min(depth - start);
                // SAFETY: `sums` holds the one row of this product.
                unsafe {
                    self.part([0, start], [1, len]).multiply_tile(
                        rhs.part([start, 0], [len, columns]),
                        sums.as_mut_ptr(),
                        columns,
                        false,
                    )
                };
                totals.iter_mut().zip(&sums).for_each(|(total, sum)| *total += sum.to_f64());
            }
            for (column, total) in totals.into_iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    to.add(column).write(A::from_f64(
                        total + if adds { to.add(column).read().to_f64() } else { 0.0 },
                    ))
                };
            }
            return;
        }
        let ([a_down, a_across], [b_down, b_across]) =
            (self.strides.map(usize::cast_signed), rhs.strides.map(usize::cast_signed));
        let (a, b, one) = (self.data.as_ptr(), rhs.data.as_ptr(), A::from_f64(1.0));
        // SAFETY: both operands lie within their slices, and the caller vouches for `to`.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                rows, columns, depth,
                to, 1, row_stride.cast_signed(), adds,
                a, a_across, a_down,
                b, b_across, b_down,
                one, one, false, false, false, gemm::Parallelism::None,
            );
        };
    }
}

/// The size of the fewest equal parts of `len` that are at most `most` long.
fn even_part(len: usize, most: usize) -> usize {
    len.div_ceil(len.div_ceil(most))
}

/// Blocks are sized for gemm's AVX-512 kernel. With AVX2, its own blocking is as fast.
fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return fearless_simd::Level::new().as_avx512().is_some();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Cuts a product into one tile per thread, as near to square as the count allows, since each tile
/// reads its own rows and columns of the operands.
fn tile_shape(rows: usize, columns: usize, threads: usize) -> [usize; 2] {
    let shapes = (1..=threads)
        .filter(|down| threads.is_multiple_of(*down))
        .map(|down| [rows.div_ceil(down), columns.div_ceil(threads / down)]);
    let [height, width] =
        shapes.min_by_key(|[height, width]| height + width).unwrap_or([rows, columns]);
    [height.max(1), width.max(1).next_multiple_of(32)]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, so that every sum is exact in any order.
    fn numbers<A: Real>(len: usize, seed: usize) -> Vec<A> {
        (0..len).map(|at| A::from_f64(((at + seed) * 7919 % 8191 % 7) as f64 - 3.0)).collect()
    }

    fn view<A: Real>(data: &[A], rows: usize, columns: usize, transposed: bool) -> Matrix<'_, A> {
        match transposed {
            true => Matrix::new(data, columns, rows).t(),
            false => Matrix::new(data, rows, columns),
        }
    }

    fn assert_exact<A: Real>([rows, depth, columns]: [usize; 3], transposes: [bool; 2]) {
        let (a, b) = (numbers::<A>(rows * depth, 1), numbers::<A>(depth * columns, 2));
        let (a, b) =
            (view(&a, rows, depth, transposes[0]), view(&b, depth, columns, transposes[1]));
        let at = |matrix: Matrix<A>, row, column| matrix.part([row, column], [1, 1]).data[0];
        let mut expected = vec![A::default(); rows * columns];
        for (position, sum) in expected.iter_mut().enumerate() {
            let (row, column) = (position / columns, position % columns);
            (0..depth).for_each(|step| *sum += at(a, row, step) * at(b, step, column));
        }
        let mut product = a.times(b).unwrap();
        assert!(product == expected, "{rows} x {depth} x {columns}, {transposes:?}");
        // SAFETY: `product` is initialised and of the right size.
        unsafe { a.multiply_blocks(b, product.as_mut_ptr(), columns, false) };
        assert!(product == expected, "in blocks: {rows} x {depth} x {columns}, {transposes:?}");
        a.add_times(b, &mut product);
        assert!(product.iter().zip(expected).all(|(&twice, once)| twice == once + once));
    }

    #[test]
    fn products_are_exact_across_strips_panels_and_blocks() {
        for shape in [[1, 100, 70], [2, 16, 16], [101, 1201, 37], [53, 19, 1403], [700, 17, 65]] {
            for transposes in [[false, false], [false, true], [true, false], [true, true]] {
                assert_exact::<f32>(shape, transposes);
                assert_exact::<f64>(shape, transposes);
            }
        }
    }
}
