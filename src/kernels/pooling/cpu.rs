//! A vector holds neighbouring windows of one row. The scores are laid out so that any one tap of
//! those windows is a single load.

use std::ops::Range;

use candle_core::{Result, Storage, Tensor};

use super::{Score, Selection};
use crate::cpu::{
    Input, JOB, Mask, Output, Real, Simd, Vector, Writer, allocate, pool, update, vectorized,
};
use crate::op::{CpuKernel, Gradients};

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

/// Lanes count places from here, where an f32 has its units in its lowest bit.
const PLACE_BASE: f64 = (1 << 23) as f64;

/// Planes that go through shared winners at once, so that each winner is decoded once for all, and
/// additions to one position do not wait for each other.
const TOGETHER: usize = 4;

pub(crate) enum Winners {
    Bytes(Vec<u8>),
    Words(Vec<u32>),
}

/// One column of the windows in a vector.
struct Tap {
    column: usize,
    /// Where its first lane lies in a row of scores, after the guard.
    offset: usize,
    /// The lanes in which it is not padding.
    lanes: u64,
}

/// What is the same for every plane.
struct Plan<'a> {
    op: &'a Selection,
    /// A row of scores holds the columns 0, stride, 2 stride, ..., then 1, stride + 1, ..., and so on.
    phase_len: usize,
    row_len: usize,
    /// For each vector of a row of windows.
    taps: Vec<Vec<Tap>>,
    /// For each row of windows.
    row_taps: Vec<Range<usize>>,
    /// For each place in a window, its distance from the window's corner.
    distances: Vec<usize>,
}

impl<'a> Plan<'a> {
    fn new<A: Real>(op: &'a Selection) -> Self {
        let (rows, columns) = (op.rows, op.columns);
        let phase_len = columns.size.div_ceil(columns.stride);
        let tap = |first: usize, column: usize| {
            let lanes = (0..A::LANES.min(columns.outputs - first))
                .filter(|lane| columns.position(first + lane, column) < columns.size);
            let lanes = lanes.fold(0u64, |bits, lane| bits | 1 << lane);
            let lead = (lanes != 0).then(|| lanes.trailing_zeros() as usize)?;
            let position = columns.position(first + lead, column);
            Some(Tap {
                column,
                offset: A::LANES
                    + position % columns.stride * phase_len
                    + position / columns.stride
                    - lead,
                lanes,
            })
        };
        let distance = |place| {
            place / columns.kernel * rows.dilation * columns.size
                + place % columns.kernel * columns.dilation
        };
        Self {
            op,
            phase_len,
            row_len: phase_len * columns.stride.min(columns.size),
            taps: (0..columns.outputs)
                .step_by(A::LANES)
                .map(|first| (0..columns.kernel).filter_map(|column| tap(first, column)).collect())
                .collect(),
            row_taps: (0..rows.outputs).map(|row| rows.taps(row)).collect(),
            distances: (0..rows.kernel * columns.kernel).map(distance).collect(),
        }
    }

    /// Lays out the scores of a plane, with a vector's worth of guard at each end.
    #[inline(always)]
    fn arrange<A: Real>(&self, plane: &[A], scores: &mut Vec<A>, score: impl Fn(A) -> A) {
        let columns = self.op.columns;
        scores.resize(self.op.rows.size * self.row_len + 2 * A::LANES, A::default());
        if columns.stride == 1 {
            return scores[A::LANES..].iter_mut().zip(plane).for_each(|(to, &x)| *to = score(x));
        }
        for (row, scores) in
            plane.chunks_exact(columns.size).zip(scores[A::LANES..].chunks_mut(self.row_len))
        {
            for (phase, scores) in scores.chunks_mut(self.phase_len).enumerate() {
                scores
                    .iter_mut()
                    .zip(row[phase..].iter().step_by(columns.stride))
                    .for_each(|(to, &x)| *to = score(x));
            }
        }
    }

