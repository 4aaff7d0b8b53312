//! The order in which the threads take the rows of a space, and where each row lies in a tensor.

use std::ops::Range;

use super::machine::tile_len;
use crate::cpu::{BLOCK, JOB, Real, even_part};
use crate::fuse::space::{Space, Tiling};

/// Rows are numbered with the tiling's inner axis last. A *block* of them goes through all stages while it is in
/// the cache.
pub(super) struct Rows {
    pub tiling: Tiling,
    /// Whether the rows are so short that a block runs as one long row, with tiles that span several.
    pub is_flat: bool,
    pub per_block: usize,
    pieces_per_job: usize,
    row_len: usize,
    /// Gives the chunk that a row is.
    chunks: Offsets,
}

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub first: usize,
    pub rows: usize,
    pub width: usize,
    /// Along the inner axis.
    pub piece: usize,
}

impl Rows {
    pub fn new<A: Real>(space: &Space, results: &[&[usize]]) -> Self {
        let row_len = space.row_len();
        let width = match space.reduces || row_len < 2 * BLOCK {
            true => row_len,
            false => even_part(row_len, 2 * BLOCK).next_multiple_of(tile_len::<A>()),
        };
        // Large tensors have large jobs, since each job sets up its own working room.
        let job = (space.dims.iter().product::<usize>() / 64).clamp(JOB, 8 * JOB);
        let tiling = Tiling::new(space, results, width, [job / width.max(1); 2]);
        let mut chunk_strides = vec![0; tiling.axes.len()];
        chunk_strides[tiling.axes.len() - 1] = 1;
        let is_flat = width < 2 * tile_len::<A>();
        // A flat block has more copies to keep in the cache.
        let block = if is_flat { BLOCK } else { 2 * BLOCK };
        Self {
            is_flat,
            per_block: if tiling.chunks() > 1 { 1 } else { (block / width.max(2)).max(1) },
            pieces_per_job: (job / (tiling.piece_len * width.max(1))).max(1),
            row_len,
            chunks: Offsets::new(&tiling, &chunk_strides),
            tiling,
        }
    }

    /// The rows of each job: whole pieces, so that no two jobs add into the same sums.
    pub fn jobs(&self) -> Vec<Range<usize>> {
        let Tiling { piece_len, inner, ref axes, .. } = self.tiling;
        let (pieces, count) = (self.tiling.pieces(), self.tiling.piece_count());
        let first_row = |piece: usize| piece / pieces * axes[inner] + piece % pieces * piece_len;
        let job =
            |first: usize| first_row(first)..first_row(count.min(first + self.pieces_per_job));
        (0..count).step_by(self.pieces_per_job).map(job).collect()
    }

    /// The first block of `rows`. It stays within a piece, unless it is flat and each piece is a whole axis.
    pub fn block(&self, rows: Range<usize>) -> Block {
        let Tiling { piece_len, inner, width, ref axes, .. } = self.tiling;
        let (along, mut count) = (rows.start % axes[inner], rows.len().min(self.per_block));
        if !self.is_flat || piece_len < axes[inner] {
            count = count.min(piece_len - along % piece_len).min(axes[inner] - along);
        }
        let width = width.min(self.row_len - self.chunks.run(rows.start, 1).offset * width);
        Block { first: rows.start, rows: count, width, piece: along / piece_len }
    }
}

/// Where each row begins in the row-major order of one tensor.
pub(super) struct Offsets {
    /// The length and the stride of each axis, from the innermost on. There is at least one.
    axes: Vec<(usize, usize)>,
}

/// Rows that start `stride` apart.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Run {
    pub offset: usize,
    pub stride: usize,
    pub rows: usize,
}

impl Offsets {
    /// `strides` has one for each axis of the tiling.
    pub fn new(tiling: &Tiling, strides: &[usize]) -> Self {
        let others =
            (0..strides.len()).rev().filter(|&axis| axis != tiling.inner && tiling.axes[axis] > 1);
        let mut axes = vec![(tiling.axes[tiling.inner], strides[tiling.inner])];
        for axis in others {
            match axes.last_mut() {
                Some((len, stride)) if *len * *stride == strides[axis] => *len *= tiling.axes[axis],
                _ => axes.push((tiling.axes[axis], strides[axis])),
            }
        }
        Self { axes }
    }

    /// Whether each row of this length follows the one before.
    pub fn are_dense(&self, width: usize) -> bool {
        matches!(self.axes[..], [(len, stride)] if len == 1 || stride == width)
    }

    /// The rows from `first` on that are evenly spaced, but at most `most`.
    pub fn run(&self, first: usize, most: usize) -> Run {
        let (inner_len, stride) = self.axes[0];
        if first < inner_len {
            return Run { offset: first * stride, stride, rows: most.min(inner_len - first) };
        }
        let (mut offset, mut rest) = (0, first);
        for &(len, stride) in &self.axes {
            offset += rest % len * stride;
            rest /= len;
        }
        Run { offset, stride, rows: most.min(inner_len - first % inner_len) }
    }

    /// The runs that make up a block, each with the number of the block's rows before it.
    pub fn runs(&self, block: Block) -> impl Iterator<Item = (usize, Run)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let run =
                (done < block.rows).then(|| self.run(block.first + done, block.rows - done))?;
            done += run.rows;
            Some((done - run.rows, run))
        })
    }
}
