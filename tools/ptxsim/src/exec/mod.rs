//! Runs a grid: its blocks in turn, and a block's warps in turn from one barrier to the next.

mod access;
mod collective;
mod copies;
mod matrix;
mod registers;
mod shape;
mod storage;
mod warp;

pub use shape::{MAX_BLOCK, MAX_GRID, MAX_OPT_IN_BYTES, MAX_SHARED_BYTES, MAX_THREADS, Shape};

use crate::memory::race::{Clock, Thread};
use crate::ptx::{Kernel, Op, Vote};
use crate::traffic::Traffic;
use crate::{Result, WARP_SIZE};
use registers::{RegisterFile, lanes};
use storage::Storage;
use warp::Warp;

struct Launch<'a> {
    kernel: &'a Kernel,
    storage: Storage<'a>,
    clock: Clock,
    traffic: Traffic,
    /// Files of warps that have exited. A kernel without barriers gets by with one.
    spare_registers: Vec<RegisterFile>,
}

/// `shape` must have passed [`Shape::check`].
pub fn run(kernel: &Kernel, shape: Shape, arguments: &[&[u8]]) -> Result<Traffic> {
    let blocks = shape.blocks();
    if blocks > Thread::MAX_BLOCKS {
        return Err(format!("the simulator runs at most {} blocks", Thread::MAX_BLOCKS));
    }
    let mut launch = Launch {
        kernel,
        storage: Storage::new(kernel, shape, arguments),
        clock: Clock::default(),
        traffic: shape.traffic(),
        spare_registers: vec![],
    };
    for block in 0..blocks as u32 {
        launch.run_block(shape, block)?;
    }
    launch.storage.finish();
    Ok(Traffic { distinct_loaded: launch.storage.distinct_bytes_read(), ..launch.traffic })
}

impl Launch<'_> {
    fn run_block(&mut self, shape: Shape, block: u32) -> Result<()> {
        self.storage.start_block();
        self.synchronize_block();
        let mut waiting = vec![];
        for first_thread in (0..shape.threads()).step_by(WARP_SIZE) {
            let mut registers =
                self.spare_registers.pop().unwrap_or_else(|| RegisterFile::new(self.kernel));
            registers.locate(self.kernel, shape, block, first_thread);
            let warp = Warp::new(registers, block, first_thread, shape.threads());
            self.advance(warp, &mut waiting)?;
        }
        while !waiting.is_empty() {
            self.pass_barrier(&mut waiting)?;
            for warp in std::mem::take(&mut waiting) {
                self.advance(warp, &mut waiting)?;
            }
        }
        Ok(())
    }

    /// Runs a warp until it exits, or until it reaches a barrier and joins `waiting`.
    fn advance(&mut self, mut warp: Warp, waiting: &mut Vec<Warp>) -> Result<()> {
        self.clock.warp_synced = self.clock.block_synced;
        self.run_warp(&mut warp)?;
        if warp.at_barrier.is_empty() {
            self.spare_registers.push(warp.registers);
        } else {
            waiting.push(warp);
        }
        Ok(())
    }

    fn synchronize_block(&mut self) {
        self.clock.now += 1;
        self.clock.block_synced = self.clock.now;
    }

    fn pass_barrier(&mut self, warps: &mut [Warp]) -> Result<()> {
        let position = warps[0].at_barrier[0].position;
        let barrier = &self.kernel.code[position];
        let mut groups = warps.iter().flat_map(|warp| &warp.at_barrier);
        if let Some(stray) = groups.find(|group| group.position != position) {
            let other = &self.kernel.code[stray.position];
            return Err(format!("threads wait at different barriers: {barrier} and {other}"));
        }
        if let Op::Barrier(Some(vote)) = barrier.op {
            let (mut voters, mut ayes) = (0, 0);
            for warp in warps.iter() {
                voters += lanes(warp.live).count() as u64;
                ayes += lanes(warp.registers.truths(barrier.inputs[0]) & warp.live).count() as u64;
            }
            let result = match vote {
                Vote::All => u64::from(ayes == voters),
                Vote::Any => u64::from(ayes != 0),
                Vote::Uniform => u64::from(ayes == 0 || ayes == voters),
                Vote::Ballot => ayes,
            };
            for warp in warps.iter_mut() {
                warp.registers.set(barrier.outputs[0], &[result; WARP_SIZE], warp.live);
            }
        }
        warps.iter_mut().for_each(Warp::leave_barrier);
        self.synchronize_block();
        Ok(())
    }
}

/// An error in one lane of the running warp.
struct Fault {
    lane: usize,
    message: String,
}

impl Fault {
    fn new(lane: usize, message: impl Into<String>) -> Self {
        Self { lane, message: message.into() }
    }
}
