//! The tensors that a kernel reads and writes. Where the interpreter cannot reach one in place, each block is
//! copied to or from working room.

use super::rows::{Block, Offsets, Run};
use crate::cpu::{Real, Scattered, Strided};

pub(super) struct Reading<'a, A> {
    pub values: Values<'a, A>,
    pub offsets: Offsets,
    pub is_wide: bool,
}

pub(super) enum Values<'a, A> {
    InPlace(&'a [A]),
    /// In the memory of this result, which replaces them.
    UnderResult(usize),
    Copied(&'a Strided<'a>),
}

pub(super) struct Writing<'a> {
    pub output: Scattered<'a>,
    pub offsets: Offsets,
    pub is_wide: bool,
    pub is_in_place: bool,
    /// If the rows of a piece are added up: how far apart the pieces' sums lie.
    pub piece_stride: Option<usize>,
}

/// Fills `room` with rows of `width` values that start `pitch` apart.
pub(super) fn gather<A: Real>(
    values: &Strided,
    run: Run,
    [width, pitch]: [usize; 2],
    room: &mut [A],
) {
    if run.stride == width && pitch == width {
        return values.read(run.offset, &mut room[..run.rows * width]);
    }
    if run.stride > 0 {
        for row in 0..run.rows {
            values.read(run.offset + row * run.stride, &mut room[row * pitch..][..width]);
        }
        return;
    }
    values.read(run.offset, &mut room[..width]);
    let mut done = 1;
    while done < run.rows {
        let more = done.min(run.rows - done);
        room.copy_within(..more * pitch, done * pitch);
        done += more;
    }
}

impl Writing<'_> {
    pub fn start_of(&self, block: Block) -> usize {
        self.piece_stride.unwrap_or(0) * block.piece
    }

    /// Writes a block from `room`, where its rows of `width` values start `pitch` apart.
    ///
    /// # Safety
    /// No other thread uses this block's part of the output.
    pub unsafe fn scatter<A: Real>(&self, block: Block, [width, pitch]: [usize; 2], room: &[A]) {
        for (before, run) in self.offsets.runs(block) {
            let (start, room) = (self.start_of(block) + run.offset, &room[before * pitch..]);
            // SAFETY: the caller's promise, and sums start as zeros.
            unsafe {
                if self.piece_stride.is_some() {
                    for row in 0..run.rows {
                        let first = self.output.in_place::<A>(start + row * run.stride, width);
                        let sums = std::slice::from_raw_parts_mut(first, width);
                        sums.iter_mut()
                            .zip(&room[row * pitch..])
                            .for_each(|(sum, &term)| *sum += term);
                    }
                } else if run.stride == width && pitch == width {
                    self.output.write(start, &room[..run.rows * width]);
                } else {
                    for row in 0..run.rows {
                        self.output.write(start + row * run.stride, &room[row * pitch..][..width]);
                    }
                }
            }
        }
    }
}
