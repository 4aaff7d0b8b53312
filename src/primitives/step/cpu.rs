use candle_core::{CpuStorage, Result, Tensor};

use super::{Formula, Moment, Update};
use crate::cpu::{Bytes, Input, Real, Values, Vector, modify, update, vectorized};
use crate::primitives::in_place;

/// `var` is the update's variable, or a copy of it on the host.
pub(super) fn apply<A: Real>(var: &Tensor, update: &Update, factor: f64) -> Result<()> {
    let (remainders, gradient) = (update.state.remainders.as_ref(), Input::new(&update.gradient)?);
    let moments = update.moments().iter().flat_map(Moment::parts);
    let tensors: Vec<_> = [Some(var), remainders].into_iter().chain(moments).flatten().collect();
    all_in_place(&tensors, Vec::new(), &|storages| {
        let mut storages = storages.into_iter();
        let mut next = || storages.next().expect("one for each tensor");
        let p = Values::<A>::new(next(), remainders.map(|_| next()));
        let [m, v] = [0, 1].map(|which| match update.moments().get(which) {
            Some(Moment::Wide(_)) => Values::new(next(), None),
            Some(Moment::Bytes { .. }) => {
                Values::Bytes(Bytes::new([next(), next()], which == 0, update.seed(which)))
            }
            None => Values::Absent,
        });
        let formula = update.formula;
        modify(var.elem_count(), [p, m, v], &gradient, &|values, g| {
            block(formula, values, g, factor)
        });
    })
}

fn block<A: Real>(formula: Formula, [p, m, v]: [&mut [A]; 3], g: &[A], factor: f64) {
    vectorized!(|simd| match formula {
        Formula::Adam { blend1, blend2, decay, rate, unbias, eps } => {
            update!(simd, [p, m, v], |g| {
                let g = g * factor;
                let m = (g - m).mul_add(blend1, m);
                let v = (g * blend2).mul_add(g, v * (1.0 - blend2));
                ([(m / v.sqrt().mul_add(unbias, eps)).mul_add(-rate, p * decay), m, v], [])
            });
        }
        Formula::Momentum { weight_decay, momentum, rate_of_g, rate_of_m } => {
            update!(simd, [p, m], |g| {
                let g = g * factor + Vector::splat(simd, weight_decay).weigh(p);
                let m = m.mul_add(momentum, g);
                ([p - g.mul_add(rate_of_g, m * rate_of_m), m], [])
            });
        }
        Formula::Descent { weight_decay, rate } => {
            update!(simd, [p], |g| {
                let g = g * factor + Vector::splat(simd, weight_decay).weigh(p);
                ([p - g * rate], [])
            });
        }
    })
}

/// Calls `change` with the storages that are `held`, followed by those of `tensors`.
fn all_in_place(
    tensors: &[&Tensor],
    held: Vec<&mut CpuStorage>,
    change: &dyn Fn(Vec<&mut CpuStorage>),
) -> Result<()> {
    let Some((first, rest)) = tensors.split_first() else {
        change(held);
        return Ok(());
    };
    in_place(first, |storage| {
        let mut held = held;
        held.push(storage.on_cpu());
        all_in_place(rest, held, change)
    })
}
