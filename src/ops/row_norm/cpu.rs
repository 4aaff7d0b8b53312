use candle_core::{Result, Storage};

use super::RowNorm;
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::cpu::{
    ColumnSums, Input, Output, Real, Stored, Walk, gradient_from, map, sum, update, values,
    vectorized, with_stored,
};
use crate::ops::moments::{Moments, Standardizer};

impl<A: Real> CpuKernel<A> for RowNorm {
    type Saved = Vec<Standardizer>;

    fn forward(&self) -> Result<(Storage, Self::Saved)> {
        with_stored!(self.x.dtype(), self.normalize::<A, _>())
    }

    fn backward(&self, saved: &Self::Saved, grad: &Upstream) -> Result<Storages> {
        with_stored!(self.x.dtype(), self.gradients::<A, _>(saved, grad))
    }
}

impl RowNorm {
    fn normalize<A: Real, T: Stored<Real = A>>(&self) -> Result<(Storage, Vec<Standardizer>)> {
        let rows = self.rows();
        let w = values::<A>(&self.weight)?;
        let b = self.bias.as_deref().map_or_else(|| Ok(vec![A::default(); rows.len]), values)?;
        let mut y = Output::like(&self.x)?;
        let jobs = Walk::new(rows).run::<T, Vec<_>, 1, 1>(
            [&Input::new(&self.x)?],
            [&mut y],
            |block, [y], saved| {
                vectorized!(|simd| for (_, [x]) in block.strips() {
                    let moments = if self.centred {
                        Moments::of(simd, x)
                    } else {
                        let [squares] = sum!(simd, |x| [x * x]);
                        Moments { count: rows.len as f64, mean: 0.0, squares: squares.total() }
                    };
                    let standard = moments.standardizer::<A>(self.eps);
                    map!(simd, [y], |x, w, b| [standard.apply(x).mul_add(w, b)]);
                    saved.push(standard);
                })
            },
        );
        Ok((y.finish(), jobs.concat()))
    }

    fn gradients<A: Real, T: Stored<Real = A>>(
        &self,
        saved: &[Standardizer],
        grad: &Upstream,
    ) -> Result<Storages> {
        let (rows, trains) = (self.rows(), self.trains_parameters());
        let per_element = 1.0 / rows.len as f64;
        let w = values::<A>(&self.weight)?;
        let walk = if trains { Walk::new(rows).summing_columns() } else { Walk::new(rows) };
        let (dy, mut dx) = grad.with_room_for::<T>(&self.x, &walk)?;
        let inputs = [&Input::new(&self.x)?, &dy];
        let summed_columns = if trains { rows.len } else { 0 };
        let mut jobs =
            walk.run::<T, [ColumnSums<A>; 2], 2, 1>(inputs, [&mut dx], |block, [dx], sums| {
                let [dw, db] = sums.each_mut().map(|sums| sums.for_block(summed_columns));
                vectorized!(|simd| for (row, [x, dy]) in block.strips() {
                    let standard = saved[row.first];
                    let [g_sum, gx_sum] = if trains {
                        update!(simd, [dw, db], |x, dy, w| {
                            let dy_x = dy * standard.apply(x);
                            ([dw + dy_x, db + dy], [dy * w, dy_x * w])
                        })
                    } else {
                        sum!(simd, |x, dy, w| [dy * w, dy * standard.apply(x) * w])
                    };
                    if dx.is_wanted() {
                        let g_mean = if self.centred { g_sum.total() * per_element } else { 0.0 };
                        let slope = -gx_sum.total() * per_element;
                        map!(simd, [dx], |x, dy, w| {
                            [standard.apply(x).mul_add(slope, dy * w - g_mean) * standard.scale]
                        });
                    }
                })
            });
        let mut sums =
            |which: usize| ColumnSums::total(rows.len, jobs.iter_mut().map(|job| &mut job[which]));
        let db = self.bias.as_ref().and_then(|bias| gradient_from(bias, || sums(1)));
        Ok(vec![dx.finish_optional(), gradient_from(&self.weight, || sums(0)), db])
    }
}
