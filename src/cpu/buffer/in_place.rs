//! Changing a storage of any float dtype through slices of the compute type.

use std::mem::MaybeUninit;

use candle_core::{CpuStorage, Result};

use super::Input;
use crate::cpu::simd::{Half, Real};
use crate::cpu::{BLOCK, JOB, pool};

/// Calls `kernel` on blocks of the first `len` values of `target`, `states` and `input`, in
/// parallel. The states are of the compute type. A half target is widened, and rounded again.
pub(crate) fn modify<A: Real, const K: usize>(
    len: usize,
    target: &mut CpuStorage,
    states: [&mut CpuStorage; K],
    input: &Input,
    kernel: impl Fn(&mut [A], [&mut [A]; K], &[A]) + Sync,
) -> Result<()> {
    let mut states = states.map(|state| wide::<A>(state)[..len].chunks_mut(JOB));
    let parts: Vec<Part<A>> = match target {
        CpuStorage::F16(halves) => halves[..len].chunks_mut(JOB).map(Part::F16).collect(),
        CpuStorage::BF16(halves) => halves[..len].chunks_mut(JOB).map(Part::BF16).collect(),
        target => wide(target)[..len].chunks_mut(JOB).map(Part::Wide).collect(),
    };
    let jobs = parts
        .into_iter()
        .map(|part| (part, states.each_mut().map(|state| state.next().unwrap_or_default())));
    pool::run(len, jobs.collect(), &|job, (mut part, mut states)| {
        let (mut widened, mut input) = (Vec::new(), input.reader());
        let job_len = JOB.min(len - job * JOB);
        for start in (0..job_len).step_by(BLOCK) {
            let block = start..job_len.min(start + BLOCK);
            let input = input.read(job * JOB + start, block.len());
            let states = states.each_mut().map(|state| &mut state[block.clone()]);
            let change = |values: &mut [A]| kernel(values, states, input);
            match &mut part {
                Part::Wide(values) => change(&mut values[block]),
                Part::F16(halves) => through(&mut halves[block], &mut widened, change),
                Part::BF16(halves) => through(&mut halves[block], &mut widened, change),
            }
        }
    });
    Ok(())
}

enum Part<'a, A> {
    Wide(&'a mut [A]),
    F16(&'a mut [half::f16]),
    BF16(&'a mut [half::bf16]),
}

/// The values of a storage that holds the compute type.
pub(crate) fn wide<A: Real>(storage: &mut CpuStorage) -> &mut Vec<A> {
    let values: &mut dyn std::any::Any = match storage {
        CpuStorage::F32(values) => values,
        CpuStorage::F64(values) => values,
        other => other,
    };
    values.downcast_mut::<Vec<A>>().expect("the op has checked its dtypes")
}

fn through<H: Half, A: Real>(
    halves: &mut [H],
    widened: &mut Vec<A>,
    change: impl FnOnce(&mut [A]),
) {
    widened.resize(halves.len(), A::default());
    H::widen(halves, widened);
    change(widened);
    // SAFETY: the layouts are the same, and `narrow` writes only initialised values.
    H::narrow(widened, unsafe { &mut *(std::ptr::from_mut(halves) as *mut [MaybeUninit<H>]) });
}
