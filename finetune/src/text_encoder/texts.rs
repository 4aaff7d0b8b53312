//! A batch without padding.

use std::ops::Range;

use candle_core::{Device, Result, Tensor};

/// The tokens of several texts, end to end. Collect it from a list of ids for each text.
#[derive(Clone, Debug, Default)]
pub struct Texts {
    ids: Vec<u32>,
    lengths: Vec<usize>,
}

impl<T: AsRef<[u32]>> FromIterator<T> for Texts {
    fn from_iter<I: IntoIterator<Item = T>>(all: I) -> Self {
        let mut texts = Self::default();
        for text in all {
            texts.ids.extend(text.as_ref());
            texts.lengths.push(text.as_ref().len());
        }
        texts
    }
}

impl Texts {
    /// All the tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// How many tokens each text has.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// Where each text's tokens are.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.lengths.iter().scan(0, |end, length| {
            *end += length;
            Some(*end - length..*end)
        })
    }

    /// The row that `pick` takes of each text.
    pub(super) fn rows(&self, pick: fn(Range<usize>) -> usize, device: &Device) -> Result<Tensor> {
        Tensor::from_iter(self.spans().map(|span| pick(span) as u32), device)
    }
}
