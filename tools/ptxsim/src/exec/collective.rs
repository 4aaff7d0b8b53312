//! Instructions that pass values between the lanes of a warp.

use super::Fault;
use super::registers::{Mask, RegisterFile, lanes};
use crate::ptx::{Collective, Instruction, Shuffle, Vote};
use crate::{Lanes, Result, WARP_SIZE};

fn member_masks(registers: &RegisterFile, instruction: &Instruction) -> [Mask; WARP_SIZE] {
    registers[instruction.inputs[instruction.inputs.len() - 1]].map(|mask| mask as Mask)
}

/// Whether every live lane that the member masks name is among the `active` ones.
pub fn all_arrived(
    registers: &RegisterFile,
    instruction: &Instruction,
    active: Mask,
    live: Mask,
) -> Result<bool, Fault> {
    let members = member_masks(registers, instruction);
    let mut expected = 0;
    for lane in lanes(active) {
        if members[lane] >> lane & 1 == 0 {
            return Err(Fault::new(lane, "lane is not in its own member mask"));
        }
        expected |= members[lane];
    }
    Ok(expected & live & !active == 0)
}

pub fn exchange(
    registers: &mut RegisterFile,
    instruction: &Instruction,
    kind: &Collective,
    active: Mask,
) -> Result<(), Fault> {
    let members = member_masks(registers, instruction).map(|mask| mask & active);
    let Instruction { inputs, outputs, .. } = instruction;
    let mut results: [Lanes; 2] = [[0; WARP_SIZE]; 2];
    match kind {
        Collective::Sync => {}
        Collective::Shuffle(mode) => {
            let [values, selectors, bounds, _] = registers.operands(inputs);
            for lane in lanes(active) {
                let source = shuffle_source(*mode, lane, selectors[lane], bounds[lane]);
                let from = source.unwrap_or(lane);
                if members[lane] >> from & 1 == 0 {
                    return Err(Fault::new(lane, format!("shuffle reads inactive lane {from}")));
                }
                (results[0][lane], results[1][lane]) = (values[from], source.is_some().into());
            }
        }
        Collective::Vote(vote) => {
            let truths = registers.truths(inputs[0]);
            results[0] = members.map(|voters| match (vote, voters & truths) {
                (Vote::All, ayes) => u64::from(ayes == voters),
                (Vote::Any, ayes) => u64::from(ayes != 0),
                (Vote::Uniform, ayes) => u64::from(ayes == 0 || ayes == voters),
                (Vote::Ballot, ayes) => u64::from(ayes),
            });
        }
        Collective::Reduce(combine) => {
            // Each lane starts from its own value, and takes in each other member's in turn.
            let values = &registers[inputs[0]];
            results[0] = *values;
            for other in lanes(active) {
                let operand = &[values[other]; WARP_SIZE];
                let combined = combine([&results[0], operand, operand, operand]);
                for lane in lanes(members[other] & !(1 << other)) {
                    results[0][lane] = combined[lane];
                }
            }
        }
    }
    for (&output, result) in outputs.iter().zip(&results) {
        registers.set(output, result, active);
    }
    Ok(())
}

/// The lane to read, or `None` if that lies outside this lane's segment of the warp.
fn shuffle_source(mode: Shuffle, lane: usize, selector: u64, bounds: u64) -> Option<usize> {
    let (lane, selector) = (lane as i32, selector as i32 & 31);
    let (segment_mask, clamp) = (bounds as i32 >> 8 & 31, bounds as i32 & 31);
    let limit = lane & segment_mask | clamp & !segment_mask;
    let source = match mode {
        Shuffle::Up => lane - selector,
        Shuffle::Down => lane + selector,
        Shuffle::Butterfly => lane ^ selector,
        Shuffle::Index => lane & segment_mask | selector & !segment_mask,
    };
    let in_segment = if mode == Shuffle::Up { source >= limit } else { source <= limit };
    in_segment.then_some(source as usize)
}
