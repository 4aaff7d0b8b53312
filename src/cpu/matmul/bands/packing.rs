//! Rounds parts of the operands to words, in the order in which a tile reads them.
//!
//! A *chunk* is 16 words of depth. Word `i` of it holds the terms `i`, `i + 16`, and so on, of that chunk.
#![expect(clippy::needless_range_loop, reason = "closures would not inherit the target features")]

use std::ops::Range;

use super::format::Word;
use super::rotation::{ROTATED, rotate_across, rotate_along};
use super::source::Source;
use crate::cpu::buffer::Scratch;
use crate::cpu::simd::{ROUNDING_SHIFT, Simd, Vector, vectorized};

/// The rows of a band: those of two of AMX's tiles, and a multiple of any other tile's.
pub(super) const BAND_ROWS: usize = 24;
/// The columns of a panel.
pub(super) const PANEL_COLUMNS: usize = 32;
/// Keeps the inverse of a scale finite.
const SMALLEST_RANGE: f64 = 1e-35;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Line(pub [f32; 16]);

/// Some rows of the left operand, over one run of the depth.
#[derive(Default)]
pub(super) struct Band {
    /// Each has a line for each row.
    pub chunks: Vec<[Line; BAND_ROWS]>,
    /// For 8-bit integers: what a unit of each row stands for, and the sum of its integers.
    pub scales: [f32; BAND_ROWS],
    pub sums: [i32; BAND_ROWS],
    pub rows: usize,
}

/// Some columns of the right operand, over the same run.
#[derive(Default)]
pub(super) struct Panel {
    /// Each has two lines for each word of depth.
    pub chunks: Vec<[[Line; 2]; 16]>,
    pub scales: [Line; 2],
    pub columns: usize,
}

impl Band {
    /// Takes the rows from `first` on.
    pub fn fill(&mut self, word: Word, source: Source, first: usize, run: Range<usize>) {
        let len = run.len().next_multiple_of(word.chunk_len());
        self.rows = BAND_ROWS.min(source.shape()[0] - first);
        self.chunks.resize(len / word.chunk_len(), Default::default());
        // One row stays in the L1 cache, but a transposition takes whole squares.
        let height = if source.is_transposed() { 16 } else { 1 };
        let mut scratch = Scratch::new(2 * height * len);
        let (values, room) = scratch.split_at_mut(height * len);
        for top in (0..self.rows).step_by(height) {
            source.read(
                [first + top..first + top + height, run.start..run.start + len],
                values,
                room,
            );
            for (row, values) in (top..self.rows).zip(values.chunks_exact_mut(len)) {
                vectorized!(|simd| self.set_row(simd, word, row, values));
            }
        }
    }

    #[inline(always)]
    fn set_row<S: Simd>(&mut self, simd: S, word: Word, row: usize, values: &mut [f32]) {
        match word {
            Word::F32 => {
                for (chunk, values) in self.chunks.iter_mut().zip(values.as_chunks().0) {
                    chunk[row].0 = *values;
                }
            }
            Word::Bf16 => {
                for (chunk, values) in self.chunks.iter_mut().zip(values.as_chunks::<32>().0) {
                    let (low, high) =
                        (Vector::load_whole(simd, values), Vector::load_whole(simd, &values[16..]));
                    low.bf16_pairs(high).store(&mut chunk[row].0);
                }
            }
            Word::Int8 => self.set_row_of_bytes(simd, row, values.as_chunks_mut().0),
        }
    }

    #[inline(always)]
    fn set_row_of_bytes<S: Simd>(&mut self, simd: S, row: usize, values: &mut [[f32; ROTATED]]) {
        let mut range = Range8::new(simd);
        for values in values.iter_mut() {
            let parts = rotate_along(simd, values);
            range.include(parts);
            for at in 0..4 {
                parts[at].store(&mut values[16 * at..]);
            }
        }
        let largest = range.largest.largest();
        let (inverse, mut sum) = (127.0 / largest, Vector::splat(simd, 0.0));
        for (chunk, values) in self.chunks.iter_mut().zip(values) {
            let mut shifted = [sum; 4];
            for at in 0..4 {
                shifted[at] =
                    Vector::load_whole(simd, &values[16 * at..]).mul_add(inverse, ROUNDING_SHIFT);
            }
            let pairs = [0, 2].map(
                #[inline(always)]
                |at| (shifted[at] - ROUNDING_SHIFT) + (shifted[at + 1] - ROUNDING_SHIFT),
            );
            sum = sum + (pairs[0] + pairs[1]);
            Vector::of_low_bytes(shifted).store(&mut chunk[row].0);
        }
        self.scales[row] = (largest / 127.0 + range.poison.total()) as f32;
        self.sums[row] = sum.total() as i32;
    }
}

/// The largest size in each lane, which the integers must reach.
struct Range8<S: Simd> {
    largest: Vector<S, f32>,
    /// NaN if a value was not finite, and otherwise zero. As part of a scale, it reaches the product.
    poison: Vector<S, f32>,
}

impl<S: Simd> Range8<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self { largest: Vector::splat(simd, SMALLEST_RANGE), poison: Vector::splat(simd, 0.0) }
    }

    /// Takes rotated values, in which one that was not finite has spread to all.
    #[inline(always)]
    fn include(&mut self, [a, b, c, d]: [Vector<S, f32>; 4]) {
        let largest = a.abs().max(b.abs()).max(c.abs().max(d.abs()));
        self.largest = self.largest.max(largest);
        self.poison = (a + largest).mul_add(0.0, self.poison);
    }
}

