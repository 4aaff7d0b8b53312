//! The weight's gradient: the transposed patches of the images times the features.
//!
//! A job takes a block of the features' channels, a chunk of the images' channels, and a part of the
//! bands. All three depend on the shapes alone, and the parts are added in order.

use std::ops::Range;

use candle_core::{DType, Result, Storage, Tensor};

use super::super::Geometry;
use super::bands::{Band, Bands};
use super::blocks::{Block, Blocks};
use super::phases::Phase;
use super::stage::Stage;
use crate::base::modes::allows_bf16;
use crate::cpu::{
    Input, LongSum, Output, Pairs, Patches, RUN, Reader, Real, Scratch, Sheets, even_part, pool,
    update, vectorized,
};

/// The most taps of a chunk, over all its channels.
const ROWS: usize = 640;
/// The vectors of features that a job keeps in the L2 cache.
const FEATURES: usize = 2048;
/// Parts are made for the sake of this many jobs, or of the larger number if each stays long.
const JOBS: [usize; 2] = [8, 64];
/// In positions.
const LONG_PART: usize = 4096;

pub(super) struct Plan<A> {
    geometry: Geometry,
    blocks: Blocks<A>,
    chunk: usize,
    bands: Bands,
    parts: usize,
}

impl<A: Real> Plan<A> {
    pub fn new(geometry: Geometry) -> Self {
        let [batch, _, height, width] = geometry.feature_dims();
        let blocks = Blocks::new(geometry.groups, geometry.feature_channels);
        let chunk = even_part(geometry.image_channels, (ROWS / geometry.taps()).clamp(1, 2 * RUN));
        let staged = if blocks.by_lane { chunk } else { chunk.div_ceil(2 * A::LANES) };
        let positions = (FEATURES / blocks.get(0).sheets().max(staged)).max(RUN);
        let bands = Bands::new([batch, height, width], positions);
        let others = blocks.count() * geometry.image_channels.div_ceil(chunk);
        let [fewest, most] = JOBS.map(|jobs| jobs.div_ceil(others));
        let long_parts = (batch * height * width / LONG_PART).next_power_of_two();
        let parts = long_parts.clamp(fewest, most).min(bands.count());
        Self { geometry, blocks, chunk, bands, parts }
    }

    fn chunks(&self) -> impl Iterator<Item = Range<usize>> {
        let channels = self.geometry.image_channels;
        (0..channels).step_by(self.chunk).map(move |first| first..channels.min(first + self.chunk))
    }

    fn phases(&self) -> [Phase; 2] {
        [self.geometry.rows, self.geometry.columns].map(Phase::gathering)
    }

    pub fn run(&self, images: &Tensor, features: &Tensor, dtype: DType) -> Result<Storage> {
        let mut weight = Output::new(dtype, self.geometry.weight_len())?;
        let pairs = Pairs::if_allowed::<A>(allows_bf16([images.dtype(), features.dtype()]));
        let (images, features) = (Input::new(images)?, Input::new(features)?);
        let mut jobs = Vec::new();
        for block in 0..self.blocks.count() {
            for chunk in self.chunks() {
                jobs.extend((0..self.parts).map(|part| (block, chunk.clone(), part)));
            }
        }
        let mut partials = pool::map(self.geometry.work(), jobs, &|_, (block, chunk, part)| {
            let bands = self.bands.count();
            let bands = part * bands / self.parts..(part + 1) * bands / self.parts;
            self.sum(
                [images.reader(), features.reader()],
                pairs,
                &self.blocks.get(block),
                chunk,
                bands,
            )
        });
        let heights: Vec<usize> = self.blocks.iter().map(|block| block.channels.len()).collect();
        let widths: Vec<usize> =
            self.chunks().map(|chunk| chunk.len() * self.geometry.taps()).collect();
        let writers = weight.split_grid::<A>(&heights, &widths).into_iter();
        let jobs = writers.zip(partials.chunks_mut(self.parts)).collect();
        let work = 2 * self.parts * self.geometry.weight_len();
        pool::run(work, jobs, &|job, (mut writer, parts)| {
            let (total, others) = parts.split_first_mut().expect("there is at least one part");
            let mut long = LongSum::default();
            vectorized!(|simd| for other in &*others {
                long.make_room(total, 1);
                update!(simd, [total], |other| ([total + other], []));
            });
            long.finish(total);
            let (block, rows) = (self.blocks.get(job / widths.len()), widths[job % widths.len()]);
            block.unpack(rows, total, &mut |column| writer.append(column));
        });
        Ok(weight.finish())
    }

    /// The sheets of one job, with a row for each channel of the chunk and each tap.
    fn sum(
        &self,
        [mut images, mut features]: [Reader<A>; 2],
        pairs: Option<Pairs>,
        block: &Block<A>,
        chunk: Range<usize>,
        bands: Range<usize>,
    ) -> Vec<A> {
        let (count, by_lane) = (block.sheets(), block.by_lane);
        let places: Vec<usize> = (0..chunk.len() * self.geometry.taps()).collect();
        let stride = Block::<A>::sheet_len(places.len());
        let (mut sums, mut long) = (Scratch::new(count * stride), LongSum::default());
        sums.fill(A::default());
        for band in bands.map(|band| self.bands.get(band)) {
            let dims = self.geometry.image_dims();
            let mut stage = Stage::new(dims, &band, self.phases(), chunk.len(), by_lane)
                .expect("gathering has one phase");
            stage.load(&mut images, &block.groups, self.geometry.image_channels, chunk.clone());
            let factors = self.packed(&mut features, block, &band);
            long.make_room(&mut sums, band.positions().div_ceil(RUN));
            Patches { values: &stage.values, rows: &stage.taps, terms: &stage.windows, by_lane }
                .add_times_of_neighbours(
                    pairs,
                    Sheets { values: &factors, count, stride: factors.len() / count },
                    Sheets { values: &mut sums, count, stride },
                    &places,
                );
        }
        long.finish(&mut sums);
        sums.to_vec()
    }

    /// The sheets of a band of the features, with a row for each position.
    fn packed(&self, features: &mut Reader<A>, block: &Block<A>, band: &Band) -> Scratch<A> {
        let mut sheets = Scratch::new(block.sheets() * Block::<A>::sheet_len(band.positions()));
        block.pack(band.positions(), &mut sheets, &mut |channel, column| {
            band.copy_channel((features, self.geometry.feature_dims()), channel, column)
        });
        sheets
    }

    /// A bound on the bytes that [`run`](Self::run) takes besides its result.
    pub fn memory(&self) -> f64 {
        let chunks = self.geometry.image_channels.div_ceil(self.chunk);
        let jobs = self.blocks.count() * chunks * self.parts;
        let threads = pool::threads_for(jobs, self.geometry.work()) as f64;
        let sheet = Block::<A>::sheet_len(self.chunk * self.geometry.taps());
        let sums = (self.blocks.get(0).sheets() * size_of::<A>()) as f64 * sheet as f64;
        let stage =
            Stage::<A>::memory(&self.bands.get(0), self.phases(), self.chunk, self.blocks.by_lane);
        jobs as f64 * sums + threads * (4.0 * sums + 2.0 * stage)
    }
}
