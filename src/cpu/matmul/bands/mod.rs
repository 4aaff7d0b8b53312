//! Matmuls whose operands are repacked in any case: those that round to bf16 or 8-bit integers, those with a
//! quantized weight, and LoRA's.
//!
//! The left operand is packed once, in *bands* of rows. A job then packs a few *panels* of the right one, which stay
//! in the L2 cache while all bands pass by. So a weight is read once, and only those panels are ever floats. A
//! low-rank update joins the sums before they are stored.
//!
//! For integers, both operands are [rotated](rotation) along the depth. Each row of a band and each column of a
//! panel then gets one scale, so the inner loop stays in integers.

mod amx;
mod band;
mod format;
mod job;
mod output;
mod panel;
mod rotation;
mod source;
#[cfg(test)]
pub(super) mod tests;
mod tiles;
mod word;

use std::ops::Range;

#[cfg(test)]
pub(crate) use amx::AS_IF_WITH_AMX;
use band::{BAND_ROWS, Band, BandChunk};
use candle_core::{DType, Result, Storage, WithDType};
pub(crate) use format::Format;
use job::{Job, Run, Work};
use output::Output;
use panel::PANEL_COLUMNS;
use rotation::ROTATED;
pub(crate) use source::Source;
pub(crate) use word::Word;

use super::target::{Addend, Target};
use crate::cpu::buffer::{allocate, to_cache_line};
use crate::cpu::{even_part, pool};

/// The most bands that are packed at once, and the most panels of a job. Its panels and totals stay in the L2 cache.
const SLAB_BANDS: usize = 64;
const JOB_PANELS: usize = 4;
/// A product with a single band, such as the gradient of a LoRA's factor, only waits for its right operand. Wide
/// jobs with short runs read that in long stretches.
const SINGLE_BAND_PANELS: usize = 32;
const SINGLE_BAND_RUN: usize = 64;
/// Multiply-adds that take about as long as one element of a memory-bound kernel.
const PRODUCTS_PER_ELEMENT: usize = 32;

