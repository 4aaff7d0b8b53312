//! The examples of a file, as tokens.

use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::Encoder;
use super::batches::shuffled;
use super::encoder::Marked;
use super::files::{Source, each_piece};
use super::records::Record;

/// The bit of a stored token that says it is to be learnt.
const COUNTS: u32 = 1 << 31;

/// Examples of at most so many tokens. It takes four bytes for each token, and sixteen for each example.
#[derive(Clone, Debug, Default)]
pub struct Dataset {
    tokens: Arc<Vec<u32>>,
    examples: Vec<Range<usize>>,
    /// How many records were longer than an example. Text is split, and the other kinds lose their end.
    pub too_long: usize,
    /// How many records were left out, since they had nothing to learn within that length.
    pub left_out: usize,
}

/// Two or more tokens, of which some after the first are to be learnt.
#[derive(Clone, Copy, Debug)]
pub struct Example<'a>(&'a [u32]);

impl Example<'_> {
    /// transformers' `input_ids`.
    pub fn tokens(self) -> Vec<u32> {
        self.0.iter().map(|token| token & !COUNTS).collect()
    }

    /// transformers' `labels`: each token if it is to be learnt, and otherwise -100.
    pub fn labels(self) -> Vec<i64> {
        let label = |(at, token): (usize, &u32)| match at > 0 && token & COUNTS != 0 {
            true => i64::from(token & !COUNTS),
            false => -100,
        };
        self.0.iter().enumerate().map(label).collect()
    }

    pub(super) fn len(self) -> usize {
        self.0.len()
    }
}

impl Dataset {
    /// Reads plain text, JSON Lines or a JSON array. An error names the line of the record that caused it.
    pub fn read(path: &Path, encoder: &Encoder, max_length: usize) -> Result<Self> {
        ensure!(max_length >= 2, "the length of an example is {max_length}, expected 2 or more");
        let mut reader = Reader { encoder, max_length, tokens: Vec::new(), read: Self::default() };
        reader.file(path).with_context(|| format!("cannot train on {}", path.display()))?;
        Ok(Self { tokens: Arc::new(reader.tokens), ..reader.read })
    }

    /// How many examples there are.
    pub fn len(&self) -> usize {
        self.examples.len()
    }

    /// Only a part from [`split_off`](Self::split_off) can be.
    pub fn is_empty(&self) -> bool {
        self.examples.is_empty()
    }

    /// The examples, in the order of the file.
    pub fn examples(&self) -> impl ExactSizeIterator<Item = Example<'_>> {
        (0..self.len()).map(|at| self.example(at))
    }

    /// Takes out up to `count` examples, which the seed picks. One always stays.
    #[must_use]
    pub fn split_off(&mut self, count: usize, seed: u64) -> Self {
        let mut order = shuffled(self.len(), [seed, u64::MAX]);
        let mut rest = order.split_off(count.min(self.len().saturating_sub(1)));
        let [taken, rest] = [&mut order, &mut rest].map(|part| {
            part.sort_unstable();
            part.iter().map(|&at| self.examples[at].clone()).collect()
        });
        self.examples = rest;
        Self { tokens: Arc::clone(&self.tokens), examples: taken, ..Self::default() }
    }

    /// FNV-1a of the examples, to notice a resumed run on other data.
    pub fn fingerprint(&self) -> u64 {
        let words = self.examples().flat_map(|example| example.0.iter().copied().chain([u32::MAX]));
        words.fold(0xcbf2_9ce4_8422_2325, |hash, word| {
            (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3)
        })
    }

    pub(super) fn example(&self, at: usize) -> Example<'_> {
        Example(&self.tokens[self.examples[at].clone()])
    }
}

struct Reader<'a> {
    encoder: &'a Encoder,
    max_length: usize,
    tokens: Vec<u32>,
    read: Dataset,
}

impl Reader<'_> {
    fn file(&mut self, path: &Path) -> Result<()> {
        match Source::open(path)? {
            (source, true) => source.each_record(|object| self.record(Record::new(&object)?))?,
            (source, false) => {
                self.text(source, |piece| piece.replace("\r\n", "\n").replace('\r', "\n"))?;
            }
        }
        let Dataset { too_long, .. } = self.read;
        ensure!(
            too_long == 0 || !self.read.is_empty(),
            "no record has anything to learn within its first {} tokens",
            self.max_length
        );
        ensure!(!self.read.is_empty(), "it is empty");
        Ok(())
    }

    fn record(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Text(text) => {
                let examples = self.text(text.as_bytes(), str::to_owned)?;
                self.read.too_long += usize::from(examples > 1);
                self.read.left_out += usize::from(examples == 0);
            }
            Record::Completion { prompt, completion } => {
                self.example(self.encoder.completion(&prompt, &completion, self.max_length)?)
            }
            Record::Chat(chat) => self.example(self.encoder.chat(&chat, self.max_length)?),
        }
        Ok(())
    }

    fn example(&mut self, mut tokens: Marked) {
        self.read.too_long += usize::from(tokens.len() > self.max_length);
        tokens.truncate(self.max_length);
        if !tokens.iter().skip(1).any(|&(_, counts)| counts) {
            self.read.left_out += 1;
            return;
        }
        let start = self.tokens.len();
        self.tokens
            .extend(tokens.iter().map(|&(id, counts)| if counts { id | COUNTS } else { id }));
        self.read.examples.push(start..self.tokens.len());
    }

    /// Adds a text as examples that each start with the last token of the one before, and returns how many.
    fn text(&mut self, text: impl Read, tidy: impl Fn(&str) -> String) -> Result<usize> {
        let (start, mut is_blank) = (self.tokens.len(), true);
        self.tokens.extend(self.encoder.start);
        each_piece(text, |piece| {
            is_blank &= piece.trim().is_empty();
            self.tokens.extend(
                self.encoder.tokenize(&tidy(piece))?.get_ids().iter().map(|id| id | COUNTS),
            );
            Ok(())
        })?;
        if is_blank {
            self.tokens.truncate(start);
            return Ok(0);
        }
        let end_token = self.encoder.end.map(|end| end | COUNTS);
        self.tokens.extend(end_token.filter(|end| self.tokens.last() != Some(end)));
        let (end, known) = (self.tokens.len(), self.read.len());
        let starts = (start..end.saturating_sub(1)).step_by(self.max_length - 1);
        self.read
            .examples
            .extend(starts.map(|first| first..end.min(first.saturating_add(self.max_length))));
        Ok(self.read.len() - known)
    }
}
