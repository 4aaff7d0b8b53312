//! Spreading to images of a few channels, as for the gradient of a network's input.
//!
//! Those channels would leave most lanes of a vector empty. So here the lanes hold positions: a matmul gives what
//! each window sends through each tap, and those rows are added where they land. This is known as col2im.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{Result, Storage, Tensor};

use super::super::Geometry;
use super::bands::{Band, Bands};
use crate::base::Axis;
use crate::cpu::{
    Format, Input, Matrix, Output, Product, Reader, Real, Scratch, Writer, pool, update, values,
    vectorized,
};

/// The values of a matmul's operand or result, which stay in the L2 cache.
const MATRIX_LEN: usize = 80 * 1024;
/// The most taps, over all channels of the images.
const MAX_TAPS: usize = 1024;
/// The most windows that may cover a position. Their terms are added one after another.
const MAX_OVERLAP: usize = 64;
/// The positions of a band of the images. The windows at its edge are multiplied for both neighbours.
const POSITIONS: std::ops::RangeInclusive<usize> = 4096..=32768;

pub(super) struct Plan<A> {
    geometry: Geometry,
    /// Those of one sample.
    bands: Bands,
    format: Format,
    real: PhantomData<A>,
}

/// The sums of one band. Each row is stored as its phases, so that a tap's terms land side by side.
struct Sums<A: Real> {
    values: Scratch<A>,
    band: Band,
    phase_len: usize,
    row_len: usize,
}

impl<A: Real> Plan<A> {
    /// `None` if spreading with the channels in the lanes is as good.
    pub fn new(geometry: Geometry, allows_bf16: bool) -> Option<Self> {
        let Geometry { batch, groups, image_channels, feature_channels, rows, columns } = geometry;
        let overlap = |axis: Axis| axis.kernel.div_ceil(axis.stride);
        let is_narrow = groups == 1 && image_channels <= A::LANES / 2;
        let repays_a_matmul = feature_channels >= 8 && geometry.feature_plane() >= 32;
        let has_compact_windows = [rows.dilation, columns.dilation] == [1, 1]
            && image_channels * geometry.taps() <= MAX_TAPS
            && overlap(rows) * overlap(columns) <= MAX_OVERLAP;
        // The bands decide the order of the sums, so the threads have no say in them.
        let positions =
            (batch * geometry.image_plane() / 16).clamp(*POSITIONS.start(), *POSITIONS.end());
        (is_narrow && repays_a_matmul && has_compact_windows).then(|| Self {
            geometry,
            bands: Bands::new([1, rows.size, columns.size], positions),
            format: Format::of_floats::<A>(allows_bf16),
            real: PhantomData,
        })
    }

    /// The taps of all channels of the images.
    fn all_taps(&self) -> usize {
        self.geometry.image_channels * self.geometry.taps()
    }

    /// The most windows of one matmul.
    fn windows_at_once(&self) -> usize {
        (MATRIX_LEN / self.all_taps().max(self.geometry.feature_channels)).max(64)
    }

