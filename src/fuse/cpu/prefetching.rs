//! Has the next block arrive from memory while this one is computed.

use super::code::{Pass, Role};
use super::machine::{Instruction, Opcode};
use super::streams::Values;
use super::worker::Work;
use crate::cpu::Real;

/// A larger block would push the one before it out of the L2 cache.
const LARGEST_BLOCK_BYTES: usize = 64 << 10;
/// How far ahead to fetch within a block.
const NEARBY_BYTES: usize = 4096;

/// Gives each tensor in memory a prefetch. A pass that finds all its values in the cache would leave the memory
/// idle, so the passes share them out by the time that they take.
pub(super) fn add_to<A: Real>(work: &mut Work<A>) {
    let mut loads = vec![0; work.passes.len()];
    let times: Vec<usize> = work.passes.iter().map(time_of).collect();
    let is_one_pass = work.passes.iter().filter(|pass| pass.is_wide).count() == 1;
    for (place, &role) in work.roles.iter().enumerate() {
        let is_fetched = matches!(role, Role::Source(at) if matches!(work.readings[at].values, Values::UnderResult(_)));
        let Some(stride) = work.stride_in_memory(role).filter(|_| !is_fetched) else { continue };
        let block_bytes = work.rows.per_block * work.rows.tiling.width * size_of::<A>();
        let to_next_block = u32::try_from(work.rows.per_block * stride * size_of::<A>());
        let (pass, ahead) = match to_next_block {
            Ok(bytes) if block_bytes <= LARGEST_BLOCK_BYTES && !is_one_pass => {
                ((0..times.len()).max_by_key(|&pass| times[pass] * 100 / (loads[pass] + 1)), bytes)
            }
            _ => (
                work.passes.iter().position(|pass| pass.moving.contains(&place)),
                NEARBY_BYTES as u32,
            ),
        };
        let Some(pass) = pass else { continue };
        loads[pass] += 1;
        let Pass { instructions, moving, .. } = &mut work.passes[pass];
        let fetch = Instruction { b: ahead, ..Instruction::new(Opcode::Prefetch, &[place]) };
        // Spread out, they do not wait for each other.
        instructions.insert(instructions.len() * (loads[pass] - 1) / 4 % instructions.len(), fetch);
        if !moving.contains(&place) {
            moving.push(place);
        }
    }
}

/// Roughly, in simple instructions for each element.
fn time_of(pass: &Pass) -> usize {
    let time = |instruction: &Instruction| match instruction.opcode {
        Opcode::Exp | Opcode::Tanh | Opcode::Sigmoid | Opcode::Erf | Opcode::Call | Opcode::Pow => {
            12
        }
        Opcode::Div | Opcode::DivInto | Opcode::Sqrt => 4,
        _ => 1,
    };
    if pass.is_wide { pass.instructions.iter().map(time).sum() } else { 0 }
}
