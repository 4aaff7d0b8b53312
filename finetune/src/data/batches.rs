//! A dataset's batches, and their padding.

use std::cmp::Reverse;
use std::num::NonZeroUsize;

use candle_core::{Device, Result, Tensor};

use super::order::Order;
use super::{Dataset, Example};

/// The batches of every epoch. Each depends only on its number and the seed, so a resumed run sees what an
/// unbroken one would. The examples of a batch are of much the same length.
pub struct Batches<'a> {
    dataset: &'a Dataset,
    order: Order,
}

impl<'a> Batches<'a> {
    /// One batch of each epoch may have fewer than `size` examples.
    pub fn new(dataset: &'a Dataset, size: NonZeroUsize, seed: u64) -> Self {
        Self { dataset, order: Order::new(dataset.len(), size, seed) }
    }

    /// How many batches it takes to see every example once.
    pub fn per_epoch(&self) -> usize {
        self.order.per_epoch()
    }

    /// The batch with this number, which counts on through the epochs.
    pub fn get(&mut self, number: usize) -> Vec<Example<'a>> {
        let dataset = self.dataset;
        let batch = self.order.get(number, |at| dataset.example(at).len());
        batch.iter().map(|&at| dataset.example(at)).collect()
    }
}

/// Examples that are padded on the right, as [`CausalLm::loss`](crate::causal_lm::CausalLm::loss) takes them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// All but each example's last token.
    pub inputs: Tensor,
    /// The token after each of those, or -100.
    pub targets: Tensor,
    /// How many targets are not -100.
    pub counted: usize,
    /// How many inputs are not padding.
    pub tokens: usize,
}

impl Batch {
    /// Cuts `examples` into batches of at most `max_tokens` with their padding, or of one example.
    pub fn parts<'a>(
        examples: Vec<Example<'a>>,
        max_tokens: usize,
        device: &'a Device,
    ) -> impl Iterator<Item = Result<Self>> + 'a {
        Self::groups(examples, max_tokens).into_iter().map(|group| Self::padded(&group, device))
    }

    /// The examples of each of those batches.
    pub(crate) fn groups(mut examples: Vec<Example>, max_tokens: usize) -> Vec<Vec<Example>> {
        examples.sort_by_key(|example| Reverse(example.len()));
        Self::cut(&examples, max_tokens, |example| example.len() - 1)
    }

    /// Cuts items, the longest first, into groups of at most `max_tokens` when each is padded to its longest.
    pub(crate) fn cut<T: Clone>(
        items: &[T],
        max_tokens: usize,
        length: impl Fn(&T) -> usize,
    ) -> Vec<Vec<T>> {
        let (mut groups, mut rest) = (Vec::new(), items);
        while let Some(longest) = rest.first() {
            let count = (max_tokens / length(longest)).clamp(1, rest.len());
            groups.push(rest[..count].to_vec());
            rest = &rest[count..];
        }
        groups
    }

    pub(crate) fn padded(examples: &[Example], device: &Device) -> Result<Self> {
        let width = examples.iter().map(|example| example.len() - 1).max().unwrap_or(0);
        let (mut inputs, mut targets) = (Vec::new(), Vec::new());
        for (rows, example) in (1..).zip(examples) {
            inputs.extend(&example.tokens()[..example.len() - 1]);
            targets.extend(&example.labels()[1..]);
            inputs.resize(rows * width, 0u32);
            targets.resize(rows * width, -100i64);
        }
        Ok(Self {
            counted: targets.iter().filter(|&&target| target >= 0).count(),
            tokens: examples.iter().map(|example| example.len() - 1).sum(),
            inputs: Tensor::from_vec(inputs, (examples.len(), width), device)?,
            targets: Tensor::from_vec(targets, (examples.len(), width), device)?,
        })
    }
}
