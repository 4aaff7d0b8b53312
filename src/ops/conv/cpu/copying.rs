//! What a stage copies of each channel: many short pieces, which are read and converted a long span at a time.

use std::ops::Range;

use crate::cpu::BLOCK;

/// The most values that are read in vain between two that are copied.
const MAX_GAP: usize = 16;

/// `len` values of the source, a step apart, that lie side by side in the copy.
pub(super) struct Piece {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

/// At most a [`BLOCK`] of the source.
pub(super) struct Span {
    pub from: usize,
    pub len: usize,
    pieces: Range<usize>,
}

pub(super) struct Copying {
    step: usize,
    spans: Vec<Span>,
    /// Each counts from the start of its span.
    pieces: Vec<Piece>,
}

impl Copying {
    pub fn new(step: usize) -> Self {
        Self { step, spans: Vec::new(), pieces: Vec::new() }
    }

    /// Longer pieces are cut.
    pub fn longest_piece(step: usize) -> usize {
        if step > MAX_GAP { 1 } else { BLOCK / step }
    }

    pub fn add(&mut self, piece: Piece) {
        let longest = Self::longest_piece(self.step);
        for first in (0..piece.len).step_by(longest) {
            let (from, len) = (piece.from + first * self.step, longest.min(piece.len - first));
            let (end, count) = (from + (len - 1) * self.step + 1, self.pieces.len());
            let takes_it = |span: &Span| {
                (span.from..=span.from + span.len + MAX_GAP).contains(&from)
                    && end - span.from <= BLOCK
            };
            if !self.spans.last().is_some_and(takes_it) {
                self.spans.push(Span { from, len: 0, pieces: count..count });
            }
            let span = self.spans.last_mut().expect("there is one by now");
            (span.len, span.pieces.end) = (span.len.max(end - span.from), count + 1);
            self.pieces.push(Piece { from: from - span.from, to: piece.to + first, len });
        }
    }

    /// How many values are copied.
    pub fn len(&self) -> usize {
        self.pieces.iter().map(|piece| piece.len).sum()
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// Copies the pieces of `span` from its `values`.
    pub fn place<A: Copy>(&self, span: &Span, values: &[A], copy: &mut [A]) {
        for piece in &self.pieces[span.pieces.clone()] {
            let (from, to) = (&values[piece.from..], &mut copy[piece.to..][..piece.len]);
            match self.step {
                1 => to.copy_from_slice(&from[..piece.len]),
                step => {
                    to.iter_mut().zip(from.iter().step_by(step)).for_each(|(to, from)| *to = *from)
                }
            }
        }
    }
}
