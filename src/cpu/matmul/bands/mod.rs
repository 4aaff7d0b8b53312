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
mod format;
mod output;
mod packing;
mod rotation;
mod source;
#[cfg(test)]
pub(super) mod tests;
mod tiles;

use std::ops::Range;

#[cfg(test)]
pub(crate) use amx::AS_IF_WITH_AMX;
use candle_core::{DType, Result, Storage, WithDType};
pub(crate) use format::{Format, Word};
use output::Output;
use packing::{BAND_ROWS, Band, PANEL_COLUMNS, Panel};
use rotation::ROTATED;
pub(crate) use source::Source;
use tiles::Totals;

use super::target::{Addend, Target};
use crate::cpu::buffer::{allocate, require_room};
use crate::cpu::{even_part, pool};

/// The most panels of a job.
const JOB_PANELS: usize = 4;
/// The most bands of a job, whose totals wait in the L2 cache between runs.
const JOB_BANDS: usize = 48;
/// Multiply-adds that take about as long as one element of a memory-bound kernel.
const PRODUCTS_PER_ELEMENT: usize = 32;

/// `a · b`, plus the product of `update` in f32.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Banded<'a> {
    pub format: Format,
    pub operands: [Source<'a>; 2],
    pub update: Option<[Source<'a>; 2]>,
}

/// A part of the depth of one of the two products.
struct Run<'a> {
    format: Format,
    operands: [Source<'a>; 2],
    terms: Range<usize>,
}

impl Run<'_> {
    fn fill(&self, band: &mut Band, number: usize) {
        band.fill(self.format.word(), self.operands[0], number * BAND_ROWS, self.terms.clone())
    }
}

/// The numbers of a job's bands and panels.
type Job = [Range<usize>; 2];

impl<'a> Banded<'a> {
    /// The result in a new storage of `dtype`, which is computed in f32, with `bias` added to each row.
    pub fn into_storage(self, dtype: DType, bias: Option<&[f32]>) -> Result<Storage> {
        let ([rows, depth], word) = (self.operands[0].shape(), self.format.word());
        require_room(rows.saturating_mul(depth) / (word.chunk_len() / 16), DType::F32)?;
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

    /// The runs in stages. Those of a stage share one visit to the totals, so the update's first run comes
    /// with the last of the main product.
    fn stages(self) -> Vec<Vec<Run<'a>>> {
        let runs = |format: Format, operands: [Source<'a>; 2]| {
            let ([rows, depth], [b_depth, columns]) = (operands[0].shape(), operands[1].shape());
            assert!(depth == b_depth && depth > 0 && [rows, columns] == self.shape());
            let len = even_part(depth, format.word().longest_run()).next_multiple_of(ROTATED);
            (0..depth).step_by(len).map(move |start| Run {
                format,
                operands,
                terms: start..depth.min(start + len),
            })
        };
        let mut stages: Vec<Vec<Run>> =
            runs(self.format, self.operands).map(|run| vec![run]).collect();
        let last = stages.last_mut().expect("there are terms");
        last.extend(self.update.into_iter().flat_map(|update| runs(Format::F32, update)));
        stages
    }

