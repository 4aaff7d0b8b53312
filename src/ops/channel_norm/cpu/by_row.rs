//! BatchNorm with short planes: each sample is a row, and each column has its channel's coefficients.

use super::{Call, Sums};
use crate::base::Fibers;
use crate::cpu::{ColumnSums, Input, Output, Real, Stored, Walk, Writer, map, update, vectorized};
use crate::ops::moments::{Moments, Standardizer};

/// The coefficients of y = (x - high - low) gain + bias for each column.
struct Affine<A>([Vec<A>; 4]);

impl<A: Real> Affine<A> {
    fn new(call: &Call, standard: &[Standardizer]) -> Self {
        Self([
            call.per_column(|c| standard[c].mean_high),
            call.per_column(|c| standard[c].mean_low),
            call.per_column(|c| standard[c].scale * call.weight[c]),
            call.per_column(|c| call.bias[c]),
        ])
    }

    /// What a fused ReLU passes on of a row of `dy`.
    #[inline(never)]
    fn through_relu<'a, T: Stored<Real = A>>(
        &self,
        [x, dy]: [&[T]; 2],
        room: &'a mut Writer<T>,
    ) -> &'a [T] {
        let [high, low, gain, bias] = &self.0;
        room.buffered().clear();
        vectorized!(|simd| map!(simd, [room], |x, dy, high, low, gain, bias| {
            [(x - high - low).mul_add(gain, bias).le(0.0).select(0.0, dy)]
        }));
        room.buffered()
    }
}

impl Call<'_> {
    fn rows(&self) -> Fibers {
        let extent = self.op.extent();
        Fibers::rows(extent.outer, extent.len * extent.inner)
    }

    fn per_column<A: Real>(&self, of_channel: impl Fn(usize) -> f64) -> Vec<A> {
        let extent = self.op.extent();
        (0..extent.len)
            .flat_map(|channel| std::iter::repeat_n(A::from_f64(of_channel(channel)), extent.inner))
            .collect()
    }

    /// Each channel's Σ g and Σ g (x - centre), where g is `dy`, or without that x - centre itself.
    fn channel_sums<A: Real, T: Stored<Real = A>>(
        &self,
        centre: &[A],
        dy: &Input,
        relu: Option<&Affine<A>>,
    ) -> Vec<(f64, f64)> {
        let rows = self.rows();
        let mut jobs = Walk::new(rows).summing_columns().run::<T, _, 2, 0>(
            [&self.x, dy],
            [],
            |block, [], [plain, centred]: &mut [ColumnSums<A>; 2]| {
                let mut room = Writer::buffer();
                vectorized!(|simd| for (_, [x, dy]) in block.strips() {
                    let (plain, centred) = (plain.for_row(rows.len), centred.for_row(rows.len));
                    let dy = relu.map_or(dy, |affine| affine.through_relu([x, dy], &mut room));
                    if dy.is_empty() {
                        update!(simd, [plain, centred], |x, centre| {
                            let offset = x - centre;
                            ([plain + offset, offset.mul_add(offset, centred)], [])
                        });
                    } else {
                        update!(simd, [plain, centred], |x, dy, centre| (
                            [plain + dy, dy.mul_add(x - centre, centred)],
                            []
                        ));
                    }
                })
            },
        );
        let [plain, centred] = [0, 1]
            .map(|which| ColumnSums::total(rows.len, jobs.iter_mut().map(|job| &mut job[which])));
        let plane = self.op.extent().inner;
        plain
            .chunks(plane)
            .zip(centred.chunks(plane))
            .map(|(a, b)| (a.iter().sum(), b.iter().sum()))
            .collect()
    }

    fn measure<A: Real, T: Stored<Real = A>>(&self) -> Vec<Moments> {
        let (count, no_dy) = (self.op.set_size() as f64, Input::absent());
        let rough = self.channel_sums::<A, T>(&self.per_column::<A>(|_| 0.0), &no_dy, None);
        let guess = |channel: usize| A::from_f64(rough[channel].0 / count).to_f64();
        let sums = self
            .channel_sums::<A, T>(&self.per_column::<A>(guess), &no_dy, None)
            .into_iter()
            .enumerate();
        sums.map(|(channel, (offsets, squares))| {
            self.adjusted(Moments::around(guess(channel), count, offsets, squares))
        })
        .collect()
    }
}

pub(super) fn forward<A: Real, T: Stored<Real = A>>(call: &Call, y: &mut Output) -> Vec<Moments> {
    let moments = call.frozen.clone().unwrap_or_else(|| call.measure::<A, T>());
    let standard: Vec<_> = moments.iter().map(|set| set.standardizer::<A>(call.op.eps)).collect();
    let Affine([high, low, gain, bias]) = Affine::<A>::new(call, &standard);
    let floor = if call.op.rectifies() { 0.0 } else { f64::NEG_INFINITY };
    Walk::new(call.rows()).run::<T, (), 1, 1>([&call.x], [y], |block, [y], _| {
        vectorized!(|simd| for (_, [x]) in block.strips() {
            map!(simd, [y], |x, high, low, gain, bias| {
                let y = (x - high - low).mul_add(gain, bias);
                [y.lt(floor).select(floor, y)]
            });
        })
    });
    moments
}

pub(super) fn backward<A: Real, T: Stored<Real = A>>(
    call: &Call,
    saved: &[Standardizer],
    dy: &Input,
    dx: &mut Output,
) -> Vec<Sums> {
    let high = call.per_column::<A>(|c| saved[c].mean_high);
    let relu = call.op.rectifies().then(|| Affine::<A>::new(call, saved));
    let relu = relu.as_ref();
    let mut sums: Vec<_> = (call.channel_sums::<A, T>(&high, dy, relu).into_iter().zip(saved))
        .map(|((dy, centred), standard)| Sums { dy, dy_centred: centred - dy * standard.mean_low })
        .collect();
    if call.op.x.is_wanted() {
        let correction = |c: usize| {
            let mut weighted = Sums::default();
            weighted.add(sums[c], call.weight[c]);
            call.correction(saved[c], weighted)
        };
        let gain = call.per_column::<A>(|c| saved[c].scale * call.weight[c]);
        let slope = call.per_column::<A>(|c| correction(c).0);
        let offset =
            call.per_column::<A>(|c| correction(c).1 - correction(c).0 * saved[c].mean_low);
        Walk::new(call.rows()).run::<T, (), 2, 1>([&call.x, dy], [dx], |block, [dx], _| {
            let mut room = Writer::buffer();
            vectorized!(|simd| for (_, [x, dy]) in block.strips() {
                let dy = relu.map_or(dy, |affine| affine.through_relu([x, dy], &mut room));
                if call.frozen.is_some() {
                    map!(simd, [dx], |dy, gain| [dy * gain]);
                } else {
                    map!(simd, [dx], |x, dy, high, gain, slope, offset| [
                        dy.mul_add(gain, (x - high).mul_add(slope, offset))
                    ]);
                }
            })
        });
    }
    sums.iter_mut().zip(saved).for_each(|(sums, standard)| sums.dy_centred *= standard.scale);
    sums
}
