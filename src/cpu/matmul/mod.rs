//! Matrix products, split over the crate's own thread pool.
//!
//! They run in [`blocks`], unless they are too thin to repay its copies, and go to the `gemm` crate.
//! Either way the order of each sum depends on the shapes alone.

mod blocks;
mod panels;
mod patches;
mod tile;

use candle_core::Result;
pub(crate) use panels::Rows;
pub(crate) use patches::{Patches, RUN, Sheets};
use tile::{Destination, Grid, TILE_ROWS};

use super::buffer::allocate;
use super::simd::Real;
use super::{JOB, SHORT_SUM, even_part, pool};

/// A row-major matrix or the transpose of one, whose elements all lie in `data`.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, A> {
    data: &'a [A],
    shape: [usize; 2],
    strides: [usize; 2],
}

/// Multiply-adds that take about as long as one element of a memory-bound kernel.
pub(crate) const PRODUCTS_PER_ELEMENT: usize = 16;
/// More rows gain little from sharing a copy of the right operand, and let a slow thread hold up
/// the rest.
const MAX_JOB_ROWS: usize = 1024;

impl<'a, A: Real> Matrix<'a, A> {
    /// The first `rows` × `columns` values of `data`, in row-major order.
    pub fn new(data: &'a [A], rows: usize, columns: usize) -> Self {
        Self { data: &data[..rows * columns], shape: [rows, columns], strides: [columns, 1] }
    }

    pub fn t(self) -> Self {
        let Self { data, shape: [rows, columns], strides: [down, across] } = self;
        Self { data, shape: [columns, rows], strides: [across, down] }
    }

    /// `self · rhs` in a new vector, with `bias` added to each row.
    pub fn times(self, rhs: Self, bias: Option<&[A]>) -> Result<Vec<A>> {
        let mut product = allocate(self.shape[0] * rhs.shape[1])?;
        self.write_product(rhs, bias, &mut product);
        Ok(product)
    }

    /// Replaces the contents of `product` with `self · rhs`.
    pub fn times_into(self, rhs: Self, product: &mut Vec<A>) {
        self.write_product(rhs, None, product)
    }

    fn write_product(self, rhs: Self, bias: Option<&[A]>, product: &mut Vec<A>) {
        let (columns, len) = (rhs.shape[1], self.shape[0] * rhs.shape[1]);
        product.clear();
        product.reserve(len);
        let to = Grid { first: product.as_mut_ptr(), stride: columns };
        let addend =
            bias.map(|bias| Grid { first: bias[..columns].as_ptr().cast_mut(), stride: 0 });
        // SAFETY: there is room for `len` values, the product writes them all, and it only reads the bias.
        unsafe {
            self.multiply(rhs, Destination { to, addend });
            product.set_len(len);
        }
    }

    /// Adds `self · rhs` to the first rows of `total`.
    pub fn add_times(self, rhs: Self, total: &mut [A]) {
        self.times_over(rhs, total, true)
    }

    /// Writes `self · rhs` over the first rows of `total`, or `adds` it to them.
    pub fn times_over(self, rhs: Self, total: &mut [A], adds: bool) {
        let total = &mut total[..self.shape[0] * rhs.shape[1]];
        let to = Grid { first: total.as_mut_ptr(), stride: rhs.shape[1] };
        // SAFETY: `total` is initialised, exclusive and of the product's size.
        unsafe { self.multiply(rhs, Destination { to, addend: adds.then_some(to) }) }
    }

    /// # Safety
    /// `destination` has room for the whole product, and its addend is initialised.
    unsafe fn multiply(self, rhs: Self, destination: Destination<A>) {
        let ([rows, depth], [rhs_depth, columns]) = (self.shape, rhs.shape);
        assert!(depth == rhs_depth && depth > 0);
        let work = ((rows * columns).saturating_mul(depth) / PRODUCTS_PER_ELEMENT)
            .max(rows.max(columns) * depth);
        // `gemm` reads a row-major `rhs` in place, and copies a transposed one as `blocks` does.
        let is_thin = rows < if rhs.is_transposed() { 2 } else { 32 } || columns < 32 || depth < 4;
        let by_gemm = is_thin || only_gemm_has_avx512();
        let threads = pool::threads_for(usize::MAX, work);
        let [height, width] = match by_gemm {
            true => gemm_job_shape([rows, columns], work, if is_thin { 384 } else { 192 }),
            false => job_shape::<A>([rows, columns], threads),
        };
        let corners = (0..rows)
            .step_by(height)
            .flat_map(|row| (0..columns).step_by(width).map(move |column| (row, column)));
        let destination = &destination;
        pool::run(work, corners.collect(), &|_, (row, column)| {
            let a = self.part([row, 0], [height, depth]);
            let (b, destination) =
                (rhs.part([0, column], [depth, width]), destination.part(row, column));
            // SAFETY: this part lies within the product, and no other job has any of it.
            unsafe {
                if by_gemm {
                    a.multiply_by_gemm(b, destination)
                } else {
                    blocks::multiply(a, b, destination)
                }
            }
        });
    }

