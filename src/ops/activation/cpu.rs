use candle_core::{Result, Storage, Tensor};

use super::curves::{self, Curve, Silu};
use super::{Activation, Function};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::cpu::{
    BLOCK, Input, JOB, Output, Real, Stored, Walk, map, pool, vectorized, with_stored,
};

/// Calls the method with the op's curve as its first argument.
macro_rules! with_curve {
    ($op:ident.$method:ident $arguments:tt) => {
        with_curve!(@match $op.$method $arguments: Silu, GeluTanh, GeluErf, Sigmoid, Relu)
    };
    (@match $op:ident.$method:ident $arguments:tt: $($name:ident),+) => {
        match $op.function {
            $(Function::$name => with_curve!(@call $op.$method(curves::$name) $arguments),)+
        }
    };
    (@call $op:ident.$method:ident($curve:expr) ($($argument:expr),*)) => {
        with_stored!($op.x.dtype(), $op.$method::<A, _, _>($curve $(, $argument)*))
    };
}

impl<A: Real> CpuKernel<A> for Activation {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        Ok((
            if self.packed {
                with_stored!(self.x.dtype(), self.packed::<A, _>(None))
            } else {
                with_curve!(self.values())
            }?,
            (),
        ))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Storages> {
        if self.packed {
            Ok(vec![Some(with_stored!(grad.dtype(), self.packed::<A, _>(Some(grad)))?)])
        } else {
            with_curve!(self.gradients(grad))
        }
    }
}

impl Activation {
    fn values<A: Real, T: Stored<Real = A>, F: Curve>(&self, curve: F) -> Result<Storage> {
        let mut y = Output::like(&self.x)?;
        let inputs = [&Input::new(&self.x)?, &Input::optional(self.up.as_deref())?];
        Walk::elements(self.x.elem_count()).run::<T, (), 2, 1>(
            inputs,
            [&mut y],
            |block, [y], _| {
                vectorized!(|simd| match block.inputs {
                    [x, []] => map!(simd, [y], |x| [curve.at(x)[0]]),
                    [x, up] => map!(simd, [y], |x, up| [curve.at(x)[0] * up]),
                })
            },
        );
        Ok(y.finish())
    }

    fn gradients<A: Real, T: Stored<Real = A>, F: Curve>(
        &self,
        curve: F,
        grad: &Upstream,
    ) -> Result<Storages> {
        let walk = Walk::elements(self.x.elem_count());
        let (dy, mut dx) = grad.with_room_for::<T>(&self.x, &walk)?;
        let mut dup = Output::optional_gradient_of(self.up.as_ref(), &self.x)?;
        let inputs = [&Input::new(&self.x)?, &Input::optional(self.up.as_deref())?, &dy];
        walk.run::<T, (), 3, 2>(inputs, [&mut dx, &mut dup], |block, [dx, dup], _| {
            vectorized!(|simd| match block.inputs {
                [x, [], dy] => map!(simd, [dx], |x, dy| [F::chain(curve.at(x)[1], dy)]),
                [x, up, dy] => map!(simd, [dx, dup], |x, up, dy| {
                    let [value, slope] = curve.at(x);
                    [F::chain(slope, dy * up), dy * value]
                }),
            })
        });
        Ok(vec![dx.finish_optional(), dup.finish_optional()])
    }

    /// SwiGLU's output, or given the gradient of that, the gradient of its input.
    fn packed<A: Real, T: Stored<Real = A>>(&self, grad: Option<&Tensor>) -> Result<Storage> {
        let (half, x, dy) = (self.half(), Input::new(&self.x)?, Input::optional(grad)?);
        let (rows, row_len) =
            (self.x.elem_count() / (2 * half), if grad.is_some() { 2 * half } else { half });
        let (rows_per_job, rows_per_block) = (JOB.div_ceil(half), BLOCK.div_ceil(half));
        let mut output = Output::new(self.x.dtype(), rows * row_len)?;
        pool::run(
            self.x.elem_count(),
            output.split::<T>(rows_per_job * row_len),
            &|job, mut output| {
                let (output, mut x, mut dy) = (&mut output, x.reader::<T>(), dy.reader::<T>());
                let end = rows.min((job + 1) * rows_per_job);
                for first in (job * rows_per_job..end).step_by(rows_per_block) {
                    let (start, len) = (first * half, rows_per_block.min(end - first) * half);
                    let (x, dy) = (x.read(2 * start, 2 * len), dy.read(start, len));
                    vectorized!(|simd| for (row, x) in x.chunks_exact(2 * half).enumerate() {
                        let (gate, up) = x.split_at(half);
                        let Some(dy) = dy.get(row * half..(row + 1) * half) else {
                            map!(simd, [output], |gate, up| [Silu.at(gate)[0] * up]);
                            continue;
                        };
                        map!(simd, output, |gate, up, dy| {
                            let [value, slope] = Silu.at(gate);
                            [dy * up * slope, dy * value]
                        });
                    })
                }
            },
        );
        Ok(output.finish())
    }
}
