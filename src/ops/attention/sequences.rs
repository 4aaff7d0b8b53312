//! Sequences that lie end to end, each of which attends only to itself.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::CHECK;
use crate::base::require;
use crate::primitives::require_room;

#[derive(Clone, Debug)]
pub(super) struct Sequences {
    /// The positions of each.
    pub spans: Vec<Range<usize>>,
    pub longest: usize,
}

impl Sequences {
    /// `scores` is the shape that they would have as one sequence.
    pub fn new(lengths: &[usize], scores: [usize; 4]) -> Result<Self> {
        let [batch, heads, queries, keys] = scores;
        let total = lengths.iter().fold(0, |total: usize, &len| total.saturating_add(len));
        require!(
            CHECK,
            batch <= 1 && queries == total && keys == total,
            "there are {batch} × {queries} queries and {keys} keys, expected a batch of 1 with the {total} positions of the sequences"
        );
        let mut spans = Vec::with_capacity(lengths.len());
        for &len in lengths {
            let start = spans.last().map_or(0, |last: &Range<usize>| last.end);
            spans.push(start..start + len);
        }
        let longest = lengths.iter().copied().max().unwrap_or(0);
        CHECK.size("the padded scores", &[lengths.len(), heads, longest, longest])?;
        Ok(Self { spans, longest })
    }

    /// From `[1, heads, positions, dim]` to `[sequences, heads, longest, dim]`. The padding repeats a row.
    pub fn padded(&self, x: &Tensor) -> Result<Tensor> {
        let (_, heads, positions, dim) = x.dims4()?;
        let shape = (self.spans.len(), heads, self.longest, dim);
        require_room(shape.0 * heads * self.longest, candle_core::DType::I64, x.device())?;
        let mut rows = Vec::new();
        for span in &self.spans {
            for head in 0..heads {
                let places = (span.start..).take(self.longest).map(|at| at.min(positions - 1));
                rows.extend(places.map(|at| (head * positions + at) as i64));
            }
        }
        pick_rows(&x.reshape(((), dim))?, &Tensor::new(rows, x.device())?)?.reshape(shape)
    }

    /// The way back.
    pub fn packed(&self, y: &Tensor) -> Result<Tensor> {
        let (_, heads, longest, dim) = y.dims4()?;
        let mut rows = Vec::new();
        for head in 0..heads {
            for (number, span) in self.spans.iter().enumerate() {
                let first = (number * heads + head) * longest;
                rows.extend((first..first + span.len()).map(|row| row as i64));
            }
        }
        let rows = Tensor::new(rows, y.device())?;
        pick_rows(&y.reshape(((), dim))?, &rows)?.reshape((1, heads, (), dim))
    }

    /// 1 for each key that is no padding, as `[sequences, 1, 1, longest]`.
    pub fn is_key(&self, like: &Tensor) -> Result<Tensor> {
        let of_span = |span: &Range<usize>| {
            let len = span.len();
            (0..self.longest).map(move |at| u8::from(at < len))
        };
        let flags = self.spans.iter().flat_map(of_span).collect();
        Tensor::from_vec(flags, (self.spans.len(), 1, 1, self.longest), like.device())
    }
}

/// An embedding's lookup would have a GPU wait for the check of these numbers.
fn pick_rows(matrix: &Tensor, rows: &Tensor) -> Result<Tensor> {
    matrix.contiguous()?.index_select(rows, 0)
}