    pub fn run(
        &self,
        features: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Storage> {
        let Geometry { image_channels, feature_channels, .. } = self.geometry;
        let mut images =
            Output::new(features.dtype(), self.geometry.image_dims().iter().product())?;
        let bias = bias.map(values::<A>).transpose()?;
        let (features, weight) = (Input::new(features)?, values::<A>(weight)?);
        let weight = Matrix::new(&weight, feature_channels, self.all_taps()).t();
        let count = self.bands.count();
        let areas: Vec<usize> = (0..count).map(|band| self.bands.get(band).area()).collect();
        let writers = images.split_grid::<A>(&[image_channels], &areas);
        pool::run(self.geometry.work(), writers, &|job, mut writer| {
            let mut sums = Sums::new(self.geometry, self.bands.get(job % count), bias.as_deref());
            let (mut features, mut terms) = (features.reader(), Vec::new());
            for windows in self.windows_over(job / count, &sums.band) {
                let staged = self.staged(&mut features, &windows);
                let staged = Matrix::new(&staged, feature_channels, windows.area());
                Product::of(weight, staged, self.format).write_to(&mut terms);
                sums.add(self.geometry, &windows, &terms);
            }
            sums.write(&mut writer);
        });
        Ok(images.finish())
    }

    /// The windows of `sample` that reach `band`, in parts.
    fn windows_over(&self, sample: usize, band: &Band) -> Vec<Band> {
        let reaching = |axis: Axis, positions: &Range<usize>| {
            let [first, last] = [axis.kernel - 1, 0].map(|tap| landing_in(axis, tap, positions));
            first.start..last.end.min(axis.outputs)
        };
        let rows = reaching(self.geometry.rows, &band.rows);
        let columns = reaching(self.geometry.columns, &band.columns);
        if rows.is_empty() || columns.is_empty() {
            return Vec::new();
        }
        let parts = Bands::new([1, rows.len(), columns.len()], self.windows_at_once());
        let moved = |part: Band| Band {
            samples: sample..sample + 1,
            rows: rows.start + part.rows.start..rows.start + part.rows.end,
            columns: columns.start + part.columns.start..columns.start + part.columns.end,
        };
        (0..parts.count()).map(|part| moved(parts.get(part))).collect()
    }

    /// The features at `windows`, with a row for each channel.
    fn staged(&self, features: &mut Reader<A>, windows: &Band) -> Scratch<A> {
        let mut staged = Scratch::new(self.geometry.feature_channels * windows.area());
        for (channel, to) in staged.chunks_mut(windows.area()).enumerate() {
            windows.copy_channel((features, self.geometry.feature_dims()), channel, to);
        }
        staged
    }

    /// A bound on the bytes that [`run`](Self::run) takes besides its result.
    pub fn memory(&self) -> f64 {
        let Geometry { batch, image_channels, feature_channels, .. } = self.geometry;
        let jobs = batch * self.bands.count();
        let sums = (2 * image_channels + 1) * self.bands.get(0).area();
        let matrices = (3 * feature_channels + self.all_taps()) * self.windows_at_once();
        let each = (sums + matrices) as f64 * pool::threads_for(jobs, self.geometry.work()) as f64;
        (each + 2.0 * self.geometry.weight_len() as f64) * size_of::<A>() as f64
            + jobs as f64 * 2.0 * size_of::<Writer<A>>() as f64
    }
}

/// The windows whose `tap` lands on one of `positions`, if the axis has that many.
fn landing_in(axis: Axis, tap: usize, positions: &Range<usize>) -> Range<usize> {
    let before =
        |position: usize| (position + axis.padding).saturating_sub(tap).div_ceil(axis.stride);
    before(positions.start)..before(positions.end)
}

/// Those of `windows` whose `tap` lands on one of `positions`, and where the first lands. Both count from the start.
fn landings(
    axis: Axis,
    tap: usize,
    windows: &Range<usize>,
    positions: &Range<usize>,
) -> Option<(Range<usize>, usize)> {
    let landing = landing_in(axis, tap, positions);
    let (first, end) = (landing.start.max(windows.start), landing.end.min(windows.end));
    (first < end).then(|| {
        let place = first * axis.stride + tap - axis.padding - positions.start;
        (first - windows.start..end - windows.start, place)
    })
}

impl<A: Real> Sums<A> {
    fn new(geometry: Geometry, band: Band, bias: Option<&[A]>) -> Self {
        let (width, stride) = (band.columns.len(), geometry.columns.stride);
        let phase_len = width.div_ceil(stride);
        let row_len = stride.min(width) * phase_len;
        let mut values = Scratch::new(geometry.image_channels * band.rows.len() * row_len);
        for (channel, plane) in values.chunks_mut(band.rows.len() * row_len).enumerate() {
            plane.fill(bias.map_or(A::default(), |bias| bias[channel]));
        }
        Self { values, band, phase_len, row_len }
    }

    /// `terms` has a row for each channel and tap, and a column for each of `windows`.
    fn add(&mut self, geometry: Geometry, windows: &Band, terms: &[A]) {
        let Geometry { rows: down, columns: across, .. } = geometry;
        let (band, plane) = (&self.band, self.band.rows.len() * self.row_len);
        let (values, width) = (&mut self.values[..], windows.columns.len());
        vectorized!(|simd| for tap in 0..geometry.taps() {
            let rows = landings(down, tap / across.kernel, &windows.rows, &band.rows);
            let columns = landings(across, tap % across.kernel, &windows.columns, &band.columns);
            let (Some((rows, top)), Some((columns, left))) = (rows, columns) else { continue };
            let in_row = left % across.stride * self.phase_len + left / across.stride;
            for channel in 0..geometry.image_channels {
                let terms = &terms[(channel * geometry.taps() + tap) * windows.area()..];
                for (count, row) in rows.clone().enumerate() {
                    let start = channel * plane + (top + count * down.stride) * self.row_len;
                    let sum = &mut values[start + in_row..][..columns.len()];
                    let term = &terms[row * width..][columns.clone()];
                    update!(simd, [sum], |term| ([sum + term], []));
                }
            }
        })
    }

    fn write(&self, writer: &mut Writer<A>) {
        let (mut merged, phases) = (Scratch::new(self.row_len), self.row_len / self.phase_len);
        for row in self.values.chunks(self.row_len) {
            for (first, phase) in row.chunks(self.phase_len).enumerate() {
                let places = merged[first..].iter_mut().step_by(phases);
                places.zip(phase).for_each(|(place, sum)| *place = *sum);
            }
            writer.append(&merged[..self.band.columns.len()]);
        }
    }
}
