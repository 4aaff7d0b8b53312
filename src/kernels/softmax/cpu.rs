use candle_core::{Result, Storage, Tensor};

use super::Softmax;
use crate::cpu::{Input, Output, Real, Walk, map, stage, sum, update, vectorized};
use crate::op::{CpuKernel, Gradients};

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
        let mut y = Output::like(&self.x)?;
        let inputs = [&Input::new(&self.x)?];
        let jobs = Walk::new(self.fibers()).run(
            inputs,
            [&mut y],
            |block, [y], saved: &mut Normalizers<A>| {
                vectorized!(|simd| for (strip, [x]) in block.strips() {
                    let max = strip.max(simd, x);
                    let total = if self.log {
                        stage!(
                            simd,
                            y,
                            |x| ([x - max], [(x - max).exp_nonpositive()]),
                            |y, [lanes]| {
                                let total = strip.sum(lanes);
                                let log_total = total.ln();
                                update!(simd, [y], || ([y - log_total], []));
                                total
                            }
                        )
                    } else {
                        stage!(
                            simd,
                            y,
                            |x| {
                                let e = (x - max).exp_nonpositive();
                                ([e], [e])
                            },
                            |e, [lanes]| {
                                let total = strip.sum(lanes);
                                let scale = 1.0 / total;
                                update!(simd, [e], || ([e * scale], []));
                                total
                            }
                        )
                    };
                    strip.push(max, &mut saved.max);
                    strip.push(total, &mut saved.sum);
                })
            },
        );
        Ok((y.finish(), jobs.into_iter().collect()))
    }

    fn backward(&self, saved: &Self::Saved, grad: &Tensor) -> Result<Gradients> {
        let mut dx = Output::like(&self.x)?;
        let inputs = [&Input::new(&self.x)?, &Input::new(grad)?];
        Walk::new(self.fibers()).run(inputs, [&mut dx], |block, [dx], _: &mut ()| {
            vectorized!(|simd| for (strip, [x, dy]) in block.strips() {
                let (max, scale) =
                    (strip.load(simd, &saved.max), 1.0 / strip.load(simd, &saved.sum));
                if self.log {
                    let factor = -strip.sum(sum!(simd, |dy| [dy])[0]) * scale;
                    map!(simd, [dx], |x, dy| [(x - max).exp_nonpositive().mul_add(factor, dy)]);
                } else {
                    stage!(
                        simd,
                        dx,
                        |x, dy| {
                            let p = (x - max).exp_nonpositive() * scale;
                            ([p], [p * dy])
                        },
                        |p, [lanes]| {
                            let mean = strip.sum(lanes);
                            update!(simd, [p], |dy| ([p * (dy - mean)], []));
                        }
                    );
                }
            })
        });
        Ok(vec![Some(dx.finish())])
    }
}
