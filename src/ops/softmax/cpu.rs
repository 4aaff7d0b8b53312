use candle_core::{Result, Storage, Tensor};

use super::Softmax;
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::cpu::{
    Input, Output, Real, Stored, Walk, finish, map, stage, sum, vectorized, with_stored,
};

/// Each fiber's max and Σ exp(x - max).
#[derive(Default)]
pub(crate) struct Normalizers<A> {
    pub max: Vec<A>,
    pub sum: Vec<A>,
}

impl<A: Real> FromIterator<Self> for Normalizers<A> {
    fn from_iter<Jobs: IntoIterator<Item = Self>>(jobs: Jobs) -> Self {
        let mut all = Self::default();
        for mut job in jobs {
            all.max.append(&mut job.max);
            all.sum.append(&mut job.sum);
        }
        all
    }
}

impl<A: Real> CpuKernel<A> for Softmax {
    type Saved = Normalizers<A>;

    fn forward(&self) -> Result<(Storage, Self::Saved)> {
        let walk = Walk::new(self.fibers());
        with_stored!(walk.strip_dtype(self.x.dtype()), self.normalize::<A, _>(walk))
    }

    fn backward(&self, saved: &Self::Saved, grad: &Upstream) -> Result<Storages> {
        let walk = Walk::new(self.fibers());
        match &self.y {
            Some(y) => self.gradient_from_output::<A>(walk, y, grad),
            None => with_stored!(
                walk.strip_dtype(self.x.dtype()),
                self.gradient::<A, _>(walk, saved, grad)
            ),
        }
    }
}

impl Softmax {
    fn normalize<A: Real, T: Stored<Real = A>>(
        &self,
        walk: Walk,
    ) -> Result<(Storage, Normalizers<A>)> {
        let (x, mut y, remakes_p) =
            (Input::new(&self.x)?, Output::like(&self.x)?, self.remakes_p());
        let jobs = walk.run::<T, Normalizers<A>, 1, 1>([&x], [&mut y], |block, [y], saved| {
            vectorized!(|simd| for (strip, [x]) in block.strips() {
                let max = strip.max(simd, x);
                let total = if self.log {
                    let (shifted, [lanes]) =
                        stage!(simd, y, |x| ([x - max], [(x - max).exp_nonpositive()]));
                    let total = strip.sum(lanes);
                    let log_total = total.ln();
                    finish!(simd, |shifted| [shifted - log_total]);
                    total
                } else {
                    let (e, [lanes]) = stage!(simd, y, |x| {
                        let e = (x - max).exp_nonpositive();
                        ([e], [e])
                    });
                    let total = strip.sum(lanes);
                    let scale = 1.0 / total;
                    finish!(simd, |e| [e * scale]);
                    total
                };
                if remakes_p {
                    strip.push(max, &mut saved.max);
                    strip.push(total, &mut saved.sum);
                }
            })
        });
        Ok((y.finish(), jobs.into_iter().collect()))
    }

    fn gradient_from_output<A: Real>(
        &self,
        walk: Walk,
        y: &Tensor,
        grad: &Upstream,
    ) -> Result<Storages> {
        let (dy, mut dx) = grad.with_room_for::<A>(&self.x, &walk)?;
        let inputs = [&Input::new(y)?, &dy];
        walk.run::<A, (), 2, 1>(inputs, [&mut dx], |block, [dx], _| {
            vectorized!(|simd| for (strip, [p, dy]) in block.strips() {
                let mean = strip.sum(sum!(simd, |p, dy| [p * dy])[0]);
                map!(simd, [dx], |p, dy| [p * (dy - mean)]);
            })
        });
        Ok(vec![Some(dx.finish())])
    }

    fn gradient<A: Real, T: Stored<Real = A>>(
        &self,
        walk: Walk,
        saved: &Normalizers<A>,
        grad: &Upstream,
    ) -> Result<Storages> {
        let (dy, mut dx) = grad.with_room_for::<T>(&self.x, &walk)?;
        let inputs = [&Input::new(&self.x)?, &dy];
        walk.run::<T, (), 2, 1>(inputs, [&mut dx], |block, [dx], _| {
            vectorized!(|simd| for (strip, [x, dy]) in block.strips() {
                let (max, scale) =
                    (strip.load(simd, &saved.max), 1.0 / strip.load(simd, &saved.sum));
                if self.log {
                    let factor = -strip.sum(sum!(simd, |dy| [dy])[0]) * scale;
                    map!(simd, [dx], |x, dy| [(x - max).exp_nonpositive().mul_add(factor, dy)]);
                } else {
                    let (p, [lanes]) = stage!(simd, dx, |x, dy| {
                        let p = (x - max).exp_nonpositive() * scale;
                        ([p], [p * dy])
                    });
                    let mean = strip.sum(lanes);
                    finish!(simd, |p, dy| [p * (dy - mean)]);
                }
            })
        });
        Ok(vec![Some(dx.finish())])
    }
}
