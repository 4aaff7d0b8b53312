//! Long planes go a piece at a time, with one slope. With short ones each sample is a row, and each
//! column has its channel's slope.

use std::ops::Range;

use candle_core::{Result, Storage};

use super::Prelu;
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::base::Fibers;
use crate::cpu::{
    Input, LongSum, Output, Real, Simd, Vector, Walk, add_partials, gradient_from, map, sum,
    update, values, vectorized,
};

const MIN_PLANE: usize = 64;

pub(super) fn working_memory(op: &Prelu) -> usize {
    let Fibers { len, inner, .. } = op.extent;
    let Some(walk) = op.walk_by_row() else { return 32 * len + op.x.elem_count() / 2 };
    let per_column = (3 * walk.job_count::<f32>() + 8) * op.x.wide_size();
    len * inner * per_column + 3 * walk.copy_memory(op.x.dtype())
}

#[inline(always)]
fn slope<S: Simd, A: Real>(x: Vector<S, A>, weight: Vector<S, A>) -> Vector<S, A> {
    x.gt(0.0).select(1.0, weight)
}

impl Prelu {
    fn walk_by_row(&self) -> Option<Walk> {
        let Fibers { outer, len, inner } = self.extent;
        (inner < MIN_PLANE).then(|| Walk::new(Fibers::rows(outer, len * inner)).summing_columns())
    }

    fn per_column<A: Real>(&self, weights: &[A]) -> Vec<A> {
        weights.iter().flat_map(|&weight| std::iter::repeat_n(weight, self.extent.inner)).collect()
    }

    /// Cuts `len` elements from `first` on where planes end, and gives each piece's channel.
    #[inline(always)]
    fn pieces(&self, first: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let Fibers { len: channels, inner, .. } = self.extent;
        (first / inner..(first + len).div_ceil(inner)).map(move |plane| {
            (
                plane % channels,
                (plane * inner).saturating_sub(first)..len.min((plane + 1) * inner - first),
            )
        })
    }
}

impl<A: Real> CpuKernel<A> for Prelu {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        let (x, weights) = (Input::new(&self.x)?, values::<A>(&self.weight)?);
        let mut y = Output::like(&self.x)?;
        if let Some(walk) = self.walk_by_row() {
            let w = self.per_column(&weights);
            walk.run::<A, (), 1, 1>([&x], [&mut y], |block, [y], _| {
                vectorized!(|simd| for (_, [x]) in block.strips() {
                    map!(simd, [y], |x, w| [x * slope(x, w)]);
                })
            });
        } else {
            Walk::elements(self.x.elem_count()).run::<A, (), 1, 1>(
                [&x],
                [&mut y],
                |block, [y], _| {
                    let [x] = block.inputs;
                    vectorized!(|simd| for (channel, piece) in self.pieces(block.first, x.len()) {
                        let (x, w) = (&x[piece], Vector::splat(simd, weights[channel].to_f64()));
                        map!(simd, [y], |x| [x * slope(x, w)]);
                    })
                },
            );
        }
        Ok((y.finish(), ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Storages> {
        let (x, weights) = (Input::new(&self.x)?, values::<A>(&self.weight)?);
        let (dy, mut dx) = (Input::new(grad)?, Output::gradient_of(&self.x)?);
        let mut dw = vec![0.0; weights.len()];
        if let Some(walk) = self.walk_by_row() {
            let w = self.per_column(&weights);
            let mut jobs = walk.run::<A, (Vec<A>, LongSum), 2, 1>(
                [&x, &dy],
                [&mut dx],
                |block, [dx], (sums, long)| {
                    sums.resize(w.len(), A::default());
                    vectorized!(|simd| for (_, [x, dy]) in block.strips() {
                        long.make_room(sums, 1);
                        update!(simd, [sums], |x, dy| ([sums + x.gt(0.0).select(0.0, x * dy)], []));
                        map!(simd, [dx], |x, dy, w| [dy * slope(x, w)]);
                    })
                },
            );
            jobs.iter_mut().for_each(|(sums, long)| long.finish(sums));
            let columns = add_partials(w.len(), jobs.iter().map(|(sums, _)| sums));
            for (dw, plane) in dw.iter_mut().zip(columns.chunks(self.extent.inner)) {
                *dw = plane.iter().sum();
            }
        } else {
            let walk = Walk::elements(self.x.elem_count());
            let jobs = walk.run::<A, Vec<_>, 2, 1>([&x, &dy], [&mut dx], |block, [dx], sums| {
                let [x, dy] = block.inputs;
                vectorized!(|simd| for (channel, piece) in self.pieces(block.first, x.len()) {
                    let (x, dy) = (&x[piece.clone()], &dy[piece]);
                    let w = Vector::splat(simd, weights[channel].to_f64());
                    map!(simd, [dx], |x, dy| [dy * slope(x, w)]);
                    let [sum] = sum!(simd, |x, dy| [x.gt(0.0).select(0.0, x * dy)]);
                    sums.push((channel, sum.total()));
                })
            });
            jobs.into_iter().flatten().for_each(|(channel, sum)| dw[channel] += sum);
        }
        Ok(vec![dx.finish_optional(), gradient_from(&self.weight, || dw)])
    }
}
