//! The product under every convolution, whose left operand is read where it lies.
//!
//! The right operand and the result are *sheets*: matrices whose rows are one vector each.

use super::blocks::has_wide_tiles;
use super::tile::TILE_ROWS;
use crate::cpu::even_part;
use crate::cpu::simd::{Real, Simd, Vector, vectorized};

/// The most terms that are added one after another.
pub(crate) const RUN: usize = 128;
/// The same for a single sheet, whose small tile is cheap to store. Shorter chains round less.
const NARROW_CHAIN: usize = 32;

/// A matrix whose element (i, k) is `values[rows[i] + terms[k]]`.
#[derive(Clone, Copy)]
pub(crate) struct Patches<'a, A> {
    pub values: &'a [A],
    pub rows: &'a [usize],
    pub terms: &'a [usize],
    /// Whether each element is a whole vector, so that every lane has a matrix of its own.
    pub by_lane: bool,
}

/// `count` sheets that start `stride` values apart.
#[derive(Clone, Copy)]
pub(crate) struct Sheets<V> {
    pub values: V,
    pub count: usize,
    pub stride: usize,
}

impl<A: Real> Patches<'_, A> {
    /// Multiplies by each sheet of `factors`, and adds row i of that to row `places[i]` of the same
    /// sheet of `sums`.
    pub fn add_times(self, factors: Sheets<&[A]>, mut sums: Sheets<&mut [A]>, places: &[usize]) {
        vectorized!(|simd| self.add_in_tiles(simd, factors, &mut sums, places))
    }

    #[inline(always)]
    fn add_in_tiles<S: Simd>(
        self,
        simd: S,
        factors: Sheets<&[A]>,
        sums: &mut Sheets<&mut [A]>,
        places: &[usize],
    ) {
        let run = even_part(self.terms.len(), RUN);
        let chain = if factors.count == 1 { even_part(run, NARROW_CHAIN) } else { run };
        let mut sheet = 0;
        while sheet < factors.count {
            let width = match factors.count - sheet {
                _ if self.by_lane || !has_wide_tiles::<S>() => 1,
                1 => 1,
                2 | 3 => 2,
                _ => 4,
            };
            for (index, terms) in self.terms.chunks(run).enumerate() {
                let part = Self { terms, ..self };
                let first = sheet * factors.stride + index * run * A::LANES;
                let factors = (&factors.values[first..], factors.stride);
                let sums = (&mut sums.values[sheet * sums.stride..], sums.stride);
                if self.by_lane {
                    part.add_run::<S, 1, true>(simd, factors, sums, places, chain)
                } else if const { !has_wide_tiles::<S>() } || width == 1 {
                    part.add_run::<S, 1, false>(simd, factors, sums, places, chain)
                } else if width == 2 {
                    part.add_run::<S, 2, false>(simd, factors, sums, places, chain)
                } else {
                    part.add_run::<S, 4, false>(simd, factors, sums, places, chain)
                }
            }
            sheet += width;
        }
    }

    /// All the rows, for `WIDTH` sheets. The sums take `chain` terms at a time.
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "closures would not inherit the target features"
    )]
    fn add_run<S: Simd, const WIDTH: usize, const BY_LANE: bool>(
        self,
        simd: S,
        (factors, factor_stride): (&[A], usize),
        (sums, sum_stride): (&mut [A], usize),
        places: &[usize],
        chain: usize,
    ) {
        let element = if BY_LANE { A::LANES } else { 1 };
        let reach = (self.terms.iter().fold(0, |most, &term| term.max(most)) + 1) * element;
        assert!((WIDTH - 1) * factor_stride + self.terms.len() * A::LANES <= factors.len());
        let zero = Vector::<S, A>::splat(simd, 0.0);
        for (rows, places) in self.rows.chunks(TILE_ROWS).zip(places.chunks(TILE_ROWS)) {
            // The last row stands in for missing ones, whose sums are not stored.
            let mut sliver = [&self.values[..0]; TILE_ROWS];
            for row in 0..TILE_ROWS {
                sliver[row] = &self.values[rows[row.min(rows.len() - 1)] * element..][..reach];
            }
            let mut first = 0;
            while first < self.terms.len() {
                let mut tile = [[zero; WIDTH]; TILE_ROWS];
                for (step, &term) in
                    (first..).zip(&self.terms[first..self.terms.len().min(first + chain)])
                {
                    let mut loaded = [zero; WIDTH];
                    for sheet in 0..WIDTH {
                        let start = sheet * factor_stride + step * A::LANES;
                        // SAFETY: the assertion covers every step of every sheet.
                        let values = unsafe { factors.get_unchecked(start..start + A::LANES) };
                        loaded[sheet] = Vector::load_whole(simd, values);
                    }
                    for row in 0..TILE_ROWS {
                        let start = term * element;
                        // SAFETY: each row of the sliver reaches past the largest term.
                        let values = unsafe { sliver[row].get_unchecked(start..start + element) };
                        let value = match BY_LANE {
                            true => Vector::load_whole(simd, values),
                            false => Vector::splat(simd, values[0].to_f64()),
                        };
                        for sheet in 0..WIDTH {
                            tile[row][sheet] = loaded[sheet].mul_add(value, tile[row][sheet]);
                        }
                    }
                }
                for row in 0..TILE_ROWS {
                    let Some(place) = places.get(row) else { break };
                    for sheet in 0..WIDTH {
                        let sum = &mut sums[sheet * sum_stride + place * A::LANES..];
                        (Vector::load_whole(simd, sum) + tile[row][sheet]).store(sum);
                    }
                }
                first += chain;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::numbers;
    use super::*;
    use crate::cpu::simd::on_every_level;

    fn assert_exact<S: Simd, A: Real>(simd: S, by_lane: bool) {
        let rows: Vec<usize> = (0..17).map(|row| row * 5 % 23).collect();
        let terms: Vec<usize> = (0..2 * RUN + 3).map(|term| term * 7 % 31).collect();
        let places: Vec<usize> = (0..rows.len()).rev().collect();
        let (count, stride) = (7, terms.len() * A::LANES);
        let (values, factors) = (numbers::<A>(53 * A::LANES, 1), numbers::<A>(count * stride, 2));
        let mut sums = numbers::<A>(count * stride, 3);
        let mut expected = sums.clone();
        for (sheet, lane) in (0..count * A::LANES).map(|at| (at / A::LANES, at % A::LANES)) {
            let at = |row: usize| sheet * stride + row * A::LANES + lane;
            for (row, &place) in rows.iter().zip(&places) {
                for (step, term) in terms.iter().enumerate() {
                    let element = if by_lane { (row + term) * A::LANES + lane } else { row + term };
                    expected[at(place)] += values[element] * factors[at(step)];
                }
            }
        }
        Patches { values: &values, rows: &rows, terms: &terms, by_lane }.add_in_tiles(
            simd,
            Sheets { values: &factors, count, stride },
            &mut Sheets { values: &mut sums, count, stride },
            &places,
        );
        assert!(sums == expected, "by lane: {by_lane}");
    }

    #[test]
    fn products_are_exact_for_every_width_of_tile() {
        on_every_level!(|simd| for by_lane in [false, true] {
            assert_exact::<_, f32>(simd, by_lane);
            assert_exact::<_, f64>(simd, by_lane);
        });
    }
}
