//! One view of every task's data.

use std::num::NonZeroUsize;

use candle_finetune::data::{Batches, Dataset, Example, Findings, Row, RowBatches, Table};

/// One example.
pub struct Item<'a> {
    pub texts: Vec<Example<'a>>,
    pub label: u32,
}

pub trait Examples: Default {
    fn items(&self) -> impl ExactSizeIterator<Item = Item<'_>>;

    /// The batch of each number, as the task has them.
    fn batches<'a>(&'a self, size: NonZeroUsize, seed: u64) -> impl FnMut(usize) -> Vec<Item<'a>>;

    fn split_off(&mut self, count: usize, seed: u64) -> Self;

    fn fingerprint(&self) -> u64;

    /// With how many records were too long, and how many were left out.
    fn findings(&self) -> (&Findings, [usize; 2]);

    fn count(&self) -> usize {
        self.items().len()
    }

    fn has_chats(&self) -> bool {
        self.findings().0.formats.keys().any(|format| format.contains("chats"))
    }
}

impl<'a> From<Example<'a>> for Item<'a> {
    fn from(example: Example<'a>) -> Self {
        Self { texts: vec![example], label: 0 }
    }
}

impl<'a> From<Row<'a>> for Item<'a> {
    fn from(row: Row<'a>) -> Self {
        Self { texts: row.texts().collect(), label: row.label() }
    }
}

impl Examples for Dataset {
    fn items(&self) -> impl ExactSizeIterator<Item = Item<'_>> {
        self.examples().map(Item::from)
    }

    fn batches<'a>(&'a self, size: NonZeroUsize, seed: u64) -> impl FnMut(usize) -> Vec<Item<'a>> {
        let mut batches = Batches::new(self, size, seed);
        move |number| batches.get(number).into_iter().map(Item::from).collect()
    }

    fn split_off(&mut self, count: usize, seed: u64) -> Self {
        Dataset::split_off(self, count, seed)
    }

    fn fingerprint(&self) -> u64 {
        Dataset::fingerprint(self)
    }

    fn findings(&self) -> (&Findings, [usize; 2]) {
        (&self.findings, [self.too_long, self.left_out])
    }
}

impl Examples for Table {
    fn items(&self) -> impl ExactSizeIterator<Item = Item<'_>> {
        self.rows().map(Item::from)
    }

    fn batches<'a>(&'a self, size: NonZeroUsize, seed: u64) -> impl FnMut(usize) -> Vec<Item<'a>> {
        let mut batches = RowBatches::new(self, size, seed);
        move |number| batches.get(number).into_iter().map(Item::from).collect()
    }

    fn split_off(&mut self, count: usize, seed: u64) -> Self {
        Table::split_off(self, count, seed)
    }

    fn fingerprint(&self) -> u64 {
        Table::fingerprint(self)
    }

    fn findings(&self) -> (&Findings, [usize; 2]) {
        (&self.findings, [self.too_long, self.left_out])
    }
}
