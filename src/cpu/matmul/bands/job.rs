//! One job of a product: a few panels, and the bands that pass by them.

use std::ops::Range;

use super::band::{BAND_ROWS, Band, BandChunk, Totals};
use super::format::Format;
use super::output::Output;
use super::panel::{PANEL_COLUMNS, Panel, PanelChunk};
use super::source::{Area, Source};
use crate::cpu::buffer::Scratch;

/// A part of the depth of a product.
pub(super) struct Run<'a> {
    pub format: Format,
    pub operands: [Source<'a>; 2],
    pub terms: Range<usize>,
}

impl Run<'_> {
    pub fn chunks(&self) -> usize {
        self.terms.len().div_ceil(self.format.word().chunk_len())
    }

    pub fn band<'c>(&self, number: usize, room: &'c mut [BandChunk]) -> Band<'c> {
        let (first, chunks) = (number * BAND_ROWS, &mut room[..self.chunks()]);
        Band::pack(self.format.word(), self.operands[0], first, self.terms.clone(), chunks)
    }

    fn panel<'c>(&self, number: usize, chunks: &'c mut [PanelChunk]) -> Panel<'c> {
        Panel::pack(
            self.format.word(),
            self.operands[1],
            number * PANEL_COLUMNS,
            self.terms.clone(),
            chunks,
        )
    }

    /// What these panels read of the right operand.
    pub fn area(&self, panels: &Range<usize>) -> Area {
        [self.terms.clone(), panels.start * PANEL_COLUMNS..panels.end * PANEL_COLUMNS]
    }
}

/// What all jobs of a product share.
pub(super) struct Work<'a> {
    pub runs: &'a [Run<'a>],
    /// How many of them are the main product's. Those of the update join its last.
    pub stages: usize,
    /// For each band from the first on, that of each run. If it is empty, a job packs its own.
    pub bands: &'a [Vec<Band<'a>>],
    pub first_band: usize,
    pub output: Output<'a>,
}

/// The numbers of some bands and panels.
#[derive(Clone)]
pub(super) struct Job {
    pub bands: Range<usize>,
    pub panels: Range<usize>,
}

/// Working memory as arrays of lines.
macro_rules! lines_in {
    ($scratch:expr) => {
        $scratch.as_chunks_mut::<16>().0.as_chunks_mut().0
    };
}

impl Work<'_> {
    /// `next` is the job that this thread is likely to get after this one.
    ///
    /// # Safety
    /// The job's part of the output is this call's to write.
    pub unsafe fn run(&self, Job { bands, panels }: &Job, next: Option<&Job>) {
        let (width, kept_bands) = (panels.len(), if self.stages > 1 { bands.len() } else { 1 });
        let most_chunks = self.runs.iter().map(Run::chunks).max().unwrap_or(0);
        let stage_chunks =
            most_chunks + self.runs[self.stages..].iter().map(Run::chunks).sum::<usize>();
        let mut totals = Scratch::<f32>::new(kept_bands * width * size_of::<Totals>() / 4);
        let mut panel_room =
            Scratch::<f32>::new(width * stage_chunks * size_of::<PanelChunk>() / 4);
        let mut band_room = Scratch::<f32>::new(most_chunks * size_of::<BandChunk>() / 4);
        let totals: &mut [Totals] = lines_in!(totals).as_chunks_mut().0;
        for stage in 0..self.stages {
            let is_last = stage + 1 == self.stages;
            let runs = &self.runs[stage..if is_last { self.runs.len() } else { stage + 1 }];
            let packed = pack_panels(runs, panels, lines_in!(panel_room).as_chunks_mut().0);
            // What is packed next arrives while the tiles compute.
            let upcoming = match is_last {
                true => next.map(|job| self.runs[0].area(&job.panels)),
                false => Some(self.runs[stage + 1].area(panels)),
            };
            let mut ahead =
                self.runs[0].operands[1].lines(upcoming.unwrap_or_default(), bands.len() * width);
            for (at, number) in bands.clone().enumerate() {
                let totals = &mut totals[at % kept_bands * width..][..width];
                let [row, column] = [number * BAND_ROWS, panels.start * PANEL_COLUMNS];
                if stage == 0 {
                    // SAFETY: the caller's promise.
                    unsafe { self.output.start([row, column], totals) };
                }
                for (at, (run, packed)) in runs.iter().zip(packed.chunks(width)).enumerate() {
                    let own = self.bands.is_empty().then(|| run.band(number, lines_in!(band_room)));
                    let band = own
                        .as_ref()
                        .unwrap_or_else(|| &self.bands[number - self.first_band][stage + at]);
                    for (side, (panel, totals)) in packed.iter().zip(&mut *totals).enumerate() {
                        if at == 0 {
                            ahead.prefetch_some();
                        }
                        if at == 0 && is_last {
                            self.output.prefetch([row, column + side * PANEL_COLUMNS]);
                        }
                        run.format.add_product(band, panel, totals);
                    }
                }
                if is_last {
                    // SAFETY: the caller's promise.
                    unsafe { self.output.store([row, column], totals) };
                }
            }
        }
    }
}

/// These panels of each run in turn.
fn pack_panels<'c>(
    runs: &[Run],
    panels: &Range<usize>,
    mut room: &'c mut [PanelChunk],
) -> Vec<Panel<'c>> {
    let mut packed = Vec::with_capacity(runs.len() * panels.len());
    for run in runs {
        for number in panels.clone() {
            let chunks = room.split_off_mut(..run.chunks()).expect("the job has made room");
            packed.push(run.panel(number, chunks));
        }
    }
    packed
}
