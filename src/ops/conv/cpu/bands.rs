//! Cuts the positions of a batch into bands: whole planes of some samples, whole rows of one plane,
//! or a part of one row. So a band is contiguous in each plane.

use std::ops::Range;

use crate::cpu::{Reader, Real, even_part};

#[derive(Clone, Copy)]
pub(super) struct Bands {
    /// The samples, rows and columns of the batch.
    extent: [usize; 3],
    /// Those of a band, except at the ends.
    size: [usize; 3],
}

#[derive(Clone, PartialEq)]
pub(super) struct Band {
    pub samples: Range<usize>,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Bands {
    /// Bands of at most `most` positions.
    pub fn new(extent @ [samples, rows, columns]: [usize; 3], most: usize) -> Self {
        let part = |len: usize, inner: usize| even_part(len, (most / inner).max(1));
        Self {
            extent,
            size: [part(samples, rows * columns), part(rows, columns), part(columns, 1)],
        }
    }

    fn counts(self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.extent[axis].div_ceil(self.size[axis]))
    }

    pub fn count(self) -> usize {
        self.counts().iter().product()
    }

    /// How many bands a plane is cut into.
    pub fn per_plane(self) -> usize {
        self.counts()[1..].iter().product()
    }

    /// The first band is a largest one.
    pub fn get(self, index: usize) -> Band {
        let [_, down, across] = self.counts();
        let range = |axis: usize, at: usize| {
            at * self.size[axis]..self.extent[axis].min((at + 1) * self.size[axis])
        };
        Band {
            samples: range(0, index / (down * across)),
            rows: range(1, index / across % down),
            columns: range(2, index % across),
        }
    }
}

impl Band {
    /// The positions in one plane.
    pub fn area(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub fn positions(&self) -> usize {
        self.samples.len() * self.area()
    }

    /// Copies its positions in one channel of a tensor with `dims`.
    pub fn copy_channel<A: Real>(
        &self,
        (tensor, dims): (&mut Reader<A>, [usize; 4]),
        channel: usize,
        to: &mut [A],
    ) {
        let [_, channels, height, width] = dims;
        let run = if self.columns.len() == width { self.area() } else { self.columns.len() };
        for (sample, to) in self.samples.clone().zip(to.chunks_mut(self.area())) {
            for (row, to) in self.rows.clone().zip(to.chunks_mut(run)) {
                let plane = sample * channels + channel;
                let start = (plane * height + row) * width + self.columns.start;
                tensor.prefetch(start + height * width, run);
                to.copy_from_slice(tensor.read(start, run));
            }
        }
    }
}
