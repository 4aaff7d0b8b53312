//! Loads, stores and atomics.

use super::registers::{Mask, lanes};
use super::storage::{Storage, Target};
use super::warp::Warp;
use super::{Fault, Launch};
use crate::memory::race::{Access, Clock, Thread};
use crate::memory::{Region, heap};
use crate::number::{Kind, from_bytes};
use crate::ptx::{Instruction, Place, Space};
use crate::traffic::Traffic;
use crate::{Lanes, Result, WARP_SIZE};

const SECTOR_BYTES: u64 = 32;

/// One warp's execution of a memory instruction.
struct Request<'a> {
    instruction: &'a Instruction,
    place: &'a Place,
    addresses: Lanes,
    /// The bytes that each lane moves.
    width: usize,
    clock: Clock,
}

impl Launch<'_> {
    pub(super) fn access(
        &mut self,
        warp: &mut Warp,
        instruction: &Instruction,
        place: &Place,
        active: Mask,
    ) -> Result<(), Fault> {
        let Instruction { inputs, outputs, .. } = instruction;
        let valid_bits = valid_bits(place.space);
        let addresses =
            warp.registers[inputs[0]].map(|base| base.wrapping_add(place.offset) & valid_bits);
        let elements = match place.access {
            Access::Read => outputs.len(),
            Access::Write => inputs.len() - 1,
            Access::Atomic => 1,
        };
        let width = elements * place.ty.bytes();
        let request = Request { instruction, place, addresses, width, clock: self.clock };

        // The lanes nearly always share one target, which is then looked up and locked just once.
        let mut remaining = active;
        while let Some(first) = lanes(remaining).next() {
            let key = Storage::target_key(addresses[first]);
            let elsewhere =
                lanes(remaining).filter(|&lane| Storage::target_key(addresses[lane]) != key);
            let later = elsewhere.fold(0, |mask, lane| mask | 1 << lane);
            (self.storage)
                .with_target(addresses[first], |target| {
                    request.serve(warp, target, remaining & !later)
                })
                .map_err(|message| Fault::new(first, message))??;
            remaining = later;
        }
        if matches!(place.space, None | Some(Space::Global)) {
            count(&mut self.traffic, place.access, (&addresses, width), active);
        }
        Ok(())
    }

    /// Checks one lane's access to `width` bytes, and calls `visit` with their region and offset.
    pub(super) fn touch(
        &mut self,
        warp: &Warp,
        lane: usize,
        (space, address, width): (Space, u64, usize),
        access: Access,
        visit: impl FnOnce(&mut Region, u64) -> Result<()>,
    ) -> Result<(), Fault> {
        let (address, clock) = (address & valid_bits(Some(space)), self.clock);
        let checked = |mut target: Target| {
            if target.variable.map_or(Space::Global, |variable| variable.space) != space {
                return Err(format!("{space:?} access elsewhere"));
            }
            let offset = target.check((address, width), access, warp.thread(lane), clock)?;
            visit(target.region, offset as u64).map_err(|message| format!("{message} in {space:?}"))
        };
        self.storage
            .with_target(address, checked)
            .flatten()
            .map_err(|message| Fault { lane, message })
    }
}

/// A shared address may be in a 32-bit register, whose upper bits are garbage.
fn valid_bits(space: Option<Space>) -> u64 {
    if space == Some(Space::Shared) { 0xffff_ffff } else { u64::MAX }
}

impl Target<'_> {
    /// Returns the offset of an access.
    #[inline(always)]
    fn check(
        &mut self,
        (address, width): (u64, usize),
        access: Access,
        thread: Thread,
        clock: Clock,
    ) -> Result<usize> {
        let offset =
            Region::check_bounds(address.wrapping_sub(self.start), width, self.size)?.start;
        if address & (width as u64 - 1) != 0 {
            return Err(format!("misaligned {width}-byte access at offset {offset}"));
        }
        if let Some(history) = &mut self.history {
            history.record(access, offset, width, thread, clock)?;
        }
        Ok(offset)
    }
}

