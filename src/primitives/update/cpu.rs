use candle_core::{CpuStorage, Result, Storage, Tensor};

use super::AdamStep;
use crate::cpu::{
    Input, Output, Real, Stored, Walk, map, modify, storage_from, sum, update, values, vectorized,
    with_stored,
};

pub(super) fn total<A: Real>(x: &Tensor, squares: bool) -> Result<Storage> {
    let jobs = Walk::elements(x.elem_count()).run::<A, f64, 1, 0>(
        [&Input::new(x)?],
        [],
        |block, [], total| {
            let [x] = block.inputs;
            *total +=
                vectorized!(|simd| sum!(simd, |x| [if squares { x * x } else { x }])[0].total());
        },
    );
    Ok(storage_from(A::DTYPE, [jobs.iter().sum()]))
}

pub(super) fn scaled<A: Real>(x: &Tensor, factor: f64) -> Result<Storage> {
    let mut y = Output::like(x)?;
    Walk::elements(x.elem_count()).run::<A, (), 1, 1>(
        [&Input::new(x)?],
        [&mut y],
        |block, [y], _| {
            let [x] = block.inputs;
            vectorized!(|simd| map!(simd, [y], |x| [x * factor]))
        },
    );
    Ok(y.finish())
}

pub(super) fn scale<A: Real>(x: &mut CpuStorage, len: usize, factor: &Tensor) -> Result<()> {
    let factor = values::<A>(factor)?[0];
    if factor.to_f64() == 1.0 {
        return Ok(());
    }
    modify(len, x, [], &Input::absent(), |x: &mut [A], [], _| {
        x.iter_mut().for_each(|x| *x *= factor)
    })
}

pub(super) fn add<A: Real>(a: &Tensor, b: &Tensor) -> Result<Storage> {
    with_stored!(a.dtype(), self::add_as::<A, _>(a, b))
}

fn add_as<A: Real, T: Stored<Real = A>>(a: &Tensor, b: &Tensor) -> Result<Storage> {
    let (inputs, mut sum) = ([&Input::new(a)?, &Input::new(b)?], Output::like(a)?);
    Walk::elements(a.elem_count()).run::<T, (), 2, 1>(inputs, [&mut sum], |block, [sum], _| {
        let [a, b] = block.inputs;
        vectorized!(|simd| map!(simd, [sum], |a, b| [a + b]))
    });
    Ok(sum.finish())
}

pub(super) fn add_into<A: Real>(total: &mut CpuStorage, addend: &Tensor) -> Result<()> {
    modify::<A, 0>(addend.elem_count(), total, [], &Input::new(addend)?, |total, [], addend| {
        vectorized!(|simd| {
            update!(simd, [total], |addend| ([total + addend], []));
        })
    })
}

pub(super) fn adamw<A: Real>(
    p: &mut CpuStorage,
    moments: [&mut CpuStorage; 2],
    gradient: &Tensor,
    step: AdamStep,
) -> Result<()> {
    let AdamStep { blend1, blend2, decay, rate, unbias, eps } = step;
    modify::<A, 2>(gradient.elem_count(), p, moments, &Input::new(gradient)?, |p, [m, v], g| {
        vectorized!(|simd| {
            update!(simd, [p, m, v], |g| {
                let (m, v) =
                    ((g - m).mul_add(blend1, m), (g * blend2).mul_add(g, v * (1.0 - blend2)));
                ([(m / v.sqrt().mul_add(unbias, eps)).mul_add(-rate, p * decay), m, v], [])
            });
        })
    })
}
