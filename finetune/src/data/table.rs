//! Records of several texts and a label, as tokens.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use minijinja::Value;

use super::dataset::{hash, stored};
use super::encoder::Marked;
use super::order::{Order, split_off};
use super::template::on_large_stack;
use super::{Example, Files, Findings};

/// The records of preferences, of classification or of embeddings. It takes four bytes for each token.
#[derive(Clone, Debug, Default)]
pub struct Table {
    texts: Arc<Texts>,
    rows: Vec<Entry>,
    /// How many records have lost the end of a text.
    pub too_long: usize,
    /// How many records were left out, since they had nothing to learn within that length.
    pub left_out: usize,
    /// What the files have turned out to hold.
    pub findings: Findings,
}

#[derive(Debug, Default)]
struct Texts {
    tokens: Vec<u32>,
    spans: Vec<Range<usize>>,
}

#[derive(Clone, Debug)]
struct Entry {
    texts: Range<usize>,
    label: u32,
}

/// One record of a [`Table`].
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    texts: &'a Texts,
    entry: &'a Entry,
}

impl<'a> Row<'a> {
    /// The chosen and the rejected reply, each with its prompt; or the text to classify; or the anchor, the
    /// positive and any negatives.
    pub fn texts(self) -> impl ExactSizeIterator<Item = Example<'a>> {
        let Texts { tokens, spans } = self.texts;
        spans[self.entry.texts.clone()].iter().map(|span| Example(&tokens[span.clone()]))
    }

    /// The number of its class, or 0 if the table has none.
    pub fn label(self) -> u32 {
        self.entry.label
    }

    /// The tokens of all its texts.
    pub fn token_count(self) -> usize {
        self.texts().map(Example::len).sum()
    }
}

/// What a reader makes of one record.
pub(super) struct Parsed {
    /// None at all if it has nothing to learn.
    pub texts: Vec<Marked>,
    pub label: u32,
    pub is_cut: bool,
    pub format: &'static str,
}

impl Table {
    /// `parse` adds the keys that it ignores to the findings.
    pub(super) fn read(
        files: &Files,
        skips_refused: bool,
        mut parse: impl FnMut(&Value, &mut Findings) -> Result<Parsed> + Send,
    ) -> Result<Self> {
        let (mut table, mut texts) = (Self::default(), Texts::default());
        on_large_stack(|| {
            files.each_record(|place, object| {
                let parsed = parse(object, &mut table.findings);
                let outcome = parsed.map(|parsed| table.add(parsed, &mut texts));
                table.findings.tolerate(skips_refused, place, outcome)
            })
        })?;
        match &table.findings.first_refusal {
            _ if !table.is_empty() => Ok(Self { texts: Arc::new(texts), ..table }),
            Some(refusal) => {
                bail!("every record of {files} was refused, the first at {refusal}")
            }
            None if table.left_out > 0 => {
                bail!("no record of {files} has anything to learn within the maximum length")
            }
            None => bail!("{files} has no records"),
        }
    }

    fn add(&mut self, parsed: Parsed, Texts { tokens, spans }: &mut Texts) {
        *self.findings.formats.entry(parsed.format).or_default() += 1;
        self.too_long += usize::from(parsed.is_cut);
        if parsed.texts.is_empty() {
            self.left_out += 1;
            return;
        }
        let texts = spans.len()..spans.len() + parsed.texts.len();
        self.rows.push(Entry { texts, label: parsed.label });
        for text in parsed.texts {
            spans.push(tokens.len()..tokens.len() + text.len());
            tokens.extend(text.into_iter().map(stored));
        }
    }

    /// How many records there are.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Only a part from [`split_off`](Self::split_off) can be.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The records, in the order of the files.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        (0..self.len()).map(|at| self.row(at))
    }

    /// Takes out up to `count` records, which the seed picks. One always stays.
    #[must_use]
    pub fn split_off(&mut self, count: usize, seed: u64) -> Self {
        let rows = split_off(&mut self.rows, count, seed);
        Self { texts: Arc::clone(&self.texts), rows, ..Self::default() }
    }

    /// FNV-1a of the records, to notice a resumed run on other data.
    pub fn fingerprint(&self) -> u64 {
        hash(self.rows().flat_map(|row| {
            let words = row.texts().flat_map(|text| text.0.iter().copied().chain([u32::MAX]));
            words.chain([row.label(), u32::MAX])
        }))
    }

    fn row(&self, at: usize) -> Row<'_> {
        Row { texts: &self.texts, entry: &self.rows[at] }
    }
}

/// The batches of every epoch. Each depends only on its number and the seed, so a resumed run sees what an
/// unbroken one would.
pub struct RowBatches<'a> {
    table: &'a Table,
    order: Order,
    size: NonZeroUsize,
}

impl<'a> RowBatches<'a> {
    /// One batch of each epoch may have fewer than `size` records.
    pub fn new(table: &'a Table, size: NonZeroUsize, seed: u64) -> Self {
        Self { table, order: Order::new(table.len(), size, seed), size }
    }

    /// How many records a full batch has.
    pub fn size(&self) -> usize {
        self.size.get()
    }

    /// The batch with this number, which counts on through the epochs.
    pub fn get(&mut self, number: usize) -> Vec<Row<'a>> {
        // Batches of one length would be batches of one kind of text.
        self.order.get(number, |_| 0).iter().map(|&at| self.table.row(at)).collect()
    }
}
