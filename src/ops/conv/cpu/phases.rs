//! Gathering and spreading as one thing: a window that slides over a source.
//!
//! Spreading with a stride of s reaches every s-th position of the images through the same taps. Each
//! such *phase* is a window of its own over the features, so no zeros are multiplied.

use std::ops::Range;

use super::super::Direction;
use crate::base::Axis;

/// Along one axis: target `first + j * step` reads the source at `start + j * stride + i * dilation`
/// through tap i.
#[derive(Clone, Copy)]
pub(super) struct Phase {
    pub first: usize,
    pub step: usize,
    pub start: isize,
    pub stride: usize,
    pub dilation: usize,
    pub taps: usize,
    /// The place in the kernel of tap 0, and the distance to the next.
    in_kernel: (usize, isize),
}

impl Phase {
    /// The phases that have any taps. Each position of the kernel is in one of them.
    pub fn all(axis: Axis, direction: Direction) -> Vec<Self> {
        match direction {
            Direction::Gather => vec![Self::gathering(axis)],
            Direction::Spread => {
                let lasts = axis.kernel.saturating_sub(axis.tap_period())..axis.kernel;
                lasts.map(|last| Self::spreading(axis, last)).collect()
            }
        }
    }

    /// One with the most taps.
    pub fn widest(axis: Axis, direction: Direction) -> Self {
        match direction {
            Direction::Gather => Self::gathering(axis),
            Direction::Spread => Self::spreading(axis, axis.kernel - 1),
        }
    }

    pub fn gathering(Axis { kernel, stride, padding, dilation, .. }: Axis) -> Self {
        let start = -padding.cast_signed();
        Self { first: 0, step: 1, start, stride, dilation, taps: kernel, in_kernel: (0, 1) }
    }

    /// The phase whose last place in the kernel is `last`. Its taps go backwards from there.
    fn spreading(axis: Axis, last: usize) -> Self {
        let (stride, period) = (axis.stride, axis.tap_period());
        let offset = (last * axis.dilation).cast_signed() - axis.padding.cast_signed();
        Self {
            first: offset.rem_euclid(stride.cast_signed()).cast_unsigned(),
            step: stride,
            start: -offset.div_euclid(stride.cast_signed()),
            stride: 1,
            dilation: period * axis.dilation / stride,
            taps: last / period + 1,
            in_kernel: (last, -period.cast_signed()),
        }
    }

    /// The place in the kernel of each tap.
    pub fn kernel_places(self) -> impl Iterator<Item = usize> {
        let (first, step) = self.in_kernel;
        (0..self.taps).map(move |tap| first.wrapping_add_signed(tap.cast_signed() * step))
    }

    /// The j of those `targets` that are in this phase.
    pub fn within(self, targets: &Range<usize>) -> Range<usize> {
        let before = |target: usize| target.saturating_sub(self.first).div_ceil(self.step);
        before(targets.start)..before(targets.end)
    }
}
