//! `cp.async`. A copy may land at any time from its start until its thread waits for it. So it counts as
//! a write at both times, and in between its destination counts as unwritten.

use super::access::count;
use super::registers::{Mask, lanes};
use super::warp::Warp;
use super::{Fault, Launch};
use crate::memory::race::Access;
use crate::ptx::{Instruction, Space};
use crate::{Result, WARP_SIZE};

/// A warp's copies that are on their way.
#[derive(Default)]
pub struct Copies {
    pending: Vec<Copy>,
    /// How many groups each lane has committed.
    groups: [u32; WARP_SIZE],
}

struct Copy {
    lane: usize,
    group: u32,
    to: u64,
    bytes: [u8; 16],
    width: usize,
}

impl Copies {
    pub fn commit(&mut self, active: Mask) {
        lanes(active).for_each(|lane| self.groups[lane] += 1);
    }
}

impl Launch<'_> {
    pub(super) fn start_copy(
        &mut self,
        warp: &mut Warp,
        Instruction { inputs, .. }: &Instruction,
        (offsets, width): ([u64; 2], usize),
        active: Mask,
    ) -> Result<(), Fault> {
        let [to, from] = [0, 1]
            .map(|end| warp.registers[inputs[end]].map(|base| base.wrapping_add(offsets[end])));
        let mut reading = 0;
        for lane in lanes(active) {
            let (mut bytes, filled) = ([0; 16], warp.registers[inputs[2]][lane] as u32 as usize);
            if filled == width {
                reading |= 1 << lane;
                self.touch(
                    warp,
                    lane,
                    (Space::Global, from[lane], width),
                    Access::Read,
                    |region, at| {
                        region.read(at, width).map(|source| bytes[..width].copy_from_slice(source))
                    },
                )?;
            } else if filled != 0 {
                return Err(Fault::new(
                    lane,
                    format!("unsupported copy of {filled} of {width} bytes"),
                ));
            }
            self.touch(
                warp,
                lane,
                (Space::Shared, to[lane], width),
                Access::Write,
                |region, at| region.forget_part(at, width),
            )?;
            let group = warp.copies.groups[lane];
            warp.copies.pending.push(Copy { lane, group, to: to[lane], bytes, width });
        }
        count(&mut self.traffic, Access::Read, (&from, width), reading);
        Ok(())
    }

    pub(super) fn await_copies(
        &mut self,
        warp: &mut Warp,
        spared: u32,
        active: Mask,
    ) -> Result<(), Fault> {
        let Copies { pending, groups } = &mut warp.copies;
        let is_due = |copy: &mut Copy| {
            active >> copy.lane & 1 == 1 && copy.group + spared < groups[copy.lane]
        };
        for Copy { lane, to, bytes, width, .. } in
            pending.extract_if(.., is_due).collect::<Vec<_>>()
        {
            self.touch(warp, lane, (Space::Shared, to, width), Access::Write, |region, at| {
                region.overwrite(at, width).map(|target| target.copy_from_slice(&bytes[..width]))
            })?;
        }
        Ok(())
    }
}
