//! Cuts the channels that a product computes into blocks, and gives each channel a lane of a sheet.
//!
//! Usually a block is some channels of one group. Where groups have too few channels to fill a
//! vector, as in a depthwise layer, it is several whole groups, and each group has a lane.

use std::marker::PhantomData;
use std::ops::Range;

use crate::cpu::{Real, Rows, Scratch, even_part, pitch_for};

/// The most sheets of a block.
const MAX_SHEETS: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Blocks<A> {
    groups: usize,
    /// The channels of a group.
    channels: usize,
    pub by_lane: bool,
    real: PhantomData<A>,
}

pub(super) struct Block<A> {
    pub groups: Range<usize>,
    /// Counted over all groups.
    pub channels: Range<usize>,
    pub by_lane: bool,
    real: PhantomData<A>,
}

impl<A: Real> Blocks<A> {
    pub fn new(groups: usize, channels: usize) -> Self {
        Self { groups, channels, by_lane: channels < groups.min(A::LANES / 2), real: PhantomData }
    }

    fn per_group(self) -> usize {
        self.channels.div_ceil(self.width())
    }

    /// The channels of a block within one group. Tiles are up to four sheets wide.
    fn width(self) -> usize {
        even_part(self.channels, MAX_SHEETS * A::LANES).next_multiple_of(4 * A::LANES)
    }

    pub fn count(self) -> usize {
        if self.by_lane { self.groups.div_ceil(A::LANES) } else { self.groups * self.per_group() }
    }

    /// The first block is a largest one.
    pub fn get(self, index: usize) -> Block<A> {
        let (groups, channels) = if self.by_lane {
            let groups = index * A::LANES..self.groups.min((index + 1) * A::LANES);
            (groups.clone(), groups.start * self.channels..groups.end * self.channels)
        } else {
            let group = index / self.per_group();
            let first = group * self.channels + index % self.per_group() * self.width();
            (group..group + 1, first..(first + self.width()).min((group + 1) * self.channels))
        };
        Block { groups, channels, by_lane: self.by_lane, real: PhantomData }
    }

    pub fn iter(self) -> impl Iterator<Item = Block<A>> {
        (0..self.count()).map(move |index| self.get(index))
    }
}

impl<A: Real> Block<A> {
    pub fn sheets(&self) -> usize {
        self.channels.len().div_ceil(if self.by_lane { self.groups.len() } else { A::LANES })
    }

    /// The values of a sheet of `rows` rows.
    pub fn sheet_len(rows: usize) -> usize {
        pitch_for::<A>(rows) * A::LANES
    }

    /// How many sheets take consecutive channels in turn.
    fn interleaved(&self) -> usize {
        if self.by_lane { self.sheets() } else { 1 }
    }

    /// The channels of each set of [`interleaved`](Self::interleaved) sheets.
    fn bundles(&self) -> impl Iterator<Item = Range<usize>> {
        let (size, end) = (self.interleaved() * A::LANES, self.channels.end);
        self.channels.clone().step_by(size).map(move |first| first..end.min(first + size))
    }

    /// Makes sheets of `rows` rows. `fill` gets a channel, and room for its column in whole vectors.
    pub fn pack(&self, rows: usize, sheets: &mut [A], fill: &mut dyn FnMut(usize, &mut [A])) {
        let (pitch, interleaved) = (pitch_for::<A>(rows), self.interleaved());
        let mut columns = Scratch::<A>::new(interleaved * A::LANES * pitch);
        let mut sheets = sheets.chunks_mut(Self::sheet_len(rows));
        for bundle in self.bundles() {
            let count = bundle.len() / interleaved;
            for (channel, column) in bundle.zip(columns.chunks_mut(pitch)) {
                fill(channel, column);
            }
            for (first, sheet) in (0..interleaved).zip(&mut sheets) {
                let (data, len) = (&columns[first * pitch..], rows.next_multiple_of(A::LANES));
                Rows { data, count, len, stride: interleaved * pitch }.transpose(sheet, A::LANES);
            }
        }
    }

    /// Gives `take` the column of each channel in turn, from sheets of `rows` rows.
    pub fn unpack(&self, rows: usize, sheets: &[A], take: &mut dyn FnMut(&[A])) {
        let (pitch, interleaved) = (pitch_for::<A>(rows), self.interleaved());
        let mut columns = Scratch::<A>::new(interleaved * A::LANES * pitch);
        let mut sheets = sheets.chunks(Self::sheet_len(rows));
        for bundle in self.bundles() {
            for (first, data) in (0..interleaved).zip(&mut sheets) {
                Rows { data, count: rows, len: A::LANES, stride: A::LANES }
                    .transpose(&mut columns[first * pitch..], interleaved * pitch);
            }
            columns.chunks(pitch).take(bundle.len()).for_each(|column| take(&column[..rows]));
        }
    }

    /// Sets every row of each channel's column to `value(channel)`.
    pub fn fill(&self, rows: usize, sheets: &mut [A], value: &dyn Fn(usize) -> A) {
        let interleaved = self.interleaved();
        let mut sheets = sheets.chunks_mut(Self::sheet_len(rows));
        for bundle in self.bundles() {
            for (first, sheet) in (bundle.start..).take(interleaved).zip(&mut sheets) {
                let (row, rest) = sheet[..rows * A::LANES].split_at_mut(A::LANES);
                for (lane, channel) in row.iter_mut().zip((first..).step_by(interleaved)) {
                    *lane = if channel < bundle.end { value(channel) } else { A::default() };
                }
                rest.chunks_exact_mut(A::LANES).for_each(|next| next.copy_from_slice(row));
            }
        }
    }
}
