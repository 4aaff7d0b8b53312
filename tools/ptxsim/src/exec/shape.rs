//! A launch's dimensions, and CUDA's limits on them.

use crate::ptx::{Kernel, Space};
use crate::traffic::Traffic;
use crate::{Result, WARP_SIZE};
use std::sync::atomic::Ordering::Relaxed;

pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_THREADS: usize = 1024;
pub const MAX_SHARED_BYTES: usize = 48 << 10;
/// The least that any GPU from sm_80 on gives a kernel which asks.
pub const MAX_OPT_IN_BYTES: usize = 99 << 10;

#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
}

impl Shape {
    pub fn blocks(self) -> u64 {
        self.grid.into_iter().map(u64::from).product()
    }

    /// Threads in one block.
    pub fn threads(self) -> usize {
        self.block.into_iter().product::<u32>() as usize
    }

    /// That of a launch which has not moved anything yet.
    pub fn traffic(self) -> Traffic {
        let warps_per_block = self.threads().div_ceil(WARP_SIZE) as u64;
        Traffic { warps_per_block, blocks: self.blocks(), ..Traffic::default() }
    }

    pub fn check(self, kernel: &Kernel) -> Result<()> {
        let Self { grid, block, .. } = self;
        let fits = |sizes: [u32; 3], limits: [u32; 3]| {
            sizes.into_iter().zip(limits).all(|(size, limit)| (1..=limit).contains(&size))
        };
        let max_threads = kernel.max_threads.map_or(MAX_THREADS, |max| MAX_THREADS.min(max as _));
        let static_bytes: usize = kernel.sizes(Space::Shared).sum();
        let shared_bytes = static_bytes + self.dynamic_shared_bytes;
        let allowed = MAX_SHARED_BYTES.max(static_bytes + kernel.opted_in_bytes.load(Relaxed));
        let problem = if !fits(grid, MAX_GRID) {
            format!("grid {grid:?} is empty or exceeds {MAX_GRID:?}")
        } else if !fits(block, MAX_BLOCK) {
            format!("block {block:?} is empty or exceeds {MAX_BLOCK:?}")
        } else if self.threads() > max_threads {
            format!("block {block:?} exceeds the kernel's limit of {max_threads} threads")
        } else if let Some(required) = kernel.required_block.filter(|required| *required != block) {
            format!("block {block:?} is not the required {required:?}")
        } else if shared_bytes > allowed {
            format!("{shared_bytes} bytes of shared memory exceed {allowed}")
        } else {
            return Ok(());
        };
        Err(format!("invalid launch: {problem}"))
    }
}

/// The coordinate along `axis` of item number `index`, where x varies fastest.
pub fn coordinate(index: u32, sizes: [u32; 3], axis: usize) -> u32 {
    sizes[..axis].iter().fold(index, |index, size| index / size) % sizes[axis]
}
