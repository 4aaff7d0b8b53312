use candle_core::{Result, Storage};
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u32x16, u64x8};

use super::Dropout;
use crate::base::random::RngState;
use crate::cpu::{Input, Output, Real, Stored, Walk, map, vectorized, with_stored};
use crate::op::{CpuKernel, Storages, Upstream};

/// The positions that a vector of eight groups covers.
const BATCH: usize = 32;

impl<A: Real> CpuKernel<A> for Dropout {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        let (x, y) = (Input::new(&self.x)?, Output::like(&self.x)?);
        Ok((with_stored!(self.x.dtype(), self.masked::<A, _>(&x, y)), ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Storages> {
        Ok(vec![Some(with_stored!(grad.dtype(), self.gradient::<A, _>(grad))?)])
    }
}

impl Dropout {
    fn gradient<A: Real, T: Stored<Real = A>>(&self, grad: &Upstream) -> Result<Storage> {
        let (dy, dx) = grad.with_room_for::<T>(&self.x, &Walk::elements(self.x.elem_count()))?;
        Ok(self.masked::<A, T>(&dy, dx))
    }

    fn masked<A: Real, T: Stored<Real = A>>(&self, x: &Input, mut y: Output) -> Storage {
        let walk = Walk::elements(self.x.elem_count());
        walk.run::<T, Vec<[A; BATCH]>, 1, 1>([x], [&mut y], |block, [y], batches| {
            let [x] = block.inputs;
            batches.resize(x.len().div_ceil(BATCH), [A::default(); BATCH]);
            self.write_factors(block.first, batches);
            let factors = &batches.as_flattened()[..x.len()];
            vectorized!(|simd| map!(simd, [y], |x, factors| [x * factors]))
        });
        y.finish()
    }

    /// The factors of the positions from `first` on, which is a multiple of four.
    fn write_factors<A: Real>(&self, first: usize, batches: &mut [[A; BATCH]]) {
        let (draw, threshold, scale) = (self.draw, self.threshold(), A::from_f64(self.scale()));
        vectorized!(|simd| {
            let mut groups = u64x8::from_fn(simd, |lane| (first / 4 + lane) as u64);
            for factors in &mut *batches {
                let [early, late] =
                    RngState::word_pairs(draw.seed, [groups, u64x8::splat(simd, draw.draws)]);
                let (low, high) = early.interleave(late);
                for (factors, pairs) in factors.as_chunks_mut::<16>().0.iter_mut().zip([low, high])
                {
                    let words: u32x16<_> = pairs.bitcast();
                    let kept = words
                        .simd_lt(threshold)
                        .select(f32x16::splat(simd, 0.0), f32x16::splat(simd, 1.0));
                    for (factor, &kept) in factors.iter_mut().zip(kept.as_slice()) {
                        *factor = A::from_f32(kept) * scale;
                    }
                }
                groups += 8;
            }
        })
    }
}
