//! Moves values between the winners and their outputs.

use super::Selection;
use super::choose::PLACE_BASE;
use crate::cpu::{Reader, Real, Writer};

/// A winner's place in its window, in row-major order.
pub(crate) trait Winner: Copy + Default + Send + Sync {
    fn from_lane<A: Real>(lane: A) -> Self;
    fn place(self) -> usize;
}

macro_rules! winner {
    ($($integer:ty),*) => { $(
        impl Winner for $integer {
            #[inline(always)]
            fn from_lane<A: Real>(lane: A) -> Self {
                (lane.to_f32().to_bits() & (PLACE_BASE as u32 - 1)) as Self
            }

            #[inline(always)]
            fn place(self) -> usize {
                self as usize
            }
        }
    )* };
}
winner!(u8, u32);

/// Planes that go through shared winners at once, so that each winner is decoded once for all, and
/// additions to one position do not wait for each other.
pub(super) const TOGETHER: usize = 4;

pub(super) struct Router<'a> {
    op: &'a Selection,
    /// For each place in a window, its distance from the window's corner.
    distances: Vec<usize>,
}

impl<'a> Router<'a> {
    pub fn new(op: &'a Selection) -> Self {
        let (rows, columns) = (op.rows, op.columns);
        let distance = |place| {
            place / columns.kernel * rows.dilation * columns.size
                + place % columns.kernel * columns.dilation
        };
        Self { op, distances: (0..rows.kernel * columns.kernel).map(distance).collect() }
    }

    /// Routes a block of sets, from `first_set` on, through their winners to `writer`: from the input
    /// to the output, or if `BACK`, from the gradient of that to the gradient of the input.
    pub fn route_block<A: Real, W: Winner, const BACK: bool>(
        &self,
        winners: &[W],
        (source, first_set): (&mut Reader<A>, usize),
        writer: &mut Writer<'_, A>,
        routed: &mut Vec<A>,
    ) {
        let (input_len, output_len) = (self.op.input_plane(), self.op.output_plane());
        let (from_len, to_len) =
            if BACK { (output_len, input_len) } else { (input_len, output_len) };
        // A block has several sets of one plane, or one set of several.
        let (sets, sharing) = (winners.len() / output_len, self.op.sharing());
        let mut done = 0;
        while done < sharing {
            let count = if done + TOGETHER <= sharing { TOGETHER } else { 1 };
            let from =
                source.read((first_set * sharing + done) * from_len, sets * count * from_len);
            if BACK {
                routed.clear();
            }
            routed.resize(sets * count * to_len, A::default());
            match count {
                1 => self.route::<A, W, 1, BACK>(winners, from, routed),
                _ => self.route::<A, W, TOGETHER, BACK>(winners, from, routed),
            }
            writer.append(routed);
            done += count;
        }
    }

    /// Copies the winners of `PARTS` parts to their outputs, or if `BACK`, adds those to the winners.
    #[inline(never)]
    fn route<A: Real, W: Winner, const PARTS: usize, const BACK: bool>(
        &self,
        winners: &[W],
        from: &[A],
        to: &mut [A],
    ) {
        let (from_len, to_len) = (from.len() / PARTS, to.len() / PARTS);
        let from: [&[A]; PARTS] = std::array::from_fn(|part| &from[part * from_len..][..from_len]);
        let mut parts = to.chunks_exact_mut(to_len);
        let mut to: [&mut [A]; PARTS] =
            std::array::from_fn(|_| &mut parts.next().unwrap_or_default()[..to_len]);
        self.for_each_winner(winners, |output, input| {
            for (from, to) in from.iter().zip(&mut to) {
                if BACK { to[input] += from[output] } else { to[output] = from[input] }
            }
        });
    }

    /// Calls `visit` with the position of each output of some planes, and that of its winner.
    #[inline(always)]
    fn for_each_winner<W: Winner>(&self, winners: &[W], mut visit: impl FnMut(usize, usize)) {
        let (rows, columns, distances) = (self.op.rows, self.op.columns, &self.distances[..]);
        let (mut first_row, mut y) = (0usize, 0);
        for (row, winners) in winners.chunks_exact(columns.outputs).enumerate() {
            let top = first_row.wrapping_add(rows.position(y, 0));
            let mut corner = top.wrapping_mul(columns.size).wrapping_sub(columns.padding);
            for (x, winner) in winners.iter().enumerate() {
                visit(row * columns.outputs + x, corner.wrapping_add(distances[winner.place()]));
                corner = corner.wrapping_add(columns.stride);
            }
            y += 1;
            if y == rows.outputs {
                (first_row, y) = (first_row + rows.size, 0);
            }
        }
    }
}
