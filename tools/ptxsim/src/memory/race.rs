//! Finds data races within a launch. It asks whether a barrier lies between two accesses, so a race
//! shows whatever order the threads happen to run in.

use crate::Result;
use std::fmt;

/// A thread of the grid. The top bit marks it as making an atomic access.
#[derive(Clone, Copy, Default)]
pub struct Thread(u32);

impl Thread {
    pub const MAX_BLOCKS: u64 = 1 << 21;
    const ATOMIC: u32 = 1 << 31;

    pub fn new(block: u32, index: usize) -> Self {
        Self(block << 10 | index as u32)
    }

    fn is_atomic(self) -> bool {
        self.0 & Self::ATOMIC != 0
    }

    /// Zero for the same thread, below 32 within a warp and below 1024 within a block.
    fn distance(self, other: Self) -> u32 {
        (self.0 ^ other.0) & !Self::ATOMIC
    }
}

impl fmt::Display for Thread {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "block {} thread {}", (self.0 & !Self::ATOMIC) >> 10, self.0 & 1023)
    }
}

/// Ticks at every barrier. Time 0 means never.
#[derive(Clone, Copy, Default)]
pub struct Clock {
    pub now: u32,
    /// When the running block last passed `__syncthreads`, or started.
    pub block_synced: u32,
    /// When the running warp last passed any barrier.
    pub warp_synced: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    Atomic,
}

/// Which pairs of threads can race on a region.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Nobody,
    Block,
    Grid,
}

#[derive(Clone, Copy, Default)]
struct Stamp {
    thread: Thread,
    time: u32,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    write: Stamp,
    /// The newest reader and the unordered reader farthest from it, which stand in for all.
    reads: [Stamp; 2],
}

/// Only the pages that are touched get cells, so a small launch on a large buffer stays cheap.
const PAGE_BYTES: usize = 512;

#[derive(Clone, Default)]
struct Page {
    /// A cell is as wide as the narrowest access so far, so most accesses touch just one.
    cell_bits: u32,
    cells: Vec<Cell>,
}

impl Page {
    /// `offset` must be a multiple of `width`, which must be a power of two.
    #[inline(always)]
    fn cells(&mut self, offset: usize, width: usize) -> &mut [Cell] {
        if self.cells.is_empty() || width < 1 << self.cell_bits {
            self.split_cells(width.ilog2());
        }
        &mut self.cells[offset >> self.cell_bits..(offset + width) >> self.cell_bits]
    }

    #[cold]
    fn split_cells(&mut self, cell_bits: u32) {
        let parent = |cell: usize| self.cells.get(cell << cell_bits >> self.cell_bits).copied();
        let cells = (0..PAGE_BYTES >> cell_bits).map(|cell| parent(cell).unwrap_or_default());
        *self = Self { cell_bits, cells: cells.collect() };
    }
}

/// The last accesses to each part of a region.
pub struct History {
    scope: Scope,
    pages: Vec<Page>,
    pub distinct_bytes_read: u64,
    pub was_written: bool,
}

impl History {
    pub fn new(scope: Scope, region_size: usize) -> Self {
        let pages = vec![Page::default(); region_size.div_ceil(PAGE_BYTES)];
        Self { scope, pages, distinct_bytes_read: 0, was_written: false }
    }

    /// The access must be aligned and in bounds.
    #[inline(always)]
    pub fn record(
        &mut self,
        access: Access,
        offset: usize,
        width: usize,
        mut thread: Thread,
        clock: Clock,
    ) -> Result<()> {
        if access == Access::Atomic {
            thread.0 |= Thread::ATOMIC;
        }
        self.was_written |= access != Access::Read;
        let scope = self.scope;
        let unordered = |old: Stamp| {
            let synced = match thread.distance(old.thread) {
                0 => return false,
                1..32 => clock.warp_synced,
                32..1024 => clock.block_synced,
                _ if scope == Scope::Grid => 1,
                _ => return false,
            };
            old.time >= synced
                && scope != Scope::Nobody
                && !(thread.is_atomic() && old.thread.is_atomic())
        };
        let stamp = Stamp { thread, time: clock.now };
        let cells = self.pages[offset / PAGE_BYTES].cells(offset % PAGE_BYTES, width);
        let cell_bytes = width as u64 >> cells.len().trailing_zeros();
        for cell in cells {
            if unordered(cell.write) {
                return Err(describe(access, "write", cell.write.thread, offset));
            }
            if access != Access::Read {
                if let Some(read) = cell.reads.into_iter().find(|read| unordered(*read)) {
                    return Err(describe(access, "read", read.thread, offset));
                }
                cell.write = stamp;
            }
            if access != Access::Write {
                self.distinct_bytes_read += u64::from(cell.reads[0].time == 0) * cell_bytes;
                let distance =
                    |old: Stamp| if unordered(old) { thread.distance(old.thread) } else { 0 };
                let [newer, older] = cell.reads;
                cell.reads = [stamp, if distance(newer) > distance(older) { newer } else { older }];
            }
        }
        Ok(())
    }
}

#[cold]
fn describe(access: Access, earlier: &str, other: Thread, offset: usize) -> String {
    let later = if access == Access::Read { "read" } else { "write" };
    format!("race: {later} at offset {offset} after {earlier} by {other} with no barrier between")
}
