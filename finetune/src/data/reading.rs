//! From the records of a file to examples.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;

use super::encoder::{Encoder, Marked};
use super::files::{Files, Place};
use super::formats::{Contents, each_piece};
use super::records::Record;
use super::refusal::{Refusal, refused};

/// What a file has turned out to hold, for telling the user.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Findings {
    /// The name of each format, with how many records have it.
    pub formats: BTreeMap<&'static str, usize>,
    /// The keys that change nothing, since neither this crate nor the chat template reads them.
    pub ignored_keys: BTreeSet<String>,
    /// What else the user should know, such as how a label was read.
    pub notes: Vec<String>,
    /// How many records were refused, and skipped.
    pub skipped: usize,
    /// The file and the line of the first of those, and the reason.
    pub first_refusal: Option<String>,
    /// How many chats became several examples, since the template prints less of them as they go on.
    pub split_chats: usize,
    /// How many chats have a last reply that no token ends, so that they cannot teach the model to stop.
    pub endless_chats: usize,
    /// Whether the examples may differ from those that version 1 of a run's settings stands for.
    pub is_corrected: bool,
}

impl Findings {
    /// Passes on the outcome of taking a record. If `skips`, a [`Refusal`] is counted instead.
    pub(super) fn tolerate(
        &mut self,
        skips: bool,
        place: &Place,
        outcome: Result<()>,
    ) -> Result<()> {
        match outcome {
            Err(error) if error.is::<Refusal>() => {
                ensure!(skips, "{error:#}. --skip-refused leaves such records out");
                self.first_refusal.get_or_insert_with(|| format!("{place}: {error:#}"));
                self.skipped += 1;
                self.is_corrected = true;
                Ok(())
            }
            outcome => outcome,
        }
    }
}

pub(super) struct Reader<'a, F> {
    pub encoder: &'a Encoder,
    pub max_length: usize,
    pub skips_refused: bool,
    /// Takes each example, and whether its start token stands in for the last token of the one before.
    pub take: F,
    pub findings: Findings,
    pub too_long: usize,
    pub left_out: usize,
}

impl<F: FnMut(&[(u32, bool)], bool)> Reader<'_, F> {
    pub fn files(&mut self, files: &Files) -> Result<()> {
        self.findings.is_corrected = self.encoder.is_rebuilt;
        for file in files.iter() {
            match file.open()? {
                Contents::Records(records) => {
                    files.each_record_of(file, records, |place, object| {
                        let outcome = self.record(object);
                        self.findings.tolerate(self.skips_refused, place, outcome)
                    })?
                }
                Contents::Text(text) => {
                    *self.findings.formats.entry("plain text").or_default() += 1;
                    self.text(text, |piece| piece.replace("\r\n", "\n").replace('\r', "\n"))
                        .with_context(|| file.to_string())?;
                }
            }
        }
        Ok(())
    }

    fn record(&mut self, object: &Value) -> Result<()> {
        let (encoder, findings) = (self.encoder, &mut self.findings);
        let (record, format) = Record::new(object, &mut findings.ignored_keys).map_err(refused)?;
        match record {
            Record::Text(text) => {
                let examples = self.text(text.as_bytes(), str::to_owned)?;
                self.too_long += usize::from(examples > 1);
                self.left_out += usize::from(examples == 0);
            }
            Record::Completion { prompt, completion } => {
                let start = encoder.start.map(|start| encoder.decode(&[start])).transpose()?;
                findings.is_corrected |= start.is_some_and(|start| prompt.starts_with(&start));
                self.examples(vec![encoder.completion(&prompt, &completion, self.max_length)?]);
            }
            Record::Chat(chat) => {
                let examples = encoder.chat(&chat, self.max_length, &mut findings.ignored_keys)?;
                let stops = |&(id, counts): &(u32, bool)| counts && encoder.stops().contains(&id);
                let is_endless =
                    |tokens: &Marked| tokens.len() <= self.max_length && !tokens.iter().any(stops);
                findings.endless_chats += usize::from(examples.iter().any(is_endless));
                findings.split_chats += usize::from(examples.len() > 1);
                findings.is_corrected |= examples.len() > 1 || !chat.is_simple();
                self.examples(examples);
            }
        }
        *self.findings.formats.entry(format).or_default() += 1;
        Ok(())
    }

    /// Takes the examples of one record.
    fn examples(&mut self, mut examples: Vec<Marked>) {
        self.too_long += usize::from(examples.iter().any(|tokens| tokens.len() > self.max_length));
        examples.iter_mut().for_each(|tokens| tokens.truncate(self.max_length));
        examples.retain(|tokens| tokens.iter().skip(1).any(|&(_, counts)| counts));
        self.left_out += usize::from(examples.is_empty());
        examples.iter().for_each(|tokens| (self.take)(tokens, false));
    }

    /// Takes a text as examples, and returns how many. Each starts with the start token, or else with the last
    /// token of the one before.
    fn text(&mut self, text: impl Read, tidy: impl Fn(&str) -> String) -> Result<usize> {
        let (encoder, mut tokens, mut is_blank) = (self.encoder, Vec::new(), true);
        each_piece(text, |piece| {
            self.findings.is_corrected |= !tokens.is_empty() && encoder.adds_space()?;
            tokens.extend(encoder.ids_of_piece(&tidy(piece), tokens.is_empty())?);
            is_blank &= piece.trim().is_empty();
            Ok(())
        })?;
        if is_blank {
            return Ok(0);
        }
        tokens.extend(encoder.end.filter(|end| tokens.last() != Some(end)));
        let has_own_start = encoder.start.is_some() && tokens.first() == encoder.start.as_ref();
        let skipped = usize::from(has_own_start || encoder.start.is_none());
        let Some(learnt) = tokens.get(skipped..) else {
            bail!("the tokenizer gives no tokens for it")
        };
        let mut before = tokens.first().map(|&first| (first, true));
        let pieces = learnt.chunks(self.max_length - 1);
        for (number, piece) in pieces.clone().enumerate() {
            let first = encoder.start.map(|start| (start, false)).or(before);
            let example: Marked =
                first.into_iter().chain(piece.iter().map(|&id| (id, true))).collect();
            before = example.last().copied();
            (self.take)(&example, number > 0 && encoder.start.is_some());
        }
        self.findings.is_corrected |= has_own_start;
        Ok(pieces.len())
    }
}
