//! Shrinks the register file. nvcc uses a new register for nearly every value, and at 256 bytes
//! each they would overflow the cache and make small launches slow to set up.

use super::kernel::Register;
use super::{Instruction, Kernel};

#[derive(Clone, Copy, PartialEq)]
enum Lifetime {
    Unused,
    /// Set at `first` and dead after `last`, with no way into the code between them.
    Temporary {
        first: usize,
        last: usize,
    },
    Lasting,
}

/// Renumbers the registers so that temporaries share a number when their lives do not overlap.
pub fn compact(kernel: &mut Kernel) {
    let lifetimes = lifetimes(kernel);
    let mut count = 0;
    let mut fresh = || {
        count += 1;
        count - 1
    };
    let mut renamed: Vec<_> = lifetimes
        .iter()
        .map(|lifetime| (*lifetime == Lifetime::Lasting).then(&mut fresh))
        .collect();
    let (mut free, mut dying) = (vec![], vec![]);
    for (position, instruction) in kernel.code.iter_mut().enumerate() {
        for (register, _) in operands(instruction) {
            let old = *register;
            *register = *renamed[old].get_or_insert_with(|| free.pop().unwrap_or_else(&mut fresh));
            let dies =
                matches!(lifetimes[old], Lifetime::Temporary { last, .. } if last == position);
            if dies && !dying.contains(register) {
                dying.push(*register);
            }
        }
        free.append(&mut dying);
    }
    let rename = |register: &mut Register| renamed[*register].map(|new| *register = new).is_some();
    kernel.constants.retain_mut(|(register, _)| rename(register));
    kernel.specials.retain_mut(|(register, _)| rename(register));
    kernel.register_count = count;
}

fn lifetimes(kernel: &mut Kernel) -> Vec<Lifetime> {
    let mut is_target = vec![false; kernel.code.len()];
    for &position in &kernel.labels {
        is_target[position] = true;
    }
    let mut lifetimes = vec![Lifetime::Unused; kernel.register_count];
    let mut last_target = 0;
    for (position, instruction) in kernel.code.iter_mut().enumerate() {
        if is_target[position] {
            last_target = position;
        }
        for (&mut register, overwritten) in operands(instruction) {
            lifetimes[register] = match lifetimes[register] {
                Lifetime::Unused if overwritten => {
                    Lifetime::Temporary { first: position, last: position }
                }
                Lifetime::Temporary { first, .. } if first >= last_target => {
                    Lifetime::Temporary { first, last: position }
                }
                _ => Lifetime::Lasting,
            };
        }
    }
    lifetimes
}

/// Each register of the instruction, reads first, and whether it is overwritten for certain.
fn operands(instruction: &mut Instruction) -> impl Iterator<Item = (&mut Register, bool)> {
    let unguarded = instruction.guard.is_none();
    let guard = instruction.guard.iter_mut().map(|(predicate, _)| predicate);
    let reads = guard.chain(&mut instruction.inputs).map(|register| (register, false));
    reads.chain(instruction.outputs.iter_mut().map(move |register| (register, unguarded)))
}
