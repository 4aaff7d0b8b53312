//! The product under every convolution, whose left operand is read where it lies.
//!
//! The right operand and the result are *sheets*: matrices whose rows are one vector each.

use super::dot::{Dot, Plain};
use super::pairs::{Pairs, with_pairs, zip};
use super::tile::TILE_ROWS;
use crate::cpu::buffer::Scratch;
use crate::cpu::simd::{Real, Simd, Vector, has_wide_tiles, vectorized};
use crate::cpu::{even_part, pitch_for};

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

impl<A: Real> Sheets<&[A]> {
    /// New sheets with a row for each of `steps`: that row, or words of it and the next.
    fn gather(self, steps: &[usize], makes_words: bool) -> Sheets<Scratch<A>> {
        let stride = pitch_for::<A>(steps.len()) * A::LANES;
        let mut values = Scratch::new(self.count * stride);
        if const { A::IS_SINGLE } {
            vectorized!(|simd| for (sheet, rows) in values.chunks_mut(stride).enumerate() {
                for (step, to) in steps.iter().zip(rows.chunks_exact_mut(A::LANES)) {
                    let from = &self.values[sheet * self.stride + step * A::LANES..];
                    let row = Vector::load_whole(simd, from);
                    match makes_words {
                        true => {
                            row.bf16_pairs(Vector::load_whole(simd, &from[A::LANES..])).store(to)
                        }
                        false => row.store(to),
                    }
                }
            })
        } else {
            unreachable!("only f32 is gathered")
        }
        Sheets { values, count: self.count, stride }
    }
}

impl<A: Real> Sheets<Scratch<A>> {
    fn borrowed(&self) -> Sheets<&[A]> {
        Sheets { values: &self.values, count: self.count, stride: self.stride }
    }
}

impl<A: Real> Patches<'_, A> {
    /// Multiplies by each sheet of `factors`, and adds row i of that to row `places[i]` of the same
    /// sheet of `sums`.
    pub fn add_times(self, factors: Sheets<&[A]>, mut sums: Sheets<&mut [A]>, places: &[usize]) {
        vectorized!(|simd| self.add_in_tiles(simd, Plain, factors, &mut sums, places))
    }

    /// The same if both operands are words of two bf16.
    pub fn add_times_of_words(
        self,
        pairs: Pairs,
        factors: Sheets<&[A]>,
        mut sums: Sheets<&mut [A]>,
        places: &[usize],
    ) {
        with_pairs!(pairs, A, |simd, dot| self.add_in_tiles(simd, dot, factors, &mut sums, places))
    }

    /// Like [`add_times`](Self::add_times), in `pairs` where that pays. A term shares a word with the next, if their
    /// values lie as far apart as those of the first two. The rest stay in f32.
    pub fn add_times_of_neighbours(
        self,
        pairs: Option<Pairs>,
        factors: Sheets<&[A]>,
        sums: Sheets<&mut [A]>,
        places: &[usize],
    ) {
        // Each word that is made must serve many products.
        let pays = !self.by_lane && self.rows.len() >= 32 && factors.count >= 2;
        let shift = self.terms.get(1).and_then(|next| next.checked_sub(self.terms[0]));
        let (Some(pairs), Some(shift), true) = (pairs, shift, pays) else {
            return self.add_times(factors, sums, places);
        };
        let [paired, alone] = self.partners(shift);
        let offsets =
            |steps: &[usize]| steps.iter().map(|&step| self.terms[step]).collect::<Vec<_>>();

        let mut words = Scratch::new(self.values.len().next_multiple_of(A::LANES));
        zip(self.values, &self.values[shift..], &mut words);
        Patches { values: &words, terms: &offsets(&paired), ..self }.add_times_of_words(
            pairs,
            factors.gather(&paired, true).borrowed(),
            Sheets { values: &mut *sums.values, count: sums.count, stride: sums.stride },
            places,
        );
        if !alone.is_empty() {
            let rows = factors.gather(&alone, false);
            Patches { terms: &offsets(&alone), ..self }.add_times(rows.borrowed(), sums, places);
        }
    }

    /// The places in the list of the terms that come first in a word, and of those that are in none.
    fn partners(self, shift: usize) -> [Vec<usize>; 2] {
        let (mut paired, mut alone, mut step) = (Vec::new(), Vec::new(), 0);
        while step < self.terms.len() {
            if self.terms.get(step + 1) == Some(&(self.terms[step] + shift)) {
                paired.push(step);
                step += 2;
            } else {
                alone.push(step);
                step += 1;
            }
        }
        [paired, alone]
    }

    #[inline(always)]
    fn add_in_tiles<S: Simd>(
        self,
        simd: S,
        dot: impl Dot,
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
                    part.add_run::<S, 1, true>(simd, dot, factors, sums, places, chain)
                } else if const { !has_wide_tiles::<S>() } || width == 1 {
                    part.add_run::<S, 1, false>(simd, dot, factors, sums, places, chain)
                } else if width == 2 {
                    part.add_run::<S, 2, false>(simd, dot, factors, sums, places, chain)
                } else {
                    part.add_run::<S, 4, false>(simd, dot, factors, sums, places, chain)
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
        dot: impl Dot,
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
                            false => Vector::repeat(simd, values[0]),
                        };
                        for sheet in 0..WIDTH {
                            tile[row][sheet] = dot.add(tile[row][sheet], [loaded[sheet], value]);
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
    use super::super::tests::{every_kind_of_pairs, numbers};
    use super::*;
    use crate::cpu::simd::on_every_level;

    type Multiply<'m, A> = &'m dyn Fn(Patches<A>, Sheets<&[A]>, Sheets<&mut [A]>, &[usize]);

    fn assert_exact<A: Real>(by_lane: bool, multiply: Multiply<A>) {
        let rows: Vec<usize> = (0..35).map(|row| row * 5 % 23).collect();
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
        multiply(
            Patches { values: &values, rows: &rows, terms: &terms, by_lane },
            Sheets { values: &factors, count, stride },
            Sheets { values: &mut sums, count, stride },
            &places,
        );
        assert!(sums == expected, "by lane: {by_lane}");
    }

    fn assert_exact_with<S: Simd, A: Real>(simd: S, by_lane: bool) {
        assert_exact::<A>(by_lane, &|patches, factors, mut sums, places| {
            patches.add_in_tiles(simd, Plain, factors, &mut sums, places)
        });
    }

    #[test]
    fn products_are_exact_for_every_width_of_tile() {
        on_every_level!(|simd| for by_lane in [false, true] {
            assert_exact_with::<_, f32>(simd, by_lane);
            assert_exact_with::<_, f64>(simd, by_lane);
        });
    }

    #[test]
    fn products_in_pairs_count_each_term_once() {
        for pairs in every_kind_of_pairs() {
            assert_exact::<f32>(false, &|patches, factors, sums, places| {
                let [paired, alone] = patches.partners(patches.terms[1]);
                assert!(paired.len() > 50 && !alone.is_empty());
                patches.add_times_of_neighbours(Some(pairs), factors, sums, places)
            });
        }
    }
}
