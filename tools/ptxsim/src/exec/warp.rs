//! Runs one warp. When its lanes diverge, those earliest in the code go first, so that the others
//! wait where the paths meet again.

use super::copies::Copies;
use super::registers::{Mask, RegisterFile, lanes};
use super::{Fault, Launch, collective, matrix};
use crate::memory::race::Thread;
use crate::ptx::{Collective, Instruction, Op};
use crate::{Result, WARP_SIZE};

/// A warp that branches more often than this is taken to be stuck.
const MAX_BRANCHES: u32 = 20_000_000;

/// Lanes that are at the same instruction.
#[derive(Clone, Copy)]
pub struct Group {
    pub position: usize,
    mask: Mask,
}

pub struct Warp {
    pub registers: RegisterFile,
    pub copies: Copies,
    block: u32,
    pub first_thread: usize,
    /// The lanes that have not exited.
    pub live: Mask,
    ready: Vec<Group>,
    /// Groups at a collective instruction, waiting for the rest of its members.
    parked: Vec<Group>,
    pub at_barrier: Vec<Group>,
    branches: u32,
}

impl Warp {
    pub fn new(registers: RegisterFile, block: u32, first_thread: usize, threads: usize) -> Self {
        let live = Mask::MAX >> WARP_SIZE.saturating_sub(threads - first_thread);
        let ready = vec![Group { position: 0, mask: live }];
        let (parked, at_barrier, copies) = (vec![], vec![], Copies::default());
        Self {
            registers,
            copies,
            block,
            first_thread,
            live,
            ready,
            parked,
            at_barrier,
            branches: 0,
        }
    }

    pub fn thread(&self, lane: usize) -> Thread {
        Thread::new(self.block, self.first_thread + lane)
    }

    pub fn leave_barrier(&mut self) {
        let moved_on = |group: Group| Group { position: group.position + 1, ..group };
        self.ready.extend(self.at_barrier.drain(..).map(moved_on));
    }

    fn earliest_ready(&self) -> Option<usize> {
        self.ready.iter().map(|group| group.position).min()
    }

    fn make_ready(&mut self, position: usize, mask: Mask) {
        if mask != 0 {
            self.ready.push(Group { position, mask });
        }
    }

    /// The lanes of `mask` that pass the instruction's guard.
    #[inline(always)]
    fn active(&self, instruction: &Instruction, mask: Mask) -> Mask {
        match instruction.guard {
            None => mask,
            Some((predicate, true)) => mask & self.registers.truths(predicate),
            Some((predicate, false)) => mask & !self.registers.truths(predicate),
        }
    }
}

/// Removes the groups at `position`, and returns their lanes.
fn take_at(groups: &mut Vec<Group>, position: usize) -> Mask {
    let taken = groups.extract_if(.., |group| group.position == position);
    taken.fold(0, |mask, group| mask | group.mask)
}