    #[inline(always)]
    fn choose<S: Simd, A: Real, W: Winner>(&self, simd: S, scores: &[A], winners: &mut [W]) {
        let (rows, columns) = (self.op.rows, self.op.columns);
        for (y, (winners, row_taps)) in
            winners.chunks_exact_mut(columns.outputs).zip(&self.row_taps).enumerate()
        {
            for (winners, taps) in winners.chunks_mut(A::LANES).zip(&self.taps) {
                let (mut best, mut place) =
                    (Vector::<S, A>::splat(simd, 0.0), Vector::<S, A>::splat(simd, 0.0));
                let mut undecided = u64::MAX;
                for row in row_taps.clone() {
                    let scores = &scores[rows.position(y, row) * self.row_len..];
                    let first_place =
                        Vector::splat(simd, PLACE_BASE + (row * columns.kernel) as f64);
                    for tap in taps {
                        let score = Vector::load_whole(simd, &scores[tap.offset..]);
                        // Not `score > best`: a NaN wins too, unless the best is one already.
                        let beats =
                            !score.le(best) & best.eq(best) & Mask::from_bits(simd, tap.lanes);
                        let wins = beats | Mask::from_bits(simd, tap.lanes & undecided);
                        (best, place) = (
                            wins.select(score, best),
                            wins.select(first_place + tap.column as f64, place),
                        );
                        undecided &= !tap.lanes;
                    }
                }
                let mut all = [W::default(); 16];
                all.iter_mut()
                    .zip(place.lanes())
                    .for_each(|(winner, &lane)| *winner = W::from_lane(lane));
                match winners.len() == A::LANES {
                    true => winners.copy_from_slice(&all[..A::LANES]),
                    false => winners.copy_from_slice(&all[..winners.len()]),
                }
            }
        }
    }

    /// Calls `visit` with the position of each output, and that of its winner in the input plane.
    #[inline(always)]
    fn for_each_winner<W: Winner>(&self, winners: &[W], mut visit: impl FnMut(usize, usize)) {
        let (rows, columns, distances) = (self.op.rows, self.op.columns, &self.distances[..]);
        for (y, winners) in winners.chunks_exact(columns.outputs).enumerate() {
            let mut corner =
                rows.position(y, 0).wrapping_mul(columns.size).wrapping_sub(columns.padding);
            for (x, winner) in winners.iter().enumerate() {
                visit(y * columns.outputs + x, corner.wrapping_add(distances[winner.place()]));
                corner = corner.wrapping_add(columns.stride);
            }
        }
    }

    /// Copies the winners of `PLANES` planes to their outputs, or if `BACK`, adds those to the winners.
    #[inline(never)]
    fn route<A: Real, W: Winner, const PLANES: usize, const BACK: bool>(
        &self,
        winners: &[W],
        from: &[A],
        to: &mut [A],
    ) {
        let (from_len, to_len) = (from.len() / PLANES, to.len() / PLANES);
        let from: [&[A]; PLANES] =
            std::array::from_fn(|plane| &from[plane * from_len..][..from_len]);
        let mut planes = to.chunks_exact_mut(to_len);
        let mut to: [&mut [A]; PLANES] =
            std::array::from_fn(|_| &mut planes.next().unwrap_or_default()[..to_len]);
        self.for_each_winner(winners, |output, input| {
            for (from, to) in from.iter().zip(&mut to) {
                if BACK { to[input] += from[output] } else { to[output] = from[input] }
            }
        });
    }

    /// Routes the planes of a set, from `first` on, through their winners to `writer`.
    fn route_set<A: Real, W: Winner, const BACK: bool>(
        &self,
        winners: &[W],
        (source, first): (&Input, usize),
        writer: &mut Writer<'_, A>,
        [staging, routed]: &mut [Vec<A>; 2],
    ) {
        let (input_len, output_len) = (self.op.input_plane(), self.op.output_plane());
        let (from_len, to_len) =
            if BACK { (output_len, input_len) } else { (input_len, output_len) };
        let (mut plane, end) = (first, first + self.op.sharing());
        while plane < end {
            let count = if plane + TOGETHER <= end { TOGETHER } else { 1 };
            let from = source.read(plane * from_len, count * from_len, staging);
            if BACK {
                routed.clear();
            }
            routed.resize(count * to_len, A::default());
            match count {
                1 => self.route::<A, W, 1, BACK>(winners, from, routed),
                _ => self.route::<A, W, TOGETHER, BACK>(winners, from, routed),
            }
            writer.append(routed);
            plane += count;
        }
    }