impl Request<'_> {
    fn serve(&self, warp: &mut Warp, mut target: Target, mask: Mask) -> Result<(), Fault> {
        let space = target.variable.map_or(Space::Global, |variable| variable.space);
        let name = target.variable.map_or("memory", |variable| variable.name);
        let fault = |lane, message| Fault::new(lane, format!("{message} in {space:?} {name}"));
        let first = mask.trailing_zeros() as usize;

        let read_only =
            target.variable.is_some() && space != Space::Shared && !space.is_per_thread();
        if read_only && self.place.access != Access::Read {
            return Err(fault(first, "unsupported write".into()));
        }
        match (self.place.space, space) {
            (Some(Space::Param | Space::Local), Space::Call) => {}
            (Some(stated), _) if stated != space => {
                return Err(fault(first, format!("{stated:?} access")));
            }
            _ => {}
        }

        // Every thread loads the same parameters, and in a small kernel that is most of its loads.
        let uniform =
            read_only && lanes(mask).all(|lane| self.addresses[lane] == self.addresses[first]);
        let served = if uniform { 1 << first } else { mask };
        match self.place.ty.bytes() {
            1 => self.transfer::<1>(warp, &mut target, served),
            2 => self.transfer::<2>(warp, &mut target, served),
            4 => self.transfer::<4>(warp, &mut target, served),
            _ => self.transfer::<8>(warp, &mut target, served),
        }
        .map_err(|Fault { lane, message }| fault(lane, message))?;
        if uniform {
            for &output in &self.instruction.outputs {
                let value = warp.registers[output][first];
                warp.registers.set(output, &[value; WARP_SIZE], mask);
            }
        }
        Ok(())
    }

    /// `SIZE` is that of one element. As a constant it turns each copy into a single move.
    fn transfer<const SIZE: usize>(
        &self,
        warp: &mut Warp,
        target: &mut Target,
        mask: Mask,
    ) -> Result<(), Fault> {
        let per_thread = target.variable.is_some_and(|variable| variable.space.is_per_thread());
        for lane in lanes(mask) {
            let copy_start = if per_thread { (warp.first_thread + lane) * target.size } else { 0 };
            let bytes = (self.addresses[lane], self.width);
            (target.check(bytes, self.place.access, warp.thread(lane), self.clock))
                .and_then(|offset| {
                    self.move_bytes::<SIZE>(warp, target.region, (copy_start + offset) as u64, lane)
                })
                .map_err(|message| Fault { lane, message })?;
        }
        Ok(())
    }

    #[inline(always)]
    fn move_bytes<const SIZE: usize>(
        &self,
        warp: &mut Warp,
        region: &mut Region,
        offset: u64,
        lane: usize,
    ) -> Result<()> {
        let Instruction { inputs, outputs, .. } = self.instruction;
        let (registers, ty) = (&mut warp.registers, self.place.ty);
        if let Some(update) = &self.place.update {
            let old = from_bytes(region.read(offset, SIZE)?);
            let (operand, last) = (&registers[inputs[1]], &registers[inputs[inputs.len() - 1]]);
            let new = update([&[old; WARP_SIZE], operand, last, last])[lane];
            region.overwrite(offset, SIZE)?.copy_from_slice(&new.to_le_bytes()[..SIZE]);
            if let Some(&output) = outputs.first() {
                registers[output][lane] = old;
            }
        } else if self.place.access == Access::Read {
            let elements = region.read(offset, self.width)?.as_chunks::<SIZE>().0;
            for (&output, element) in outputs.iter().zip(elements) {
                let value = from_bytes(element);
                registers[output][lane] =
                    if ty.kind == Kind::Signed { ty.extend(value) } else { value };
            }
        } else {
            let elements = region.overwrite(offset, self.width)?.as_chunks_mut::<SIZE>().0;
            for (&input, element) in inputs[1..].iter().zip(elements) {
                element.copy_from_slice(&registers[input][lane].to_le_bytes()[..SIZE]);
            }
        }
        Ok(())
    }
}

/// Adds the part of a request that went to the heap. An aligned access is in one sector.
pub fn count(
    traffic: &mut Traffic,
    access: Access,
    (addresses, width): (&Lanes, usize),
    active: Mask,
) {
    let (mut sectors, mut sector_count, mut highest) = ([0; WARP_SIZE], 0, 0);
    let mut bytes = 0;
    for address in lanes(active).map(|lane| addresses[lane]) {
        if heap::window(address) != 0 {
            bytes += width as u64;
            let sector = address / SECTOR_BYTES;
            // Addresses mostly ascend, which spares the search.
            if sector > highest || sector < highest && !sectors[..sector_count].contains(&sector) {
                sectors[sector_count] = sector;
                sector_count += 1;
                highest = highest.max(sector);
            }
        }
    }
    traffic.sectors += sector_count as u64;
    if access != Access::Write {
        traffic.loaded += bytes;
    }
    if access != Access::Read {
        traffic.stored += bytes;
    }
}
