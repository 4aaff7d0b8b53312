//! Turns tokens into text as they come.

use anyhow::Result;
use tokenizers::tokenizer::step_decode_stream;

use super::Encoder;

/// Gives out text once it is settled. A character may take several tokens, and a token's leading space may depend
/// on the one before it.
pub struct TextStream<'a> {
    encoder: &'a Encoder,
    /// The tokenizer's state: the last tokens, the text of those that it has given out, and their number.
    window: (Vec<u32>, String, usize),
    /// The tokens whose text has not been given out.
    held: Vec<u32>,
}

impl<'a> TextStream<'a> {
    /// For the text that goes on from the tokens `before`. With none, it is a text of its own.
    pub fn new(encoder: &'a Encoder, before: &[u32]) -> Result<Self> {
        let window = (before.to_vec(), encoder.decode(before)?, before.len());
        Ok(Self { encoder, window, held: Vec::new() })
    }

    /// The text that this token settles, which may be empty.
    pub fn push(&mut self, token: u32) -> Result<String> {
        let (tokens, text, count) = &mut self.window;
        self.held.push(token);
        match step_decode_stream(&self.encoder.tokenizer, vec![token], false, tokens, text, count) {
            Ok(None) => Ok(String::new()),
            Ok(Some(new)) => {
                self.held.clear();
                Ok(new)
            }
            // Bytes that are no UTF-8 can make a decoder take back the characters before them.
            Err(_) => {
                let new = self.encoder.decode(&self.held)?;
                *self = Self::new(self.encoder, &[token])?;
                Ok(new)
            }
        }
    }

    /// What is still held, with U+FFFD for a character that is cut short.
    pub fn finish(self) -> Result<String> {
        let (tokens, given, _) = &self.window;
        match self.encoder.decode(tokens)?.strip_prefix(given) {
            Some(rest) => Ok(rest.to_owned()),
            None => self.encoder.decode(&self.held),
        }
    }
}
