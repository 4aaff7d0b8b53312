//! Copies what the windows of a band cover, with zeros for the padding, so that each element of a
//! patch lies at the sum of two offsets: its window's and its tap's.

use std::ops::Range;

use super::bands::Band;
use super::copying::{Copying, Piece};
use super::phases::Phase;
use crate::cpu::{BLOCK, Reader, Real, Rows, Scratch, pitch_for, zip};

/// How one axis is laid out in the copy: as runs of source positions that are `step` apart.
struct Layout {
    windows: usize,
    start: isize,
    runs: usize,
    run_len: usize,
    /// From one run's start to the next, in the source.
    run_gap: usize,
    step: usize,
    /// From one window to the next, and from one tap to the next, in the copy.
    window_gap: usize,
    tap_gap: usize,
}

impl Layout {
    /// One run over all that the windows span, or one for each tap if that skips more than it repeats.
    fn new(phase: Phase, windows: Range<usize>) -> Self {
        let Phase { stride, dilation, taps, .. } = phase;
        let start = phase.start + (windows.start * stride).cast_signed();
        let windows = windows.len();
        let span = (windows - 1) * stride + (taps - 1) * dilation + 1;
        let (runs, run_len, step, window_gap, tap_gap) = match span <= windows * taps {
            true => (1, span, 1, stride, dilation),
            false => (taps, windows, stride, 1, windows),
        };
        Self { windows, start, runs, run_len, run_gap: dilation, step, window_gap, tap_gap }
    }

    fn len(&self) -> usize {
        self.runs * self.run_len
    }

    /// The part of each run that lies within a source of this size.
    fn pieces(&self, size: usize) -> impl Iterator<Item = Piece> {
        (0..self.runs).filter_map(move |run| {
            let start = self.start + (run * self.run_gap).cast_signed();
            let before = |limit: usize| {
                let distance = (limit.cast_signed() - start).max(0).cast_unsigned();
                distance.div_ceil(self.step).min(self.run_len)
            };
            let (first, end) = (before(0), before(size));
            let from = (start + (first * self.step).cast_signed()).cast_unsigned();
            (first < end).then(|| Piece { from, to: run * self.run_len + first, len: end - first })
        })
    }
}

/// The copy of some channels of a source, for one band and phase.
pub(super) struct Stage<A: Real> {
    /// Where each window of the band starts.
    pub windows: Vec<usize>,
    /// From there to each tap of each channel.
    pub taps: Vec<usize>,
    pub values: Scratch<A>,
    /// With a group in each lane, one channel of each is copied here first.
    lanes: Option<Scratch<A>>,
    copying: Copying,
    /// From one channel to the next, in the copy and in the source.
    pitch: usize,
    plane: usize,
}

impl<A: Real> Stage<A> {
    /// Room for so many channels of a source of shape `dims`. `None` if the band lacks this phase.
    pub fn new(
        dims: [usize; 4],
        band: &Band,
        phases: [Phase; 2],
        channels: usize,
        by_lane: bool,
    ) -> Option<Self> {
        let [_, all_channels, height, width] = dims;
        let within = [phases[0].within(&band.rows), phases[1].within(&band.columns)];
        if within.iter().any(Range::is_empty) {
            return None;
        }
        let [down, across] = [0, 1].map(|axis| Layout::new(phases[axis], within[axis].clone()));
        let (row_len, area) = (across.len(), down.len() * across.len());
        let pitch = pitch_for::<A>(band.samples.len() * area);
        let mut copying = Copying::new(across.step);
        let in_row: Vec<Piece> = across.pieces(width).collect();
        for (place, sample) in band.samples.clone().enumerate() {
            for rows in down.pieces(height) {
                for row in 0..rows.len {
                    let from =
                        (sample * all_channels * height + rows.from + row * down.step) * width;
                    let to = place * area + (rows.to + row) * row_len;
                    for piece in &in_row {
                        copying.add(Piece {
                            from: from + piece.from,
                            to: to + piece.to,
                            len: piece.len,
                        });
                    }
                }
            }
        }
        let zeros = |len: usize| {
            let mut values = Scratch::new(len);
            // Copies never touch the padding, so it stays zero from one channel to the next.
            if copying.len() < band.samples.len() * area {
                values.fill(A::default());
            }
            values
        };
        Some(Self {
            windows: offsets(
                0,
                [band.samples.len(), down.windows, across.windows],
                [area, down.window_gap * row_len, across.window_gap],
            ),
            taps: offsets(
                0,
                [channels, phases[0].taps, phases[1].taps],
                [pitch, down.tap_gap * row_len, across.tap_gap],
            ),
            values: match by_lane {
                true => Scratch::new(channels * pitch * A::LANES),
                false => zeros(channels * pitch),
            },
            lanes: by_lane.then(|| zeros(A::LANES * pitch)),
            copying,
            pitch,
            plane: height * width,
        })
    }