    /// # Safety
    /// `target` has room for the whole product, and is initialised if that is the addend.
    pub(super) unsafe fn multiply(self, target: Target<f32>, addend: Addend<f32>) {
        let ([rows, columns], depth, stages) =
            (self.shape(), self.operands[0].shape()[1], self.stages());
        let (bands, panels) = (rows.div_ceil(BAND_ROWS), columns.div_ceil(PANEL_COLUMNS));
        let work = ((rows * columns).saturating_mul(depth) / PRODUCTS_PER_ELEMENT)
            .max(rows.max(columns) * depth);
        let [height, width] = job_shape([bands, panels], pool::threads_for(usize::MAX, work));
        // A band that only one job reads is packed by that job, and never leaves its cache.
        let shared: Vec<Vec<Band>> =
            pool::map(work, (0..if width < panels { bands } else { 0 }).collect(), &|_, number| {
                let packed = |run: &Run| {
                    let mut band = Band::default();
                    run.fill(&mut band, number);
                    band
                };
                stages.iter().flatten().map(packed).collect()
            });
        let parts = |count: usize, len: usize| {
            (0..count).step_by(len).map(move |first| first..count.min(first + len))
        };
        let jobs = parts(bands, height)
            .flat_map(|bands| parts(panels, width).map(move |panels| [bands.clone(), panels]));
        let output = Output { target, addend, shape: [rows, columns] };
        pool::run(work, jobs.collect(), &|_, job| {
            // SAFETY: the caller's promise, and no other job has any of this part.
            self.format.prepared(|| unsafe { multiply_part(&stages, &shared, job, &output) })
        });
    }
}

/// The bands and panels of a job, so that the threads get equal shares. It changes no sum.
fn job_shape([bands, panels]: [usize; 2], threads: usize) -> [usize; 2] {
    let cost = |&[height, width]: &[usize; 2]| {
        let jobs = bands.div_ceil(height) * panels.div_ceil(width);
        // Packing a panel costs as much as two bands, and fetching a band half as much as a panel.
        jobs.div_ceil(threads) * (height + 2) * (2 * width + 1)
    };
    let heights = (1..=threads)
        .map(|parts| bands.div_ceil(bands.div_ceil(JOB_BANDS).next_multiple_of(parts)));
    let shapes =
        heights.flat_map(|height| (1..=JOB_PANELS.min(panels)).map(move |width| [height, width]));
    shapes.min_by_key(cost).expect("there are panels")
}

/// # Safety
/// The job's part of the output is this call's to write.
unsafe fn multiply_part(
    stages: &[Vec<Run>],
    shared: &[Vec<Band>],
    [bands, panels]: Job,
    output: &Output,
) {
    let kept_bands = if stages.len() > 1 { bands.len() } else { 1 };
    let mut totals = vec![Totals::default(); kept_bands * panels.len()];
    let (mut packed, mut own_band) = (Vec::<Vec<Panel>>::new(), Band::default());
    for (stage, runs) in stages.iter().enumerate() {
        packed.resize_with(runs.len(), || panels.clone().map(|_| Panel::default()).collect());
        for (run, packed) in runs.iter().zip(&mut packed) {
            let first = panels.start * PANEL_COLUMNS;
            run.operands[1].prefetch([run.terms.clone(), first..first + PANEL_COLUMNS]);
            for (number, panel) in panels.clone().zip(packed) {
                panel.fill(
                    run.format.word(),
                    run.operands[1],
                    number * PANEL_COLUMNS,
                    run.terms.clone(),
                );
            }
        }
        let is_last = stage + 1 == stages.len();
        for number in bands.clone() {
            let totals =
                &mut totals[(number - bands.start) % kept_bands * panels.len()..][..panels.len()];
            let corner = [number * BAND_ROWS, panels.start * PANEL_COLUMNS];
            if stage == 0 {
                // SAFETY: the caller's promise.
                unsafe { output.start(corner, totals) };
            }
            for (at, (run, packed)) in runs.iter().zip(&packed).enumerate() {
                let band = match shared.get(number) {
                    Some(bands) => &bands[stage + at],
                    None => {
                        run.fill(&mut own_band, number);
                        &own_band
                    }
                };
                for (side, (panel, totals)) in packed.iter().zip(&mut *totals).enumerate() {
                    if is_last && at == 0 {
                        output.prefetch([corner[0], corner[1] + side * PANEL_COLUMNS]);
                    }
                    run.format.add_product(band, panel, totals);
                }
            }
            if is_last {
                // SAFETY: the caller's promise.
                unsafe { output.store(corner, totals) };
            }
        }
    }
}