    /// At most `shape` of the matrix, from `corner` on.
    #[inline(always)]
    fn part(self, [row, column]: [usize; 2], [rows, columns]: [usize; 2]) -> Self {
        Self {
            data: &self.data[row * self.strides[0] + column * self.strides[1]..],
            shape: [rows.min(self.shape[0] - row), columns.min(self.shape[1] - column)],
            ..self
        }
    }

    #[inline(always)]
    fn is_transposed(self) -> bool {
        self.strides[1] != 1
    }

    /// The rows of the matrix or of its transpose, whichever are contiguous.
    #[inline(always)]
    fn dense_rows(self) -> Rows<'a, A> {
        let Self { data, shape: [count, len], strides: [stride, _] } =
            if self.is_transposed() { self.t() } else { self };
        Rows { data, count, len, stride }
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply).
    unsafe fn multiply_by_gemm(self, rhs: Self, mut destination: Destination<A>) {
        let ([rows, depth], columns) = (self.shape, rhs.shape[1]);
        // For a single row, gemm would add up all the rows of `rhs` one after another.
        if rows == 1 && !rhs.is_transposed() && depth > 2 * SHORT_SUM {
            for (column, total) in self.row_times(rhs).into_iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe {
                    let addend =
                        destination.addend.map_or(0.0, |old| old.at(0, column).read().to_f64());
                    destination.to.at(0, column).write(A::from_f64(total + addend));
                }
            }
            return;
        }
        // SAFETY: the caller's promise; an addend is either the destination or apart from it.
        unsafe {
            if let Some(addend) =
                destination.addend.filter(|addend| addend.first != destination.to.first)
            {
                for row in 0..rows {
                    destination.to.at(row, 0).copy_from_nonoverlapping(addend.at(row, 0), columns);
                }
            }
            // A weight's gradient sums over the whole batch, and shorter runs round less.
            let run = if self.is_transposed() { even_part(depth, blocks::DEPTH) } else { depth };
            for start in (0..depth).step_by(run) {
                let b = rhs.part([start, 0], [run, columns]);
                self.part([0, start], [rows, run]).gemm(
                    b,
                    destination.to,
                    destination.addend.is_some(),
                );
                destination = destination.continued();
            }
        }
    }

    /// The product of a single row, from short sums.
    fn row_times(self, rhs: Self) -> Vec<f64> {
        let ([depth, columns], run) = (rhs.shape, 2 * SHORT_SUM);
        let (mut totals, mut sums) = (vec![0.0; columns], vec![A::default(); columns]);
        for start in (0..depth).step_by(run) {
            let (a, b) = (self.part([0, start], [1, run]), rhs.part([start, 0], [run, columns]));
            // SAFETY: `sums` holds the one row of this product.
            unsafe { a.gemm(b, Grid { first: sums.as_mut_ptr(), stride: columns }, false) };
            totals.iter_mut().zip(&sums).for_each(|(total, sum)| *total += sum.to_f64());
        }
        totals
    }

    /// # Safety
    /// `to` has room for the product, and is initialised if the product is added to it.
    unsafe fn gemm(self, rhs: Self, to: Grid<A>, adds: bool) {
        let ([rows, depth], columns) = (self.shape, rhs.shape[1]);
        let ([a_down, a_across], [b_down, b_across]) =
            (self.strides.map(usize::cast_signed), rhs.strides.map(usize::cast_signed));
        let (a, b, one) = (self.data.as_ptr(), rhs.data.as_ptr(), A::from_f64(1.0));
        // SAFETY: both operands lie within their slices, and the caller vouches for `to`.
        #[rustfmt::skip]
        unsafe {
            gemm::gemm(
                rows, columns, depth,
                to.first, 1, to.stride.cast_signed(), adds,
                a, a_across, a_down,
                b, b_across, b_down,
                one, one, false, false, false, gemm::Parallelism::None,
            );
        };
    }
}