    /// Copies these `channels` of each of the `groups`, which have `group_size` channels.
    pub fn load(
        &mut self,
        source: &mut Reader<A>,
        groups: &Range<usize>,
        group_size: usize,
        channels: Range<usize>,
    ) {
        let Self { values, lanes, copying, pitch, plane, .. } = self;
        let ahead = if lanes.is_some() { group_size * *plane } else { *plane };
        let mut copy = |group: usize, channel: usize, to: &mut [A]| {
            for span in copying.spans() {
                let start = (group * group_size + channel) * *plane + span.from;
                // The same span of the next copy, which is too far away for the hardware to guess.
                source.prefetch(start + ahead, span.len);
                copying.place(span, source.read(start, span.len), to);
            }
        };
        let Some(lanes) = lanes else {
            for (channel, to) in channels.zip(values.chunks_mut(*pitch)) {
                copy(groups.start, channel, to);
            }
            return;
        };
        for (channel, sheet) in channels.zip(values.chunks_mut(*pitch * A::LANES)) {
            for (group, to) in groups.clone().zip(lanes.chunks_mut(*pitch)) {
                copy(group, channel, to);
            }
            Rows { data: lanes, count: groups.len(), len: *pitch, stride: *pitch }
                .transpose(sheet, A::LANES);
        }
    }

    /// The same for one group, in words of two bf16. Each of `channels` lies in the first half of the group, and
    /// shares its words with its counterpart in the second half, or with zeros if it has none.
    pub fn load_words(
        &mut self,
        [lows, highs]: &mut [Reader<A>; 2],
        group: usize,
        group_size: usize,
        channels: Range<usize>,
    ) {
        let (half, mut words) = (group_size.div_ceil(2), Scratch::new(BLOCK));
        for (channel, to) in channels.zip(self.values.chunks_mut(self.pitch)) {
            for span in self.copying.spans() {
                let low = (group * group_size + channel) * self.plane + span.from;
                let high = low + half * self.plane;
                lows.prefetch(low + self.plane, span.len);
                highs.prefetch(high + self.plane, span.len);
                let high =
                    if channel + half < group_size { highs.read(high, span.len) } else { &[] };
                zip(lows.read(low, span.len), high, &mut words);
                self.copying.place(span, &words, to);
            }
        }
    }

    /// A bound on the bytes of a stage for a band no larger than `band`.
    pub fn memory(band: &Band, phases: [Phase; 2], channels: usize, by_lane: bool) -> f64 {
        let len = |phase: Phase, targets: &Range<usize>| {
            Layout::new(phase, 0..targets.len().div_ceil(phase.step)).len() as f64
        };
        let rows = band.samples.len() as f64 * len(phases[0], &band.rows);
        let row_len = len(phases[1], &band.columns);
        let copies = if by_lane { (channels + 1) * A::LANES } else { channels };
        let values = (rows * row_len + 2.0 * A::LANES as f64) * copies as f64;
        let step = Layout::new(phases[1], 0..band.columns.len().div_ceil(phases[1].step)).step;
        let pieces =
            (rows + 1.0) * (phases[1].taps as f64 + row_len / Copying::longest_piece(step) as f64);
        let taps = (channels * phases[0].taps * phases[1].taps) as f64;
        (values + row_len) * size_of::<A>() as f64 + 128.0 * pieces + 8.0 * taps
    }
}

/// The offsets of a block of `counts` things that lie `gaps` apart, from `first` on, in row-major order.
pub(super) fn offsets(first: usize, counts: [usize; 3], gaps: [usize; 3]) -> Vec<usize> {
    let mut offsets = Vec::with_capacity(counts.iter().product());
    for outer in 0..counts[0] {
        for middle in 0..counts[1] {
            let start = first + outer * gaps[0] + middle * gaps[1];
            offsets.extend((0..counts[2]).map(|inner| start + inner * gaps[2]));
        }
    }
    offsets
}
