//! How an encoder reads a text.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use tokenizers::{PostProcessor, Tokenizer};

use super::encoder::{Marked, within_reach};
use super::model_files::ModelFiles;
use super::tokenizer;

/// Turns a text into the tokens that transformers would, with those that begin and end it.
pub struct TextTokenizer {
    tokenizer: Tokenizer,
    max_length: usize,
    /// The tokens that are the text's own, within that length.
    room: usize,
    prompt: String,
    lowers_case: bool,
}

impl TextTokenizer {
    /// Reads the tokenizer's files in a model's folder. A longer text than `max_length`, or than those files
    /// allow, loses its end.
    pub fn read(folder: &Path, max_length: usize) -> Result<Self> {
        Self::of_files(&ModelFiles::read(folder)?, max_length, None)
    }

    /// The same for the model in `base`, under an adapter that may have a tokenizer of its own.
    pub(crate) fn of_adapted(
        base: &Path,
        adapter: Option<&Path>,
        max_length: usize,
        own_limit: Option<usize>,
    ) -> Result<Self> {
        let files = ModelFiles::of_adapted(base, adapter)?;
        Self::of_files(&files, max_length, own_limit)
    }

    fn of_files(files: &ModelFiles, max_length: usize, own_limit: Option<usize>) -> Result<Self> {
        let (tokenizer, _) = tokenizer::read(files)?;
        // Files without a limit have 1e30 here.
        let of_files =
            files.tokenizer_config["model_max_length"].as_f64().map(|limit| limit as usize);
        let max_length = own_limit.or(of_files).map_or(max_length, |limit| max_length.min(limit));
        let added = tokenizer.get_post_processor().map_or(0, |last| last.added_tokens(false));
        ensure!(
            max_length > added,
            "the maximum length is {max_length}, expected more than the {added} special tokens that the tokenizer adds"
        );
        let room = max_length - added;
        Ok(Self { tokenizer, max_length, room, prompt: String::new(), lowers_case: false })
    }

    /// Puts `prompt` before each text, and may put both in lower case, as a model of sentence-transformers asks.
    #[must_use]
    pub fn preparing(self, prompt: &str, lowers_case: bool) -> Self {
        Self { prompt: prompt.to_owned(), lowers_case, ..self }
    }

    /// The most tokens that it gives a text.
    pub fn max_length(&self) -> usize {
        self.max_length
    }

    /// The tokens of a text.
    pub fn ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.marked(text)?.0.into_iter().map(|(id, _)| id).collect())
    }

    /// The text of some tokens, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(|error| anyhow!("{error}"))
    }

    /// Also says whether the text was cut.
    pub(super) fn marked(&self, text: &str) -> Result<(Marked, bool)> {
        let near = within_reach(text, self.max_length);
        let whole = [&self.prompt, near].concat();
        let whole = if self.lowers_case { whole.to_lowercase() } else { whole };
        let encode = || {
            let mut encoding = self.tokenizer.encode_fast(whole, false)?;
            let is_cut = encoding.len() > self.room || near.len() < text.len();
            encoding.truncate(self.room, 0, tokenizers::TruncationDirection::Right);
            encoding.take_overflowing();
            Ok::<_, tokenizers::Error>((self.tokenizer.post_process(encoding, None, true)?, is_cut))
        };
        let (encoding, is_cut) =
            encode().map_err(|error| anyhow!("cannot tokenize it: {error}"))?;
        ensure!(!encoding.is_empty(), "the tokenizer gives no tokens for it");
        Ok((encoding.get_ids().iter().map(|&id| (id, false)).collect(), is_cut))
    }
}
