//! Rounds some rows of the left operand to words, in the order in which a tile reads them.

use std::ops::Range;

use half::bf16;

use super::rotation::{Extent, NO_EXTENT, ROTATED, rotate_along};
use super::source::{InPlace, Source};
use super::word::{Line, Word};
use crate::cpu::buffer::Scratch;
use crate::cpu::matmul::panels::Rows;
use crate::cpu::simd::{ROUNDING_SHIFT, Simd, Stored, Vector, vectorized};

/// The rows of a band: those of two of AMX's registers, and a multiple of any other tile's.
pub(super) const BAND_ROWS: usize = 24;
/// How many rows ahead the packing prefetches.
const AHEAD: usize = 2;

/// Sixteen words of each row.
pub(super) type BandChunk = [Line; BAND_ROWS];

/// The sums of a band and a panel.
pub(super) type Totals = [[Line; 2]; BAND_ROWS];

/// Some rows of the left operand, over one run of the depth.
pub(super) struct Band<'a> {
    pub chunks: &'a mut [BandChunk],
    pub rows: usize,
    /// For 8-bit integers: what a unit of each row stands for, and the sum of its integers.
    pub scales: [f32; BAND_ROWS],
    pub sums: [i32; BAND_ROWS],
}

/// A type whose neighbouring values make words of bf16.
trait Paired: Stored<Real = f32> {
    fn pairs<S: Simd>(simd: S, values: &[Self; 32]) -> Vector<S, f32>;
}

impl Paired for f32 {
    #[inline(always)]
    fn pairs<S: Simd>(simd: S, values: &[Self; 32]) -> Vector<S, f32> {
        let [even, odd] = Self::load(simd, values).deinterleave(Self::load(simd, &values[16..]));
        even.bf16_pairs(odd)
    }
}

impl Paired for bf16 {
    #[inline(always)]
    fn pairs<S: Simd>(simd: S, values: &[Self; 32]) -> Vector<S, f32> {
        Vector::of_halves(simd, values)
    }
}

impl<'a> Band<'a> {
    /// The rows from `first` on. They overwrite all of `chunks`, which are as many as the run needs.
    pub fn pack(
        word: Word,
        source: Source,
        first: usize,
        run: Range<usize>,
        chunks: &'a mut [BandChunk],
    ) -> Self {
        let (rows, len) =
            (BAND_ROWS.min(source.shape()[0] - first), chunks.len() * word.chunk_len());
        chunks.iter_mut().for_each(|chunk| chunk[rows..].fill([0.0; 16]));
        let mut band = Self { chunks, rows, scales: [0.0; BAND_ROWS], sums: [0; BAND_ROWS] };
        let terms = run.start..run.start + len;
        match source.in_place([first..first + rows, terms.clone()]) {
            Some(InPlace::F32(values)) => band.set_rows(word, 0, values),
            Some(InPlace::Bf16(values)) => band.set_rows(word, 0, values),
            None => {
                // A transposition takes whole squares.
                let mut scratch = Scratch::new(2 * 16 * len);
                let (values, room) = scratch.split_at_mut(16 * len);
                for top in (0..rows).step_by(16) {
                    source.read([first + top..first + top + 16, terms.clone()], values, room);
                    band.set_rows(
                        word,
                        top,
                        Rows { data: values, count: 16.min(rows - top), len, stride: len },
                    );
                }
            }
        }
        band
    }

    fn set_rows<T: Paired>(&mut self, word: Word, top: usize, rows: Rows<T>) {
        let mut rotated = Scratch::new(if word == Word::Int8 { rows.len } else { 0 });
        vectorized!(|simd| for at in 0..rows.count {
            let (row, values) = (top + at, rows.row(at));
            rows.prefetch_row(at + AHEAD);
            match word {
                Word::F32 => {
                    for (chunk, values) in self.chunks.iter_mut().zip(values.as_chunks::<16>().0) {
                        T::load(simd, values).store(&mut chunk[row]);
                    }
                }
                Word::Bf16 => {
                    for (chunk, values) in self.chunks.iter_mut().zip(values.as_chunks().0) {
                        T::pairs(simd, values).store(&mut chunk[row]);
                    }
                }
                Word::Int8 => {
                    self.set_bytes(simd, row, values.as_chunks().0, rotated.as_chunks_mut().0)
                }
            }
        })
    }

    /// Word `i` of a chunk gets its terms `i`, `i + 16`, `i + 32` and `i + 48`.
    #[inline(always)]
    fn set_bytes<S: Simd, T: Paired>(
        &mut self,
        simd: S,
        row: usize,
        values: &[[T; ROTATED]],
        rotated: &mut [[f32; ROTATED]],
    ) {
        let mut extent = Extent::load(simd, &NO_EXTENT);
        for (values, rotated) in values.iter().zip(&mut *rotated) {
            let parts = rotate_along(simd, values);
            extent.include(parts);
            for at in 0..4 {
                parts[at].store(&mut rotated[16 * at..]);
            }
        }
        let largest = extent.largest.largest();
        let (inverse, mut sum) = (Vector::splat(simd, 127.0 / largest), Vector::splat(simd, 0.0));
        for (chunk, rotated) in self.chunks.iter_mut().zip(rotated) {
            let mut shifted = [sum; 4];
            for at in 0..4 {
                shifted[at] = f32::load(simd, &rotated[16 * at..]).mul_add(inverse, ROUNDING_SHIFT);
                sum = sum.add_integers(shifted[at]);
            }
            Vector::of_low_bytes(shifted).store(&mut chunk[row]);
        }
        let shifts = (ROUNDING_SHIFT as f32)
            .to_bits()
            .cast_signed()
            .wrapping_mul((values.len() * ROTATED) as i32);
        self.sums[row] = sum.integer_total().wrapping_sub(shifts);
        self.scales[row] = (largest / 127.0 + extent.poison.total()) as f32;
    }
}
