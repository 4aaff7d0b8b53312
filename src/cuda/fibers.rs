//! The geometry of kernels on fibers.cuh.

use candle_core::{Result, bail};

use super::module::Kernel;
use super::{Args, Gpu, Grid, pack_len};
use crate::base::Fibers;

/// As in the header.
const MAX_THREADS: usize = 512;
const USUAL_THREADS: usize = 256;
const WARP: usize = 32;
/// The kernels count fibers, and places in one, in 32 bits.
const MAX_EXTENT: usize = 2_000_000_000;
/// A shorter piece of a row would not repay a second stage.
const LEAST_PIECE: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) struct FiberPlan {
    kernel: Kernel,
    fibers: Fibers,
    /// `outer * len`, or less if the last fibers are shorter.
    total_len: usize,
    /// Threads that share a fiber.
    lanes: usize,
    /// Fibers that share a block.
    slots: usize,
    packs: bool,
    pub blocks: usize,
}

impl FiberPlan {
    /// For kernels that keep sums per block: once every SM has a block, each has enough fibers to pay for them.
    pub fn summing_columns(self, gpu: &Gpu) -> Self {
        let worthwhile = self.fibers.count().div_ceil(16).max(gpu.multiprocessors);
        Self { blocks: self.blocks.min(worthwhile), ..self }
    }

    pub fn ending_at(self, total_len: usize) -> Self {
        Self { total_len, ..self }
    }
}

fn form(packs: bool) -> &'static str {
    if packs { "_pack" } else { "_scalar" }
}

/// How many values of a fiber one thread holds.
fn tile_len(kernel: Kernel, packs: bool) -> Result<usize> {
    match kernel.constant(form(packs), "tile") {
        Some(len) => Ok(len),
        None => bail!("{} has no kernel {}", kernel.module.name, kernel.entry(form(packs))),
    }
}

impl Gpu {
    pub fn fibers(&self, kernel: Kernel, fibers: Fibers) -> Result<FiberPlan> {
        let (count, len) = (fibers.count(), fibers.len);
        if count.max(len) > MAX_EXTENT {
            bail!(
                "{}: there are {count} rows of {len} values, expected at most {MAX_EXTENT} of each on CUDA",
                kernel.name
            )
        }
        let pack = pack_len(kernel.dtype);
        let packs = fibers.inner == 1 && fibers.len.is_multiple_of(pack);
        let enough = fibers.len.div_ceil(tile_len(kernel, packs)?).next_power_of_two();
        // Neighbouring threads must read neighbouring memory: along a row, or else across fibers.
        let abreast = fibers.inner.next_power_of_two().min(WARP);
        let lanes = match fibers.inner {
            1 if packs => enough.max((fibers.len / pack).next_power_of_two().min(4)),
            1 => enough.max(fibers.len.next_power_of_two().min(WARP)),
            _ => enough,
        };
        let lanes = lanes.min(MAX_THREADS / abreast);
        let fewest_slots = abreast.max(WARP / lanes);
        let mut slots = fewest_slots.max(USUAL_THREADS / lanes);
        while slots > fewest_slots && fibers.count().div_ceil(slots) < self.multiprocessors {
            slots /= 2;
        }
        let resident = self.resident_blocks(kernel, form(packs), lanes * slots)?;
        let blocks = fibers.count().div_ceil(slots).min(resident);
        let total_len = fibers.outer * fibers.len;
        Ok(FiberPlan { kernel, fibers, total_len, lanes, slots, packs, blocks })
    }

    /// Into how many equal pieces to cut each of `rows`, so that a few long ones still fill the device.
    pub fn pieces_of_rows(&self, rows: usize, len: usize) -> usize {
        let wanted = (2 * self.multiprocessors).div_ceil(rows).min(len / LEAST_PIECE);
        // Whole packs stay whole.
        let unit = if len.is_multiple_of(8) { 8 } else { 1 };
        (1..=wanted).rev().find(|pieces| len.is_multiple_of(pieces * unit)).unwrap_or(1)
    }

    pub fn over_fibers(&self, plan: FiberPlan, args: Args) -> Result<()> {
        let FiberPlan { kernel, fibers, total_len, mut lanes, mut slots, packs, blocks } = plan;
        // The scalar form of a norm's backward holds half as much in a thread, and there a fiber that
        // streams must have its block to itself.
        if packs && !args.aligned && slots > 1 {
            (lanes, slots) = (2 * lanes, slots / 2);
        }
        let packs = packs && args.aligned;
        let chunks = fibers.len.div_ceil(lanes * tile_len(kernel, packs)?);
        let [lane_bits, slot_bits] = [lanes, slots].map(|count| count.ilog2() as usize);
        let geometry =
            [fibers.count(), fibers.len, fibers.inner, total_len, lane_bits, slot_bits, chunks];
        let grid = Grid::new(blocks, lanes * slots);
        self.launch(kernel, form(packs), grid, &geometry, args)
    }
}
