//! A job takes whole sets, so its second pass over each finds it in cache.

use std::ops::Range;

use super::{Call, Sums};
use crate::base::Fibers;
use crate::cpu::{
    BLOCK, Input, JOB, Output, Reader, Real, Stored, Writer, map, pool, sum, vectorized,
};
use crate::ops::channel_norm::Sets;
use crate::ops::moments::{Moments, Standardizer};

/// Up to a block of one plane.
struct Piece {
    start: usize,
    len: usize,
    channel: usize,
}

/// Cuts `len` values from `start` on into blocks.
fn blocks(start: usize, len: usize, channel: usize) -> impl Iterator<Item = Piece> {
    (0..len).step_by(BLOCK).map(move |at| Piece {
        start: start + at,
        len: BLOCK.min(len - at),
        channel,
    })
}

impl Call<'_> {
    fn channels_of(&self, set: usize) -> Range<usize> {
        match self.op.sets {
            Sets::Groups(groups) => {
                let size = self.op.extent().len / groups;
                set % groups * size..(set % groups + 1) * size
            }
            Sets::Channels(_) => set..set + 1,
        }
    }

    /// The pieces of a set, in memory order.
    fn pieces(&self, set: usize) -> impl Iterator<Item = Piece> {
        let (Fibers { outer: samples, len: channels, inner: plane }, own) =
            (self.op.extent(), self.channels_of(set));
        let (first, count, stride, channel_step) = match self.op.sets {
            Sets::Groups(_) => (set * own.len(), own.len(), 1, 1),
            Sets::Channels(_) => (set, samples, channels, 0),
        };
        (0..count).flat_map(move |at| {
            blocks((first + at * stride) * plane, plane, own.start + at * channel_step)
        })
    }

    /// What a fused ReLU passes on of `dy`.
    #[inline(never)]
    fn through_relu<'a, T: Stored>(
        &self,
        standard: Standardizer,
        channel: usize,
        [x, dy]: [&[T]; 2],
        room: &'a mut Writer<T>,
    ) -> &'a [T] {
        let (gain, bias) = (standard.scale * self.weight[channel], self.bias[channel]);
        room.buffered().clear();
        vectorized!(|simd| {
            map!(simd, [room], |x, dy| [standard.affine(x, gain, bias).le(0.0).select(0.0, dy)])
        });
        room.buffered()
    }

    fn for_each_set<T: Stored, R: Send>(
        &self,
        dy: &Input,
        output: &mut Output,
        kernel: impl Fn(usize, &mut Writer<'_, T>, &mut [Reader<T>; 2], &mut Vec<R>) + Sync,
    ) -> Vec<R> {
        let Fibers { outer: samples, len: channels, inner: plane } = self.op.extent();
        let (sets_per_job, writers) = match self.op.sets {
            Sets::Groups(_) => {
                let sets = JOB.div_ceil(self.op.set_size());
                (sets, output.split(sets * self.op.set_size()))
            }
            Sets::Channels(_) => (1, output.split_columns(samples, channels * plane, plane)),
        };
        let jobs = pool::map(self.op.x.elem_count(), writers, &|job, mut writer| {
            let (mut inputs, mut results) = ([self.x.reader(), dy.reader()], Vec::new());
            for set in (job * sets_per_job..self.op.set_count()).take(sets_per_job) {
                kernel(set, &mut writer, &mut inputs, &mut results);
            }
            results
        });
        jobs.into_iter().flatten().collect()
    }
}

pub(super) fn forward<A: Real, T: Stored<Real = A>>(call: &Call, y: &mut Output) -> Vec<Moments> {
    let set_size = call.op.set_size();
    call.for_each_set::<T, _>(&Input::absent(), y, |set, y, [x, _], results| {
        // A group is contiguous, so it is measured in blocks that span its planes.
        let (mut whole, mut planes) = (blocks(set * set_size, set_size, 0), call.pieces(set));
        let measured: &mut dyn Iterator<Item = Piece> = match call.op.sets {
            Sets::Groups(_) => &mut whole,
            Sets::Channels(_) => &mut planes,
        };
        vectorized!(|simd| {
            let moments = if let Some(frozen) = &call.frozen {
                frozen[set]
            } else {
                let mut moments = Moments::default();
                for piece in measured {
                    moments = moments.merge(Moments::of(simd, x.read(piece.start, piece.len)));
                }
                call.adjusted(moments)
            };
            let standard = moments.standardizer::<A>(call.op.eps);
            for Piece { start, len, channel } in call.pieces(set) {
                let (gain, bias) = (standard.scale * call.weight[channel], call.bias[channel]);
                let x = x.read(start, len);
                if call.op.rectifies() {
                    map!(simd, [y], |x| {
                        let y = standard.affine(x, gain, bias);
                        [y.le(0.0).select(0.0, y)]
                    });
                } else {
                    map!(simd, [y], |x| [standard.affine(x, gain, bias)]);
                }
            }
            results.push(moments);
        })
    })
}

pub(super) fn backward<A: Real, T: Stored<Real = A>>(
    call: &Call,
    saved: &[Standardizer],
    dy: &Input,
    dx: &mut Output,
) -> Vec<Sums> {
    call.for_each_set::<T, _>(dy, dx, |set, dx, [x, dy], results| {
        let (standard, channels, first) = (saved[set], call.channels_of(set), results.len());
        results.resize(first + channels.len(), Sums::default());
        let (by_channel, mut room) = (&mut results[first..], Writer::buffer());
        vectorized!(|simd| {
            let mut weighted = Sums::default();
            for Piece { start, len, channel } in call.pieces(set) {
                let (x, mut dy) = (x.read(start, len), dy.read(start, len));
                if call.op.rectifies() {
                    dy = call.through_relu(standard, channel, [x, dy], &mut room);
                }
                let [plain, centred] = sum!(simd, |x, dy| [dy, dy * standard.centre(x)]);
                let sums = Sums { dy: plain.total(), dy_centred: centred.total() };
                weighted.add(sums, call.weight[channel]);
                by_channel[channel - channels.start].add(sums, 1.0);
            }
            by_channel.iter_mut().for_each(|sums| sums.dy_centred *= standard.scale);
            if !dx.is_wanted() {
                return;
            }
            let (slope, offset) = call.correction(standard, weighted);
            for Piece { start, len, channel } in call.pieces(set) {
                let (gain, mut dy) = (standard.scale * call.weight[channel], dy.read(start, len));
                if call.op.rectifies() {
                    dy = call.through_relu(standard, channel, [x.read(start, len), dy], &mut room);
                }
                if call.frozen.is_some() {
                    map!(simd, [dx], |dy| [dy * gain]);
                } else {
                    let x = x.read(start, len);
                    map!(simd, [dx], |x, dy| [dy.mul_add(gain, standard.affine(x, slope, offset))]);
                }
            }
        })
    })
}
