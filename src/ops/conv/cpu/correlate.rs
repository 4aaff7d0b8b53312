//! Gathering and spreading: for each phase, the patches of the source times the weight.

use candle_core::{Result, Storage, Tensor};

use super::super::{Direction, Geometry};
use super::bands::{Band, Bands};
use super::blocks::{Block, Blocks};
use super::phases::Phase;
use super::stage::{Stage, offsets};
use crate::cpu::{
    Input, Output, Pairs, Patches, RUN, Reader, Real, Scratch, Sheets, Writer, allocate, even_part,
    pool, to_cache_line, values, zip,
};

/// The vectors of sums that a job keeps in the L2 cache.
const SUMS: usize = 4096;
/// The positions of a band. Fewer would not repay fetching the weight.
const POSITIONS: std::ops::RangeInclusive<usize> = 96..=2048;

/// The place in the weight of the half of a word that has no channel.
const NOWHERE: usize = usize::MAX;

pub(super) struct Plan<A> {
    geometry: Geometry,
    direction: Direction,
    source_dims: [usize; 4],
    target_dims: [usize; 4],
    /// The source's channels in each group.
    sources: usize,
    /// If so, two of those channels share each word.
    pairs: Option<Pairs>,
    blocks: Blocks<A>,
    bands: Bands,
}

impl<A: Real> Plan<A> {
    pub fn new(geometry: Geometry, direction: Direction, allows_bf16: bool) -> Self {
        let source_dims = geometry.target_dims(direction.reversed());
        let target_dims @ [batch, channels, height, width] = geometry.target_dims(direction);
        let blocks = Blocks::new(geometry.groups, channels / geometry.groups);
        // No sum crosses a band, so the threads may have a say in their size.
        let jobs = 4 * pool::threads_for(usize::MAX, geometry.work());
        let positions = (SUMS / blocks.get(0).sheets())
            .min((batch * height * width * blocks.count()).div_ceil(jobs))
            .clamp(*POSITIONS.start(), *POSITIONS.end());
        let (sources, bands) =
            (source_dims[1] / geometry.groups, Bands::new([batch, height, width], positions));
        // Each word that is made must serve many products.
        let is_large = sources >= 2 && batch * height * width >= 32 && blocks.get(0).sheets() >= 2;
        let pairs = Pairs::if_allowed::<A>(allows_bf16 && is_large && !blocks.by_lane);
        Self { geometry, direction, source_dims, target_dims, sources, pairs, blocks, bands }
    }

    fn phases(&self) -> Vec<[Phase; 2]> {
        let [down, across] = [self.geometry.rows, self.geometry.columns]
            .map(|axis| Phase::all(axis, self.direction));
        down.iter().flat_map(|&down| across.iter().map(move |&across| [down, across])).collect()
    }

    /// The source's channels in each group, or the words that they fill.
    fn words(&self) -> usize {
        self.sources.div_ceil(if self.pairs.is_some() { 2 } else { 1 })
    }

    /// The terms of each sum, over all phases.
    fn depth(&self) -> usize {
        self.words() * self.geometry.taps()
    }

    /// How many [`words`](Self::words) are staged at a time.
    fn chunk(&self, [down, across]: [Phase; 2]) -> usize {
        even_part(self.words(), (RUN / (down.taps * across.taps)).max(1))
    }

