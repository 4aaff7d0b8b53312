use candle_core::{CpuStorage, Result, Storage, Tensor};

use crate::base::Fibers;
use crate::cpu::{
    Input, Output, Real, Stored, Values, Walk, map, modify, storage_from, sum, update, values,
    vectorized, with_stored,
};

pub(in crate::primitives) fn total<A: Real>(x: &Tensor, squares: bool) -> Result<Storage> {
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

pub(super) fn fiber_sums<A: Real>(x: &Tensor, fibers: Fibers) -> Result<Storage> {
    let jobs =
        Walk::new(fibers).run::<A, Vec<A>, 1, 0>([&Input::new(x)?], [], |block, [], sums| {
            vectorized!(|simd| for (strip, [x]) in block.strips() {
                strip.push(strip.sum(sum!(simd, |x| [x])[0]), sums);
            })
        });
    Ok(Storage::Cpu(A::to_cpu_storage_owned(jobs.concat())))
}

pub(in crate::primitives) fn scaled<A: Real>(x: &Tensor, factor: f64) -> Result<Storage> {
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
    modify(len, [Values::new(x, None)], &Input::absent(), &|[x]: [&mut [A]; 1], _| {
        x.iter_mut().for_each(|x| *x *= factor)
    });
    Ok(())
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

pub(in crate::primitives) fn add_into<A: Real>(
    total: &mut CpuStorage,
    addend: &Tensor,
    factor: f64,
) -> Result<()> {
    let (total, input) = (Values::<A>::new(total, None), Input::new(addend)?);
    modify(addend.elem_count(), [total], &input, &|[total], addend| {
        vectorized!(|simd| {
            update!(simd, [total], |addend| ([addend.mul_add(factor, total)], []));
        })
    });
    Ok(())
}