impl Launch<'_> {
    /// Runs until every lane has exited or reached a barrier.
    pub(super) fn run_warp(&mut self, warp: &mut Warp) -> Result<()> {
        let code = &self.kernel.code;
        while let Some(position) = warp.earliest_ready() {
            let mut group = Group { position, mask: take_at(&mut warp.ready, position) };
            self.run_group(warp, &mut group).map_err(|Fault { lane, message }| {
                format!("{message}; {} at {}", warp.thread(lane), code[group.position])
            })?;
        }
        warp.parked.first().map_or(Ok(()), |group| {
            Err(format!("deadlock: part of the member mask never reaches {}", code[group.position]))
        })
    }

    /// Runs until the group branches, has to wait or catches up with another group.
    fn run_group(&mut self, warp: &mut Warp, group: &mut Group) -> Result<(), Fault> {
        let kernel = self.kernel;
        let next_group = warp.earliest_ready().unwrap_or(usize::MAX);
        while group.position < next_group {
            let instruction = &kernel.code[group.position];
            let Instruction { op, inputs, outputs, .. } = instruction;
            if matches!(op, Op::Collective(_)) {
                group.mask |= take_at(&mut warp.parked, group.position);
            }
            let active = warp.active(instruction, group.mask);
            let registers = &mut warp.registers;
            match op {
                _ if active == 0 => {}
                Op::Compute(operation) => {
                    let result = operation(registers.operands(inputs));
                    registers.set(outputs[0], &result, active);
                }
                Op::ComputeWithCarry(operations) => {
                    let results =
                        operations.each_ref().map(|part| part(registers.operands(inputs)));
                    registers.set(outputs[0], &results[0], active);
                    registers.set(outputs[1], &results[1], active);
                }
                Op::Pack(bits) => {
                    let mut whole = [0; WARP_SIZE];
                    for &input in inputs.iter().rev() {
                        for (whole, part) in whole.iter_mut().zip(&registers[input]) {
                            *whole = *whole << bits | part & ((1 << bits) - 1);
                        }
                    }
                    registers.set(outputs[0], &whole, active);
                }
                Op::Unpack(bits) => {
                    let whole = registers[inputs[0]];
                    for (index, &output) in outputs.iter().enumerate() {
                        registers.set(output, &whole.map(|value| value >> (index * bits)), active);
                    }
                }
                Op::ActiveMask => registers.set(outputs[0], &[active.into(); WARP_SIZE], active),
                Op::Memory(place) => self.access(warp, instruction, place, active)?,
                &Op::MultiplyMatrices(ty) => matrix::multiply(registers, instruction, ty, active)?,
                &Op::LoadMatrices { offset, transposed } => {
                    self.load_matrices(warp, instruction, (offset, transposed), active)?
                }
                &Op::StartCopy { offsets, width } => {
                    self.start_copy(warp, instruction, (offsets, width), active)?
                }
                Op::CommitCopies => warp.copies.commit(active),
                &Op::AwaitCopies(spared) => self.await_copies(warp, spared, active)?,
                Op::Collective(kind) => {
                    if !collective::all_arrived(registers, instruction, active, warp.live)? {
                        warp.parked.push(*group);
                        return Ok(());
                    }
                    if matches!(kind, Collective::Sync) {
                        self.clock.now += 1;
                        self.clock.warp_synced = self.clock.now;
                    }
                    collective::exchange(registers, instruction, kind, active)?;
                }
                _ => return self.divert(warp, *group, active),
            }
            group.position += 1;
        }
        warp.ready.push(*group);
        Ok(())
    }

    /// Runs a control-flow instruction, which takes the `active` lanes out of their group.
    fn divert(&self, warp: &mut Warp, group: Group, active: Mask) -> Result<(), Fault> {
        let (instruction, labels) = (&self.kernel.code[group.position], &self.kernel.labels);
        let fault = |message| Err(Fault::new(active.trailing_zeros() as usize, message));
        warp.branches += 1;
        match &instruction.op {
            _ if warp.branches > MAX_BRANCHES => return fault("endless loop"),
            Op::Branch(label) => warp.make_ready(labels[*label], active),
            Op::Switch(table) => {
                for lane in lanes(active) {
                    let index = warp.registers[instruction.inputs[0]][lane] as u32;
                    let label = (table.get(index as usize))
                        .ok_or_else(|| Fault::new(lane, "branch index out of range"))?;
                    warp.make_ready(labels[*label], 1 << lane);
                }
            }
            Op::Barrier(_) => warp.at_barrier.push(Group { mask: active, ..group }),
            Op::Exit => {
                warp.live &= !active;
                // A collective does not wait for lanes that have exited.
                warp.ready.append(&mut warp.parked);
            }
            Op::Trap(reason) => return fault(reason),
            _ => return fault("unsupported instruction"),
        }
        warp.make_ready(group.position + 1, group.mask & !active);
        Ok(())
    }
}
