use candle_core::{Result, Storage};

use super::{Dropout, FactorBuffer};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::cpu::{Input, Output, Real, Stored, Walk, map, vectorized, with_stored};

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
        walk.run::<T, FactorBuffer<A>, 1, 1>([x], [&mut y], |block, [y], buffer| {
            let [x] = block.inputs;
            let factors = self.mask.factors(block.first, x.len(), buffer);
            vectorized!(|simd| map!(simd, [y], |x, factors| [x * factors]))
        });
        y.finish()
    }
}