    fn forward<A: Real, W: Winner>(&self) -> Result<(Storage, Vec<W>)> {
        let (op, x) = (self.op, Input::new(&self.op.x)?);
        let (input_len, output_len, sharing) = (op.input_plane(), op.output_plane(), op.sharing());
        let mut y = Output::new(op.x.dtype(), op.batch * op.channels * output_len)?;
        let mut winners = allocate(op.batch * op.channels / sharing * output_len)?;
        winners.resize(op.batch * op.channels / sharing * output_len, W::default());
        let sets_per_job = JOB.div_ceil(sharing * input_len);
        let jobs = y
            .split::<A>(sets_per_job * sharing * output_len)
            .into_iter()
            .zip(winners.chunks_mut(sets_per_job * output_len));
        pool::run(op.x.elem_count() * 4, jobs.collect(), &|job, (mut y, winners)| {
            let (mut buffers, mut scores, mut total) =
                ([Vec::new(), Vec::new()], Vec::new(), Vec::new());
            vectorized!(|simd| for (set, winners) in
                winners.chunks_exact_mut(output_len).enumerate()
            {
                let first = (job * sets_per_job + set) * sharing;
                let plane = x.read::<A>(first * input_len, input_len, &mut buffers[0]);
                match op.score {
                    Score::Value => self.arrange(plane, &mut scores, |x| x),
                    Score::Closeness(target) => {
                        let target = A::from_f64(target);
                        self.arrange(plane, &mut scores, |x| {
                            if x > target { target - x } else { x - target }
                        });
                    }
                    Score::LowChannelSum => {
                        plane.clone_into(&mut total);
                        for plane in first + 1..first + sharing {
                            let plane = x.read(plane * input_len, input_len, &mut buffers[0]);
                            update!(simd, [total], |plane| ([total + plane], []));
                        }
                        self.arrange(&total, &mut scores, |sum| A::default() - sum);
                    }
                }
                self.choose(simd, &scores, winners);
                self.route_set::<A, W, false>(winners, (&x, first), &mut y, &mut buffers);
            })
        });
        Ok((y.finish(), winners))
    }

    fn backward<A: Real, W: Winner>(&self, winners: &[W], grad: &Tensor) -> Result<Gradients> {
        let (op, dy, mut dx) = (self.op, Input::new(grad)?, Output::like(&self.op.x)?);
        let set_len = op.sharing() * op.input_plane();
        let sets_per_job = JOB.div_ceil(set_len);
        pool::run(op.x.elem_count() * 2, dx.split::<A>(sets_per_job * set_len), &|job, mut dx| {
            let (sets, mut buffers) =
                (winners.chunks_exact(op.output_plane()).enumerate(), Default::default());
            for (set, winners) in sets.skip(job * sets_per_job).take(sets_per_job) {
                self.route_set::<A, W, true>(
                    winners,
                    (&dy, set * op.sharing()),
                    &mut dx,
                    &mut buffers,
                );
            }
        });
        Ok(vec![Some(dx.finish())])
    }
}

impl<A: Real> CpuKernel<A> for Selection {
    type Saved = Winners;

    fn forward(&self) -> Result<(Storage, Winners)> {
        // The plan grows with the output, so an absurd size must be refused first.
        allocate::<A>(self.batch * self.channels * self.output_plane())?;
        match (Plan::new::<A>(self), self.has_byte_winners()) {
            (plan, true) => {
                plan.forward::<A, u8>().map(|(y, winners)| (y, Winners::Bytes(winners)))
            }
            (plan, false) => {
                plan.forward::<A, u32>().map(|(y, winners)| (y, Winners::Words(winners)))
            }
        }
    }

    fn backward(&self, saved: &Winners, grad: &Tensor) -> Result<Gradients> {
        match saved {
            Winners::Bytes(winners) => Plan::new::<A>(self).backward::<A, u8>(winners, grad),
            Winners::Words(winners) => Plan::new::<A>(self).backward::<A, u32>(winners, grad),
        }
    }
}