impl Panel {
    /// Takes the columns from `first` on.
    pub fn fill(&mut self, word: Word, source: Source, first: usize, run: Range<usize>) {
        const BLOCK: usize = ROTATED * PANEL_COLUMNS;
        let (len, columns) =
            (run.len().next_multiple_of(word.chunk_len()), first..first + PANEL_COLUMNS);
        self.columns = PANEL_COLUMNS.min(source.shape()[1] - first);
        self.chunks.resize(len / word.chunk_len(), Default::default());
        // Integers are made in a second pass, once their scales are known.
        let kept = if word == Word::Int8 { len / ROTATED } else { 1 };
        let mut scratch = Scratch::new((1 + kept) * BLOCK);
        let (room, blocks) = scratch.split_at_mut(BLOCK);
        let blocks =
            blocks.as_chunks_mut::<16>().0.as_chunks_mut::<2>().0.as_chunks_mut::<ROTATED>().0;
        let mut ranges =
            [Line([SMALLEST_RANGE as f32; 16]), Line::default()].map(|start| [start; 2]);
        for (at, chunks) in self.chunks.chunks_mut(ROTATED / word.chunk_len()).enumerate() {
            let (start, block) = (run.start + at * ROTATED, &mut blocks[at % kept]);
            let rows = start..start + chunks.len() * word.chunk_len();
            source.prefetch([rows.clone(), columns.end..columns.end + PANEL_COLUMNS]);
            source.read([rows, columns.clone()], block.as_flattened_mut().as_flattened_mut(), room);
            vectorized!(|simd| match word {
                Word::F32 => {
                    for (lines, values) in chunks.as_flattened_mut().iter_mut().zip(&*block) {
                        *lines = [Line(values[0]), Line(values[1])];
                    }
                }
                Word::Bf16 => pair_rows(simd, block, chunks),
                Word::Int8 => rotate_rows(simd, block, &mut ranges),
            });
        }
        if word == Word::Int8 {
            vectorized!(|simd| self.set_bytes(simd, blocks, ranges));
        }
    }

    #[inline(always)]
    fn set_bytes<S: Simd>(&mut self, simd: S, blocks: &[Block], [largest, poison]: [[Line; 2]; 2]) {
        let mut inverses = [Vector::splat(simd, 0.0); 2];
        for side in 0..2 {
            let largest = Vector::load_whole(simd, &largest[side].0);
            let scales = largest
                .mul_add(1.0 / (127 * ROTATED) as f64, Vector::load_whole(simd, &poison[side].0));
            scales.store(&mut self.scales[side].0);
            inverses[side] = 127.0 / largest;
        }
        for (chunk, block) in self.chunks.iter_mut().zip(blocks) {
            for step in 0..16 {
                for side in 0..2 {
                    let mut shifted = [inverses[side]; 4];
                    for at in 0..4 {
                        let values = Vector::load_whole(simd, &block[step + 16 * at][side]);
                        shifted[at] = values.mul_add(inverses[side], ROUNDING_SHIFT);
                    }
                    Vector::of_low_bytes(shifted).store(&mut chunk[step][side].0);
                }
            }
        }
    }
}

/// Rows of a panel in f32.
type Block = [[[f32; 16]; 2]; ROTATED];

#[inline(always)]
fn pair_rows<S: Simd>(simd: S, block: &Block, chunks: &mut [[[Line; 2]; 16]]) {
    for (chunk, rows) in chunks.iter_mut().zip(block.as_chunks::<32>().0) {
        for step in 0..16 {
            for side in 0..2 {
                let (low, high) = (
                    Vector::load_whole(simd, &rows[step][side]),
                    Vector::load_whole(simd, &rows[step + 16][side]),
                );
                low.bf16_pairs(high).store(&mut chunk[step][side].0);
            }
        }
    }
}

/// Rotates each column, and adds it to the largest sizes and the poisons of the two sides.
#[inline(always)]
fn rotate_rows<S: Simd>(simd: S, block: &mut Block, [largest, poison]: &mut [[Line; 2]; 2]) {
    for side in 0..2 {
        let mut range = Range8 {
            largest: Vector::load_whole(simd, &largest[side].0),
            poison: Vector::load_whole(simd, &poison[side].0),
        };
        macro_rules! rotate_eight {
            ($first:expr, $distance:literal) => {{
                let mut parts = [range.largest; 8];
                for at in 0..8 {
                    parts[at] = Vector::load_whole(simd, &block[$first + at * $distance][side]);
                }
                parts = rotate_across(parts);
                for at in 0..8 {
                    parts[at].store(&mut block[$first + at * $distance][side]);
                }
                parts
            }};
        }
        for eighth in 0..8 {
            rotate_eight!(8 * eighth, 1);
        }
        for first in 0..8 {
            let [a, b, c, d, e, f, g, h] = rotate_eight!(first, 8);
            range.include([a, b, c, d]);
            range.include([e, f, g, h]);
        }
        range.largest.store(&mut largest[side].0);
        range.poison.store(&mut poison[side].0);
    }
}
