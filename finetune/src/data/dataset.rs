//! The examples of a file, as tokens.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::order::split_off;
use super::reading::{Findings, Reader};
use super::template::on_large_stack;
use super::{Encoder, Files};

/// The bit of a stored token that says it is to be learnt.
const COUNTS: u32 = 1 << 31;
/// The bit of a start token that comes in the middle of a text, before a later piece of it.
const RESTARTS: u32 = 1 << 30;

/// Examples of at most so many tokens. It takes four bytes for each token, and sixteen for each example.
#[derive(Clone, Debug, Default)]
pub struct Dataset {
    tokens: Arc<Vec<u32>>,
    examples: Vec<Range<usize>>,
    /// How many records were longer than an example. Text is split, and the other kinds lose their end.
    pub too_long: usize,
    /// How many records were left out, since they had nothing to learn within that length.
    pub left_out: usize,
    /// What the file has turned out to hold.
    pub findings: Findings,
}

/// The tokens of one text. For a decoder there are two or more, of which some after the first are to be learnt.
#[derive(Clone, Copy, Debug)]
pub struct Example<'a>(pub(super) &'a [u32]);

impl Example<'_> {
    /// transformers' `input_ids`.
    pub fn tokens(self) -> Vec<u32> {
        self.0.iter().map(|token| token & !(COUNTS | RESTARTS)).collect()
    }

    /// transformers' `labels`: each token if it is to be learnt, and otherwise -100.
    pub fn labels(self) -> Vec<i64> {
        let label = |(at, token): (usize, &u32)| match at > 0 && token & COUNTS != 0 {
            true => i64::from(token & !COUNTS),
            false => -100,
        };
        self.0.iter().enumerate().map(label).collect()
    }

    /// How many tokens it has.
    #[expect(clippy::len_without_is_empty, reason = "it always has some")]
    pub fn len(self) -> usize {
        self.0.len()
    }
}

impl Dataset {
    /// Reads a file in any of the formats that [`Files`] lists, or a folder. An error names the line or row of the record that caused it.
    /// A record that cannot be learnt as it is meant is refused, such as a reply that the template does not print whole.
    pub fn read(path: &Path, encoder: &Encoder, max_length: usize) -> Result<Self> {
        Self::read_files(&Files::new(&[path.to_owned()])?, encoder, max_length, false)
    }

    /// The same, but refused records are left out, and counted in [`findings`](Self::findings).
    pub fn read_skipping(path: &Path, encoder: &Encoder, max_length: usize) -> Result<Self> {
        Self::read_files(&Files::new(&[path.to_owned()])?, encoder, max_length, true)
    }

    /// Reads the files one after another. `skips_refused` chooses between the two behaviours above.
    pub fn read_files(
        files: &Files,
        encoder: &Encoder,
        max_length: usize,
        skips_refused: bool,
    ) -> Result<Self> {
        ensure!(max_length >= 2, "the maximum length is {max_length}, expected 2 or more");
        let read = || {
            let (mut tokens, mut examples) = (Vec::new(), Vec::new());
            let take = |example: &[(u32, bool)], restarts: bool| {
                let start = tokens.len();
                examples.push(start..start + example.len());
                tokens.extend(example.iter().copied().map(stored));
                if restarts {
                    tokens[start] |= RESTARTS;
                }
            };
            let findings = Findings::default();
            let mut reader = Reader {
                encoder,
                max_length,
                skips_refused,
                take,
                findings,
                too_long: 0,
                left_out: 0,
            };
            reader.files(files)?;
            let Reader { findings, too_long, left_out, .. } = reader;
            Self { tokens: Arc::new(tokens), examples, too_long, left_out, findings }
                .unless_empty(max_length)
                .with_context(|| format!("cannot train on {files}"))
        };
        on_large_stack(read)
    }

    fn unless_empty(self, max_length: usize) -> Result<Self> {
        match &self.findings.first_refusal {
            _ if !self.is_empty() => Ok(self),
            _ if self.too_long > 0 => {
                bail!(
                    "no record has anything to learn within its first {max_length} tokens; raise the maximum length"
                )
            }
            Some(refusal) => bail!("every record was refused, the first at {refusal}"),
            None if self.left_out > 0 => bail!("no record has anything to learn"),
            None => bail!("it is empty"),
        }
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
        let taken = split_off(&mut self.examples, count, seed);
        Self { tokens: Arc::clone(&self.tokens), examples: taken, ..Self::default() }
    }

    /// FNV-1a of the examples, to notice a resumed run on other data.
    pub fn fingerprint(&self) -> u64 {
        // A later piece of a text is hashed with the token before it, which says more than its start token.
        let word =
            |at: usize| self.tokens[if self.tokens[at] & RESTARTS == 0 { at } else { at - 1 }];
        let words =
            self.examples.iter().flat_map(|example| example.clone().map(word).chain([u32::MAX]));
        hash(words)
    }

    pub(super) fn example(&self, at: usize) -> Example<'_> {
        Example(&self.tokens[self.examples[at].clone()])
    }
}

pub(super) fn stored((id, counts): (u32, bool)) -> u32 {
    if counts { id | COUNTS } else { id }
}

/// FNV-1a.
pub(super) fn hash(words: impl Iterator<Item = u32>) -> u64 {
    words.fold(0xcbf2_9ce4_8422_2325, |hash, word| {
        (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3)
    })
}