/// `scale (a · b + narrow · wide)`, not yet computed.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Banded<'a> {
    pub format: Format,
    /// `[a, b]`
    pub operands: [Source<'a>; 2],
    /// `[narrow, wide]`, which are never rounded to integers.
    pub update: Option<[Source<'a>; 2]>,
    pub scale: f32,
}

impl<'a> Banded<'a> {
    /// The result in a new storage of `dtype`, which is computed in f32. `bias` joins each row before the scale.
    pub fn into_storage(self, dtype: DType, bias: Option<&[f32]>) -> Result<Storage> {
        let addend = bias.map_or(Addend::Nothing, Addend::EachRow);
        match dtype {
            DType::F16 => self.stored(Target::F16, addend),
            DType::BF16 => self.stored(Target::BF16, addend),
            _ => self.stored(Target::Wide, addend),
        }
    }

    fn stored<T: WithDType>(
        self,
        target: fn(*mut T) -> Target<f32>,
        addend: Addend<f32>,
    ) -> Result<Storage> {
        let len = self.shape().iter().product();
        let mut values = allocate(len)?;
        // SAFETY: there is room for that many values, and the product writes them all.
        unsafe {
            self.multiply(target(values.as_mut_ptr()), addend);
            values.set_len(len);
        }
        Ok(Storage::Cpu(T::to_cpu_storage_owned(values)))
    }

    fn shape(self) -> [usize; 2] {
        [self.operands[0].shape()[0], self.operands[1].shape()[1]]
    }

    fn streams(self) -> bool {
        let is_float = self.format.word() != Word::Int8;
        is_float && self.shape()[0] <= BAND_ROWS && !self.operands[1].is_transposed()
    }

    fn runs(self, format: Format, operands: [Source<'a>; 2]) -> impl Iterator<Item = Run<'a>> {
        let ([rows, depth], [b_depth, columns]) = (operands[0].shape(), operands[1].shape());
        assert!(depth == b_depth && depth > 0 && [rows, columns] == self.shape());
        let longest = if self.streams() { SINGLE_BAND_RUN } else { format.word().longest_run() };
        let len = even_part(depth, longest).next_multiple_of(ROTATED);
        (0..depth).step_by(len).map(move |start| Run {
            format,
            operands,
            terms: start..depth.min(start + len),
        })
    }

    /// # Safety
    /// `target` has room for the whole product, and is initialised if that is the addend.
    pub(super) unsafe fn multiply(self, target: Target<f32>, addend: Addend<f32>) {
        let (shape @ [rows, columns], depth) = (self.shape(), self.operands[0].shape()[1]);
        let mut runs: Vec<Run> = self.runs(self.format, self.operands).collect();
        let stages = runs.len();
        runs.extend(
            self.update
                .into_iter()
                .flat_map(|update| self.runs(self.format.of_floats_beside(), update)),
        );

        let size = ((rows * columns).saturating_mul(depth) / PRODUCTS_PER_ELEMENT)
            .max(rows.max(columns) * depth);
        let (threads, panels) =
            (pool::threads_for(usize::MAX, size), columns.div_ceil(PANEL_COLUMNS));
        let widest = if self.streams() { SINGLE_BAND_PANELS } else { JOB_PANELS };
        let (all_bands, mut room) = (rows.div_ceil(BAND_ROWS), Vec::new());
        for slab in parts(0..all_bands, even_part(all_bands, SLAB_BANDS)) {
            let jobs = jobs(slab.clone(), panels, widest, threads);
            let first_panels =
                jobs.iter().take(threads).map(|job| job.panels.end).max().unwrap_or(0);
            // A band that only one job reads is packed by that job, and never leaves its cache.
            let bands = match jobs[0].panels.len() < panels {
                true => pack_bands(&runs, slab.clone(), &mut room, 0..first_panels),
                false => Vec::new(),
            };
            let output = Output { target, addend, scale: self.scale, shape };
            let work = Work { runs: &runs, stages, bands: &bands, first_band: slab.start, output };
            pool::run(size, jobs.iter().collect(), &|at, job| {
                // SAFETY: the caller's promise, and no other job has any of this part.
                self.format.prepared(|| unsafe { work.run(job, jobs.get(at + threads)) })
            });
        }
    }
}

fn parts(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(len).map(move |first| first..all.end.min(first + len))
}

/// Cuts these bands and so many panels into jobs, so that the threads get equal shares. It changes no sum.
fn jobs(bands: Range<usize>, panels: usize, widest: usize, threads: usize) -> Vec<Job> {
    let cost = |&[height, width]: &[usize; 2]| {
        let count = bands.len().div_ceil(height) * panels.div_ceil(width);
        // Packing a panel costs as much as three bands, and fetching a band a quarter of a panel.
        count.div_ceil(threads) * (height + 3) * (4 * width + 1)
    };
    let heights = (1..=threads).map(|count| bands.len().div_ceil(count));
    let shapes =
        heights.flat_map(|height| (1..=widest.min(panels)).map(move |width| [height, width]));
    let [height, width] = shapes.min_by_key(cost).expect("there are panels");
    let row_of_jobs = |bands: Range<usize>| {
        parts(0..panels, width).map(move |panels| Job { bands: bands.clone(), panels })
    };
    parts(bands.clone(), height).flat_map(row_of_jobs).collect()
}

/// These bands for each run, in the spare capacity of `room`, or none if memory is short. Meanwhile, what the first
/// jobs will read of the right operand is fetched.
fn pack_bands<'r>(
    runs: &[Run],
    bands: Range<usize>,
    room: &'r mut Vec<f32>,
    first_panels: Range<usize>,
) -> Vec<Vec<Band<'r>>> {
    let (count, chunks_each) = (bands.len(), runs.iter().map(Run::chunks).sum::<usize>());
    let len = count * chunks_each * size_of::<BandChunk>() / 4;
    if room.try_reserve_exact(len + 16).is_err() {
        return Vec::new();
    }
    // SAFETY: the chunks lie within the capacity, which is borrowed for as long, and a band writes all of its
    // own before any is read.
    let chunks: &mut [BandChunk] = unsafe {
        let first = room.as_mut_ptr().add(to_cache_line(room.as_ptr()));
        std::slice::from_raw_parts_mut(first.cast(), count * chunks_each)
    };
    pool::map(
        4 * len,
        chunks.chunks_mut(chunks_each).collect(),
        &|number, mut room: &'r mut [BandChunk]| {
            let mut ahead = runs[0].operands[1].lines(runs[0].area(&first_panels), count);
            ahead.skip(number);
            ahead.prefetch_some();
            let mut own =
                |run: &Run| room.split_off_mut(..run.chunks()).expect("each run has its part");
            runs.iter().map(|run| run.band(bands.start + number, own(run))).collect()
        },
    )
}
