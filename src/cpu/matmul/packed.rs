//! A right operand that is cut into panels once, for many products with a few rows each.

use super::blocks::DEPTH;
use super::dot::Plain;
use super::matrix::Matrix;
use super::product::PRODUCTS_PER_ELEMENT;
use super::tile::{Destination, Grid, TILE_ROWS, Tile};
use crate::cpu::buffer::Scratch;
use crate::cpu::simd::{Real, Simd, has_wide_tiles, vectorized};
use crate::cpu::{even_part, pool};

/// With tiles of this height too, few rows of any even count are wasted. A lower one would wait for its own sums.
const LOW_TILE_ROWS: usize = 4;
/// The columns of a job: a whole number of panels for any instruction set.
const JOB_COLUMNS: usize = 128;

pub(crate) struct Packed<A: Real> {
    panels: Scratch<A>,
    depth: usize,
    columns: usize,
    /// Of a panel.
    width: usize,
}

/// The room for a product, which its jobs write in disjoint columns.
struct Shared<A>(Destination<A>);

// SAFETY: see above.
unsafe impl<A: Send> Sync for Shared<A> {}

fn panel_width<S: Simd, A: Real>(_: S) -> usize {
    if has_wide_tiles::<S>() { 4 * A::LANES } else { A::LANES }
}

impl<A: Real> Packed<A> {
    pub fn new(matrix: Matrix<A>) -> Self {
        let ([depth, columns], width) =
            (matrix.shape, vectorized!(|simd| panel_width::<_, A>(simd)));
        let mut panels = Scratch::new(columns.div_ceil(width) * depth * width);
        match matrix.is_transposed() {
            true => matrix.dense_rows().transpose_into(&mut panels, width, depth * width),
            false => matrix.dense_rows().cut_into(&mut panels, width, depth * width),
        }
        Self { panels, depth, columns, width }
    }

    /// Writes the product of the rows in `a` and this matrix to the start of `to`, with `bias` added to each row.
    /// Without a bias, it adds the product to what is there. A row's bits do not depend on the other rows.
    pub fn multiply(&self, a: &[A], bias: Option<&[A]>, to: &mut [A]) {
        let (rows, columns) = (a.len() / self.depth, self.columns);
        let to = Grid { first: to[..rows * columns].as_mut_ptr(), stride: columns };
        let addend =
            bias.map_or(to, |bias| Grid { first: bias[..columns].as_ptr().cast_mut(), stride: 0 });
        let destination = &Shared(Destination { to, addend: Some(addend) });
        let work =
            rows.max(LOW_TILE_ROWS).saturating_mul(self.depth * columns) / PRODUCTS_PER_ELEMENT;
        pool::run(work, (0..columns).step_by(JOB_COLUMNS).collect(), &|_, first| {
            let (Shared(destination), own) = (destination, first..columns.min(first + JOB_COLUMNS));
            // SAFETY: no other job has these columns, the addend is initialised, and a bias is only read.
            vectorized!(|simd| unsafe { self.multiply_columns(simd, a, own.clone(), *destination) })
        });
    }

    /// # Safety
    /// These columns of `destination` are this call's to write, for as many rows as `a` has.
    #[inline(always)]
    unsafe fn multiply_columns<S: Simd>(
        &self,
        simd: S,
        a: &[A],
        columns: std::ops::Range<usize>,
        mut destination: Destination<A>,
    ) {
        let Self { depth, width, .. } = *self;
        let (rows, run) = (a.len() / depth, even_part(depth, DEPTH));
        for start in (0..depth).step_by(run) {
            let (len, mut column) = (run.min(depth - start), columns.start);
            while column < columns.end {
                let panel = (
                    &self.panels[(column / width * depth + start) * width + column % width..],
                    width,
                );
                let is_wide = has_wide_tiles::<S>() && columns.end - column > width - A::LANES;
                let mut row = 0;
                macro_rules! tile {
                    ($vectors:literal, $rows:ident) => {{
                        // The last row stands in for missing ones, whose sums are not stored.
                        let mut sliver = [a; $rows];
                        for (at, values) in sliver.iter_mut().enumerate() {
                            *values = &a[(row + at).min(rows - 1) * depth + start..];
                        }
                        let tile = Tile::<S, A, $vectors, $rows>::product(
                            simd,
                            Plain,
                            len,
                            (sliver, 1),
                            panel,
                        );
                        // SAFETY: the caller's promise.
                        unsafe {
                            tile.store(
                                [rows - row, columns.end - column],
                                destination.part(row, column),
                            )
                        };
                        row += $rows;
                    }};
                }
                while row < rows {
                    let is_low = matches!(rows - row, 0..=LOW_TILE_ROWS | 7 | 8);
                    if const { has_wide_tiles::<S>() } && is_wide {
                        if is_low { tile!(4, LOW_TILE_ROWS) } else { tile!(4, TILE_ROWS) }
                    } else if is_low {
                        tile!(1, LOW_TILE_ROWS)
                    } else {
                        tile!(1, TILE_ROWS)
                    }
                }
                column += if is_wide { width } else { A::LANES };
            }
            destination = destination.continued();
        }
    }
}
