use candle_core::{Result, Storage, Tensor};

use super::Slope;
use crate::autograd::upstream::Upstream;
use crate::base::Operand;
use crate::cpu::{Input, Real, Walk, map, vectorized};

pub(super) fn chain<A: Real>(
    slope: Slope,
    g: &Upstream,
    [a, b]: [Option<&Tensor>; 2],
) -> Result<Storage> {
    let walk = Walk::elements(g.elem_count());
    let (g, mut dx) = g.with_room_for::<A>(&Operand::wanted_if(true, Tensor::clone(g)), &walk)?;
    let inputs = [&g, &Input::optional(a)?, &Input::optional(b)?];
    walk.run::<A, (), 3, 1>(inputs, [&mut dx], |block, [dx], _| {
        let [g, a, b] = block.inputs;
        vectorized!(|simd| match slope {
            Slope::Scale(factor) => map!(simd, [dx], |g| [g * factor]),
            Slope::Times(factor) => map!(simd, [dx], |g, a| [g * (a * factor)]),
            Slope::Over(factor) => map!(simd, [dx], |g, a| [g * factor / a]),
            Slope::Divisor => map!(simd, [dx], |g, a, b| [-g * (a / b)]),
            Slope::Tanh => map!(simd, [dx], |g, a| [g * a.mul_add(-a, 1.0)]),
            Slope::Sign => {
                map!(simd, [dx], |g, a| [g * a.gt(0.0).select(1.0, a.lt(0.0).select(-1.0, 0.0))])
            }
            Slope::Positive => map!(simd, [dx], |g, a| [a.le(0.0).select(0.0, g)]),
            Slope::Exceeds => map!(simd, [dx], |g, a, b| [a.gt(b).select(g, 0.0)]),
            Slope::Equal => map!(simd, [dx], |g, a, b| [a.eq(b).select(g, 0.0)]),
            Slope::Larger => {
                map!(simd, [dx], |g, a, b| [a.lt(b).select(0.0, a.eq(b).select(g * 0.5, g))])
            }
        })
    });
    Ok(dx.finish())
}