    pub fn run(&self, source: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Storage> {
        let mut target = Output::new(source.dtype(), self.target_dims.iter().product())?;
        let (phases, bias) = (self.phases(), bias.map(values::<A>).transpose()?);
        let (weights, source) = (self.packed(weight, &phases)?, Input::new(source)?);
        pool::run(self.geometry.work(), self.jobs(&mut target), &|job, mut writers| {
            let (index, band) =
                (job % self.blocks.count(), self.bands.get(job / self.blocks.count()));
            let (block, positions) = (self.blocks.get(index), band.positions());
            let mut sums = Scratch::new(block.sheets() * Block::<A>::sheet_len(positions));
            block.fill(positions, &mut sums, &|channel| {
                bias.as_ref().map_or(A::default(), |bias| bias[channel])
            });
            let (mut source, mut weights) =
                ([source.reader(), source.reader()], &weights[index][..]);
            weights = &weights[to_cache_line(weights.as_ptr())..];
            for &phase in &phases {
                self.add_phase(&mut source, (&band, &block), phase, weights, &mut sums);
                weights = &weights[self.words() * phase[0].taps * phase[1].taps * A::LANES..];
            }
            block.unpack(positions, &sums, &mut |column| {
                let planes = column.chunks(band.area());
                writers.iter_mut().zip(planes).for_each(|(writer, plane)| writer.append(plane));
            });
        });
        Ok(target.finish())
    }

    /// For each band and block, a writer for each of the band's samples.
    fn jobs<'a>(&self, target: &'a mut Output) -> Vec<Vec<Writer<'a, A>>> {
        let (blocks, per_plane) = (self.blocks.count(), self.bands.per_plane());
        let heights: Vec<usize> = self.blocks.iter().map(|block| block.channels.len()).collect();
        let widths: Vec<usize> = (0..per_plane).map(|band| self.bands.get(band).area()).collect();
        let mut jobs: Vec<_> = (0..self.bands.count() * blocks).map(|_| Vec::new()).collect();
        let samples = self.bands.get(0).samples.len();
        for (at, writer) in target.split_grid(&heights, &widths).into_iter().enumerate() {
            let (sample, block) = (at / per_plane / blocks, at / per_plane % blocks);
            let band = sample / samples * per_plane + at % per_plane;
            jobs[band * blocks + block].push(writer);
        }
        jobs
    }

    /// Where the terms of a spread lie in the weight, from the first of a target channel on. For words, all the
    /// upper halves follow the lower ones.
    fn spreading_order(&self, phases: &[[Phase; 2]]) -> Vec<usize> {
        let Geometry { image_channels, columns, .. } = self.geometry;
        let taps = self.geometry.taps();
        let mut order = Vec::with_capacity(self.sources * taps + taps);
        for half in (0..self.sources).step_by(self.words()) {
            for [down, across] in phases {
                for source in half..half + self.words() {
                    for row in down.kernel_places() {
                        let start = source * image_channels * taps + row * columns.kernel;
                        let place =
                            |column| if source < self.sources { start + column } else { NOWHERE };
                        order.extend(across.kernel_places().map(place));
                    }
                }
            }
        }
        order
    }

    /// The sheets of each block, from its first cache line on. Their rows go by phase, then by the
    /// source's channel, then by tap.
    fn packed(&self, weight: &Tensor, phases: &[[Phase; 2]]) -> Result<Vec<Vec<A>>> {
        let Geometry { image_channels, groups, .. } = self.geometry;
        let (taps, targets) = (self.geometry.taps(), self.target_dims[1] / groups);
        let (target_gap, order) = match self.direction {
            Direction::Gather => (image_channels * taps, Vec::new()),
            Direction::Spread => (taps, self.spreading_order(phases)),
        };
        let depth = self.depth();
        let (input, len) = (Input::new(weight)?, weight.elem_count());
        let weight = input.read_all::<A>(len)?;
        let pack = |_, block: Block<A>| {
            let len = block.sheets() * Block::<A>::sheet_len(depth) + A::LANES;
            let mut sheets = allocate::<A>(len)?;
            sheets.resize(len, A::default());
            let (start, mut gathered) = (to_cache_line(sheets.as_ptr()), Scratch::new(order.len()));
            block.pack(depth, &mut sheets[start..], &mut |channel, column| {
                let group_start = channel / targets * targets * self.sources * taps;
                let own = &weight[group_start + channel % targets * target_gap..];
                let terms = match self.direction {
                    Direction::Gather => &own[..self.sources * taps],
                    Direction::Spread => {
                        for (term, &at) in gathered.iter_mut().zip(&order) {
                            *term = own.get(at).copied().unwrap_or_default();
                        }
                        &gathered[..]
                    }
                };
                match self.pairs {
                    Some(_) => zip(&terms[..depth], &terms[depth..], column),
                    None => column[..depth].copy_from_slice(terms),
                }
            });
            Ok(sheets)
        };
        pool::map(4 * len, self.blocks.iter().collect(), &pack).into_iter().collect()
    }

    fn add_phase(
        &self,
        source: &mut [Reader<A>; 2],
        (band, block): (&Band, &Block<A>),
        phase @ [down, across]: [Phase; 2],
        weights: &[A],
        sums: &mut [A],
    ) {
        let chunk = self.chunk(phase);
        let (taps, by_lane) = (down.taps * across.taps, block.by_lane);
        let Some(mut stage) = Stage::new(self.source_dims, band, phase, chunk, by_lane) else {
            return;
        };
        let (rows, columns) = (down.within(&band.rows), across.within(&band.columns));
        let top = down.first + rows.start * down.step - band.rows.start;
        let left = across.first + columns.start * across.step - band.columns.start;
        let places = offsets(
            top * band.columns.len() + left,
            [band.samples.len(), rows.len(), columns.len()],
            [band.area(), down.step * band.columns.len(), across.step],
        );
        let count = block.sheets();
        for first in (0..self.words()).step_by(chunk) {
            let channels = first..self.words().min(first + chunk);
            let count_of_terms = channels.len() * taps;
            match self.pairs {
                Some(_) => stage.load_words(source, block.groups.start, self.sources, channels),
                None => stage.load(&mut source[0], &block.groups, self.sources, channels),
            }
            let terms = &stage.taps[..count_of_terms];
            let patches = Patches { values: &stage.values, rows: &stage.windows, terms, by_lane };
            let factors = Sheets {
                values: &weights[first * taps * A::LANES..],
                count,
                stride: Block::<A>::sheet_len(self.depth()),
            };
            let sums = Sheets {
                values: &mut *sums,
                count,
                stride: Block::<A>::sheet_len(band.positions()),
            };
            match self.pairs {
                Some(pairs) => patches.add_times_of_words(pairs, factors, sums, &places),
                None => patches.add_times(factors, sums, &places),
            }
        }
    }

    /// A bound on the bytes that [`run`](Self::run) takes besides its result.
    pub fn memory(&self) -> f64 {
        let (band, blocks, sheets) =
            (self.bands.get(0), self.blocks.count(), self.blocks.get(0).sheets());
        let threads = pool::threads_for(self.bands.count() * blocks, self.geometry.work());
        let sheet = (Block::<A>::sheet_len(self.depth()) * size_of::<A>()) as f64;
        // The packed weight, the one widened, each thread's columns, and the order of the terms.
        let weights = sheet * (3 * blocks * sheets + blocks.min(threads) * (sheets + 1) + 1) as f64;
        let widest = [self.geometry.rows, self.geometry.columns]
            .map(|axis| Phase::widest(axis, self.direction));
        // A phase with fewer taps stages more channels at a time.
        let stage =
            5.0 * Stage::<A>::memory(&band, widest, self.chunk(widest), self.blocks.by_lane);
        let writers = self.target_dims[0] * blocks * self.bands.per_plane();
        let phases = (self.geometry.taps() * 2 * size_of::<[Phase; 2]>()) as f64;
        weights
            + phases
            + threads as f64 * stage
            + writers as f64 * 4.0 * size_of::<Writer<A>>() as f64
    }
}
