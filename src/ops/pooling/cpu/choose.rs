//! Finds the winners. A vector holds neighbouring windows of one row, and the scores are laid out so
//! that any one tap of those windows is a single load.

use std::ops::Range;

use super::Selection;
use crate::cpu::{Mask, Real, Simd, Vector};

/// Lanes count places from here, where an f32 has its units in its lowest bit.
pub(super) const PLACE_BASE: f64 = (1 << 23) as f64;

/// One column of the kernel.
struct Tap<A> {
    column: A,
    /// Where it lies for the first window of the first row. In the padding, this wraps around.
    offset: usize,
    /// The windows of a row in which it is not padding.
    windows: Range<usize>,
}

/// What is the same for every block of planes.
pub(super) struct Chooser<'a, A> {
    op: &'a Selection,
    /// Scores come in phases: the columns 0, stride, 2 stride, ... of each row, then 1, stride + 1, ...
    row_len: usize,
    phase_len: usize,
    taps: Vec<Tap<A>>,
    /// For each column of windows, its first tap that is not padding.
    first_taps: Vec<A>,
    /// For each row of windows.
    row_taps: Vec<Range<usize>>,
}

/// The best score of each window and its place there, and a vector's worth of room after them.
#[derive(Default)]
pub(super) struct Choices<A> {
    pub scores: Vec<A>,
    pub places: Vec<A>,
}

impl<'a, A: Real> Chooser<'a, A> {
    pub fn new(op: &'a Selection) -> Self {
        let (rows, columns) = (op.rows, op.columns);
        let row_len = columns.size.div_ceil(columns.stride);
        let phase_len = op.sets_per_block() * rows.size * row_len;
        let tap = |column: usize| {
            let windows = columns.outputs_with(column);
            let position =
                (!windows.is_empty()).then(|| columns.position(windows.start, column))?;
            let offset = position % columns.stride * phase_len + position / columns.stride;
            let offset = (A::LANES + offset).wrapping_sub(windows.start);
            Some(Tap { column: A::from_f64(column as f64), offset, windows })
        };
        let first_tap = |output| A::from_f64(columns.taps(output).start as f64);
        Self {
            op,
            row_len,
            phase_len,
            taps: (0..columns.kernel).filter_map(tap).collect(),
            first_taps: (0..columns.outputs.next_multiple_of(A::LANES)).map(first_tap).collect(),
            row_taps: (0..rows.outputs).map(|row| rows.taps(row)).collect(),
        }
    }

    /// Lays out the scores of some planes, with a vector's worth of guard at each end.
    #[inline(always)]
    pub fn arrange(&self, planes: &[A], scores: &mut Vec<A>, score: impl Fn(A) -> A) {
        let (size, stride) = (self.op.columns.size, self.op.columns.stride);
        scores.resize(stride.min(size) * self.phase_len + 2 * A::LANES, A::default());
        let scores = &mut scores[A::LANES..];
        if stride == 1 {
            scores.iter_mut().zip(planes).for_each(|(to, &x)| *to = score(x));
        } else if stride == 2 && size.is_multiple_of(2) {
            let (even, odd) = scores.split_at_mut(self.phase_len);
            for ((even, odd), &[a, b]) in even.iter_mut().zip(odd).zip(planes.as_chunks().0) {
                (*even, *odd) = (score(a), score(b));
            }
        } else {
            for (phase, scores) in
                scores.chunks_mut(self.phase_len).take(stride.min(size)).enumerate()
            {
                for (row, scores) in planes.chunks_exact(size).zip(scores.chunks_mut(self.row_len))
                {
                    let row = row[phase..].iter().step_by(stride);
                    scores.iter_mut().zip(row).for_each(|(to, &x)| *to = score(x));
                }
            }
        }
    }

    #[inline(always)]
    pub fn choose<S: Simd>(&self, simd: S, planes: usize, scores: &[A], chosen: &mut Choices<A>) {
        let (rows, columns) = (self.op.rows, self.op.columns);
        let len = planes * self.op.output_plane() + A::LANES;
        chosen.scores.resize(len, A::default());
        chosen.places.resize(len, A::default());
        let place_of = |row: usize| PLACE_BASE + (row * columns.kernel) as i64 as f64;
        for plane in 0..planes {
            for (y, row_taps) in self.row_taps.iter().enumerate() {
                let output = (plane * rows.outputs + y) * columns.outputs;
                for (vector, first_taps) in self.first_taps.chunks_exact(A::LANES).enumerate() {
                    let (first, end) =
                        (vector * A::LANES, columns.outputs.min((vector + 1) * A::LANES));
                    // The first position wins unless something beats it.
                    let mut best = Vector::<S, A>::splat(simd, f64::NEG_INFINITY);
                    let mut place = Vector::load_whole(simd, first_taps) + place_of(row_taps.start);
                    for row in row_taps.clone() {
                        let start =
                            (plane * rows.size + rows.position(y, row)) * self.row_len + first;
                        let row_place = Vector::splat(simd, place_of(row));
                        for tap in &self.taps {
                            let (from, to) =
                                (tap.windows.start.max(first), tap.windows.end.min(end));
                            if from >= to {
                                continue;
                            }
                            let mut score =
                                Vector::load_whole(simd, &scores[start.wrapping_add(tap.offset)..]);
                            if to - from < end - first {
                                let lanes = (1 << (to - first)) - (1 << (from - first));
                                score =
                                    Mask::from_bits(simd, lanes).select(score, f64::NEG_INFINITY);
                            }
                            // Not `score > best`: a NaN wins too, unless the best is one already.
                            let wins = !score.le(best) & best.eq(best);
                            best = wins.select(score, best);
                            place = wins.select(row_place + tap.column.to_f64(), place);
                        }
                    }
                    // Lanes past the end of the row are overwritten by the next.
                    best.store(&mut chosen.scores[output + first..]);
                    place.store(&mut chosen.places[output + first..]);
                }
            }
        }
    }
}
