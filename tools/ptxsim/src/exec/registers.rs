//! One warp's registers.

use super::shape::{Shape, coordinate};
use crate::ptx::{Kernel, Special};
use crate::{Lanes, WARP_SIZE};
use std::array;
use std::cell::RefCell;
use std::ops::{Index, IndexMut};

/// A set of lanes.
pub type Mask = u32;

/// A NaN of every float width and a wild pointer, so that the use of an unset register shows.
const POISON: u64 = 0x7ffd_7ffd_7ffd_7ffd;

pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

thread_local! {
    /// Page faults on fresh buffers would cost more than all the rest of a small launch.
    static BUFFERS: RefCell<Vec<Vec<Lanes>>> = const { RefCell::new(vec![]) };
}

pub struct RegisterFile(Vec<Lanes>);

impl RegisterFile {
    pub fn new(kernel: &Kernel) -> Self {
        let recycled = BUFFERS.try_with(|buffers| buffers.borrow_mut().pop());
        let mut registers = recycled.ok().flatten().unwrap_or_default();
        registers.clear();
        registers.resize(kernel.register_count, [POISON; WARP_SIZE]);
        for &(register, value) in &kernel.constants {
            registers[register] = [value; WARP_SIZE];
        }
        Self(registers)
    }

    /// Sets `%tid` and the like.
    pub fn locate(&mut self, kernel: &Kernel, shape: Shape, block: u32, first_thread: usize) {
        for &(register, special) in &kernel.specials {
            self[register] = match special {
                Special::ThreadIndex(axis) => array::from_fn(|lane| {
                    coordinate((first_thread + lane) as u32, shape.block, axis).into()
                }),
                Special::BlockSize(axis) => [shape.block[axis].into(); WARP_SIZE],
                Special::BlockIndex(axis) => {
                    [coordinate(block, shape.grid, axis).into(); WARP_SIZE]
                }
                Special::GridSize(axis) => [shape.grid[axis].into(); WARP_SIZE],
                Special::Lane => array::from_fn(|lane| lane as u64),
                Special::LowerLanes => array::from_fn(|lane| (1 << lane) - 1),
            };
        }
    }

    #[inline(always)]
    pub fn set(&mut self, register: usize, values: &Lanes, active: Mask) {
        let target = &mut self[register];
        if active == Mask::MAX {
            *target = *values;
        } else {
            lanes(active).for_each(|lane| target[lane] = values[lane]);
        }
    }

    /// The lanes in which a predicate is true.
    pub fn truths(&self, predicate: usize) -> Mask {
        let values = self[predicate].iter().enumerate();
        values.fold(0, |mask, (lane, value)| mask | (*value as Mask & 1) << lane)
    }

    /// The first four of `inputs`.
    #[inline(always)]
    pub fn operands(&self, inputs: &[usize]) -> [&Lanes; 4] {
        [&self[inputs[0]], &self[inputs[1]], &self[inputs[2]], &self[inputs[3]]]
    }
}

impl Drop for RegisterFile {
    fn drop(&mut self) {
        // While the thread is exiting there is no pool, and the buffer is simply freed.
        let _ = BUFFERS.try_with(|buffers| buffers.borrow_mut().push(std::mem::take(&mut self.0)));
    }
}

impl Index<usize> for RegisterFile {
    type Output = Lanes;

    fn index(&self, register: usize) -> &Lanes {
        &self.0[register]
    }
}

impl IndexMut<usize> for RegisterFile {
    fn index_mut(&mut self, register: usize) -> &mut Lanes {
        &mut self.0[register]
    }
}