/// Cuts a product into jobs of at most a block's width, as many for each thread. Each job reads its
/// own rows and columns of the operands, and a column, being copied, costs about two rows.
fn job_shape<A: Real>([rows, columns]: [usize; 2], threads: usize) -> [usize; 2] {
    let fewest = [rows.div_ceil(MAX_JOB_ROWS), columns.div_ceil(blocks::BLOCK_VECTORS * A::LANES)];
    let [down, across] = (1..=threads)
        .filter(|part| threads.is_multiple_of(*part))
        .map(|part| [fewest[0].next_multiple_of(part), fewest[1].next_multiple_of(threads / part)])
        .min_by_key(|[down, across]| across * rows + 2 * down * columns)
        .unwrap_or(fewest);
    [
        rows.div_ceil(down).next_multiple_of(TILE_ROWS),
        columns.div_ceil(across).next_multiple_of(A::LANES),
    ]
}

/// Halves the longer side until it is at most `longest`, or there are jobs enough. `gemm` orders its
/// sums by the shape that it gets, so the number of threads must have no say.
fn gemm_job_shape(mut shape: [usize; 2], work: usize, longest: usize) -> [usize; 2] {
    for _ in 0..(work / JOB).clamp(1, 32).ilog2() {
        let longer = usize::from(shape[0] <= shape[1]);
        let side = &mut shape[longer];
        if *side > longest {
            *side = side.div_ceil(2).next_multiple_of(16);
        }
    }
    shape
}

/// The crate's vectors need the AVX-512 of Ice Lake, and `gemm` only that of Skylake.
fn only_gemm_has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f")
        && fearless_simd::Level::new().as_avx512().is_none();
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[cfg(test)]
mod tests {
    use super::blocks::multiply_in_tiles;
    use super::*;
    use crate::cpu::simd::on_every_level;

    /// Small whole numbers, so that every sum is exact in any order.
    pub(super) fn numbers<A: Real>(len: usize, seed: usize) -> Vec<A> {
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
        let case = format!("{rows} x {depth} x {columns}, {transposes:?}");
        let mut product = a.times(b, None).unwrap();
        assert!(product == expected, "{case}");
        a.add_times(b, &mut product);
        assert!(
            product.iter().zip(&expected).all(|(&twice, &once)| twice == once + once),
            "{case}"
        );
        let bias = numbers::<A>(columns, 3);
        let shifted = expected.iter().zip(bias.iter().cycle()).map(|(&sum, &bias)| sum + bias);
        assert!(a.times(b, Some(&bias)).unwrap().into_iter().eq(shifted), "{case}");
        product.fill(A::from_f64(f64::NAN));
        let to = Grid { first: product.as_mut_ptr(), stride: columns };
        // SAFETY: `product` is of the right size.
        unsafe { a.multiply_by_gemm(b, Destination { to, addend: None }) };
        assert!(product == expected, "by gemm: {case}");
        // Both sizes of tile with each instruction set, whichever this CPU would choose.
        on_every_level!(|simd| for multiply in
            [multiply_in_tiles::<_, A, 1>, multiply_in_tiles::<_, A, 4>]
        {
            product.fill(A::from_f64(f64::NAN));
            let to = Grid { first: product.as_mut_ptr(), stride: columns };
            // SAFETY: `product` is of the right size.
            unsafe { multiply(simd, a, b, Destination { to, addend: None }) };
            assert!(product == expected, "in tiles: {case}");
        });
    }

    #[test]
    fn products_are_exact_across_slivers_panels_and_blocks() {
        let thin =
            [[1, 1, 1], [1, 300, 700], [2, 16, 16], [700, 300, 1], [5, 600, 40], [40, 1, 40]];
        for shape in thin.into_iter().chain([[101, 601, 37], [53, 19, 1403], [1100, 17, 127]]) {
            for transposes in [[false, false], [false, true], [true, false], [true, true]] {
                assert_exact::<f32>(shape, transposes);
                assert_exact::<f64>(shape, transposes);
            }
        }
    }
}
