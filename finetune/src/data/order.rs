//! Shuffles examples into batches, and picks the ones to hold out.

use std::num::NonZeroUsize;

/// The examples of this many batches are sorted by length together.
const BATCHES_SORTED: usize = 32;

/// An order of `0..len` that follows from `seeds` alone, in every release.
fn shuffled(len: usize, seeds: [u64; 2]) -> Vec<usize> {
    // SplitMix64.
    let mix = |state: u64, word: u64| {
        let state = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ state >> 31
    };
    let (seed, mut order) = (seeds.into_iter().fold(0, mix), Vec::from_iter(0..len));
    order.sort_by_cached_key(|&at| mix(seed, at as u64));
    order
}

/// Takes out up to `count` items, which the seed picks. One always stays, and both parts keep their order.
pub(super) fn split_off<T: Clone>(items: &mut Vec<T>, count: usize, seed: u64) -> Vec<T> {
    let mut order = shuffled(items.len(), [seed, u64::MAX]);
    let mut rest = order.split_off(count.min(items.len().saturating_sub(1)));
    let [taken, rest] = [&mut order, &mut rest].map(|part| {
        part.sort_unstable();
        part.iter().map(|&at| items[at].clone()).collect()
    });
    *items = rest;
    taken
}

/// Which examples are in each batch of every epoch.
pub(super) struct Order {
    count: usize,
    size: usize,
    seed: u64,
    /// The last epoch that was asked for, and its batches.
    epoch: Option<usize>,
    batches: Vec<Vec<usize>>,
}

impl Order {
    pub fn new(count: usize, size: NonZeroUsize, seed: u64) -> Self {
        Self { count, size: size.get(), seed, epoch: None, batches: Vec::new() }
    }

    pub fn per_epoch(&self) -> usize {
        self.count.div_ceil(self.size)
    }

    /// The examples of a batch are of much the same `length`.
    pub fn get(&mut self, number: usize, length: impl Fn(usize) -> usize) -> &[usize] {
        let Some(epoch) = number.checked_div(self.per_epoch()) else { return &[] };
        if self.epoch != Some(epoch) {
            let mut order = shuffled(self.count, [self.seed, 2 * epoch as u64]);
            for window in order.chunks_mut(self.size.saturating_mul(BATCHES_SORTED)) {
                window.sort_by_key(|&at| length(at));
            }
            let batches: Vec<&[usize]> = order.chunks(self.size).collect();
            let batch_order = shuffled(batches.len(), [self.seed, 2 * epoch as u64 + 1]);
            self.batches = batch_order.into_iter().map(|at| batches[at].to_vec()).collect();
            self.epoch = Some(epoch);
        }
        &self.batches[number % self.per_epoch()]
    }
}
