//! Rounds some columns of the right operand to words, in the order in which a tile reads them.

use std::ops::Range;

use half::bf16;

use super::rotation::{Extent, NO_EXTENT, ROTATED, rotate_across};
use super::source::{InPlace, Source};
use super::word::{Line, Word};
use crate::cpu::buffer::Scratch;
use crate::cpu::matmul::panels::Rows;
use crate::cpu::simd::{ROUNDING_SHIFT, Simd, Vector, vectorized};

/// The columns of a panel. Each *side* of it is one vector wide.
pub(super) const PANEL_COLUMNS: usize = 32;

/// Sixteen words of each column.
pub(super) type PanelChunk = [[Line; 2]; 16];
/// Rows of a panel in f32.
type Block = [[Line; 2]; ROTATED];

/// Some columns of the right operand, over one run of the depth.
pub(super) struct Panel<'a> {
    pub chunks: &'a [PanelChunk],
    /// How many words of each column are not padding.
    pub words: usize,
    pub columns: usize,
    /// For 8-bit integers: what a unit of each column stands for.
    pub scales: [Line; 2],
}

impl<'a> Panel<'a> {
    /// The columns from `first` on. They overwrite all of `chunks`, which are as many as the run needs.
    pub fn pack(
        word: Word,
        source: Source,
        first: usize,
        run: Range<usize>,
        chunks: &'a mut [PanelChunk],
    ) -> Self {
        let (len, mut scales) = (chunks.len() * word.chunk_len(), [[0.0; 16]; 2]);
        let read = |start: usize, len: usize, to: &mut [[Line; 2]], room: &mut [f32]| {
            let area = [run.start + start..run.start + start + len, first..first + PANEL_COLUMNS];
            source.read(area, to.as_flattened_mut().as_flattened_mut(), room)
        };
        let area = [run.start..run.start + len, first..first + PANEL_COLUMNS];
        let room = &mut Scratch::new(ROTATED * PANEL_COLUMNS);
        match word {
            Word::F32 => {
                for (at, rows) in chunks.as_flattened_mut().chunks_mut(ROTATED).enumerate() {
                    read(at * ROTATED, rows.len(), rows, room);
                }
            }
            Word::Bf16 => match (source.transposed_halves(area.clone()), source.in_place(area)) {
                (Some(rows), _) => transpose_words(rows, chunks, room),
                (_, Some(InPlace::Bf16(rows))) => interleave_rows(rows, chunks),
                (_, Some(InPlace::F32(rows))) => pair_rows(rows, chunks.as_flattened_mut()),
                (None, None) => {
                    let mut scratch = Scratch::new(ROTATED * PANEL_COLUMNS);
                    let block = &mut as_blocks(&mut scratch)[0];
                    for (at, words) in chunks.as_flattened_mut().chunks_mut(ROTATED / 2).enumerate()
                    {
                        read(at * ROTATED, 2 * words.len(), block, room);
                        let (data, len) = (block.as_flattened().as_flattened(), PANEL_COLUMNS);
                        pair_rows(Rows { data, count: ROTATED, len, stride: len }, words);
                    }
                }
            },
            Word::Int8 => {
                let mut scratch = Scratch::new(len * PANEL_COLUMNS);
                let (blocks, mut extents) = (as_blocks(&mut scratch), [NO_EXTENT; 2]);
                for (at, block) in blocks.iter_mut().enumerate() {
                    read(at * ROTATED, ROTATED, block, room);
                    vectorized!(|simd| rotate_columns(simd, block, &mut extents));
                }
                scales = vectorized!(|simd| round_to_bytes(simd, blocks, extents, chunks));
            }
        }
        // A rotation spreads the terms over their padding.
        let words =
            if word == Word::Int8 { len / 4 } else { run.len().div_ceil(word.chunk_len() / 16) };
        Self { chunks, words, columns: PANEL_COLUMNS.min(source.shape()[1] - first), scales }
    }
}

fn as_blocks(values: &mut [f32]) -> &mut [Block] {
    values.as_chunks_mut().0.as_chunks_mut().0.as_chunks_mut().0
}

fn interleave_rows(rows: Rows<bf16>, chunks: &mut [PanelChunk]) {
    vectorized!(|simd| for (step, words) in chunks.as_flattened_mut().iter_mut().enumerate() {
        let [left, right] =
            Vector::of_halves_in_turn(simd, rows.row(2 * step), rows.row(2 * step + 1));
        left.store(&mut words[0]);
        right.store(&mut words[1]);
    })
}

/// Each of `rows` is a column of the panel, whose neighbours are words already.
fn transpose_words(rows: Rows<bf16>, chunks: &mut [PanelChunk], room: &mut [f32]) {
    for (at, chunk) in chunks.iter_mut().enumerate() {
        vectorized!(
            |simd| for (row, words) in room[..16 * PANEL_COLUMNS].chunks_mut(16).enumerate() {
                Vector::of_halves(simd, &rows.row(row).as_chunks().0[at]).store(words);
            }
        );
        let words = Rows { data: room, count: PANEL_COLUMNS, len: 16, stride: 16 };
        words.transpose(chunk.as_flattened_mut().as_flattened_mut(), PANEL_COLUMNS);
    }
}

fn pair_rows(rows: Rows<f32>, words: &mut [[Line; 2]]) {
    vectorized!(|simd| for (step, words) in words.iter_mut().enumerate() {
        let (even, odd) = (rows.row(2 * step), rows.row(2 * step + 1));
        for side in 0..2 {
            let even = Vector::load_whole(simd, &even[16 * side..]);
            even.bf16_pairs(Vector::load_whole(simd, &odd[16 * side..])).store(&mut words[side]);
        }
    })
}

#[inline(always)]
fn rotate_columns<S: Simd>(simd: S, block: &mut Block, extents: &mut [[Line; 2]; 2]) {
    for side in 0..2 {
        let mut extent = Extent::load(simd, &extents[side]);
        macro_rules! rotate_eight {
            ($first:expr, $distance:literal) => {{
                let mut parts = [extent.largest; 8];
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
            extent.include([a, b, c, d]);
            extent.include([e, f, g, h]);
        }
        extent.store(&mut extents[side]);
    }
}

/// Returns the scales, which also undo the factor of the two rotations.
#[inline(always)]
fn round_to_bytes<S: Simd>(
    simd: S,
    blocks: &[Block],
    extents: [[Line; 2]; 2],
    chunks: &mut [PanelChunk],
) -> [Line; 2] {
    let (mut inverses, mut scales) = ([Vector::splat(simd, 0.0); 2], [[0.0; 16]; 2]);
    for side in 0..2 {
        let Extent { largest, poison } = Extent::load(simd, &extents[side]);
        largest.mul_add(1.0 / (127 * ROTATED) as f64, poison).store(&mut scales[side]);
        inverses[side] = 127.0 / largest;
    }
    for (chunk, block) in chunks.iter_mut().zip(blocks) {
        for step in 0..16 {
            for side in 0..2 {
                let mut shifted = [inverses[side]; 4];
                for at in 0..4 {
                    let values = Vector::load_whole(simd, &block[step + 16 * at][side]);
                    shifted[at] = values.mul_add(inverses[side], ROUNDING_SHIFT);
                }
                Vector::of_low_bytes(shifted).store(&mut chunk[step][side]);
            }
        }
    }
    scales
}
