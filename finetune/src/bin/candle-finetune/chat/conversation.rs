//! One model's side of a chat: what has been said, and its next reply.

use std::fmt;
use std::io::{IsTerminal, Write};

use anyhow::{Result, ensure};
use candle_finetune::causal_lm::{CausalLm, Sampler, Seen};
use candle_finetune::data::{Encoder, TextStream};

use super::interrupt::Interrupt;
use super::say;
use crate::text::as_text;

/// What is the same for every conversation.
pub struct Rules<'a> {
    pub encoder: &'a Encoder,
    /// Each message is continued by itself, with no template.
    pub is_raw: bool,
    pub system: Option<&'a str>,
    pub max_tokens: usize,
    /// As it is before the first reply.
    pub sampler: Sampler,
}

pub struct Conversation<'a> {
    rules: &'a Rules<'a>,
    /// The model's context.
    max_length: usize,
    /// Each message of the user, with its reply.
    exchanges: Vec<[String; 2]>,
    seen: Seen,
    sampler: Sampler,
}

/// A message that leaves no room for a reply. The conversation is as it was.
#[derive(Debug)]
pub struct TooLong {
    tokens: usize,
    max_length: usize,
}

impl fmt::Display for TooLong {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { tokens, max_length } = self;
        write!(
            formatter,
            "the prompt has {tokens} tokens, expected fewer than the model's context of {max_length}; send a shorter message"
        )
    }
}

impl std::error::Error for TooLong {}

impl<'a> Conversation<'a> {
    pub fn new(rules: &'a Rules, max_length: usize) -> Self {
        let sampler = rules.sampler.clone();
        Self { rules, max_length, exchanges: Vec::new(), seen: Seen::default(), sampler }
    }

    /// Prints `label`, and the reply to `message` as it comes.
    pub fn reply(&mut self, model: &CausalLm, message: &str, label: &str) -> Result<()> {
        let Rules { encoder, is_raw, .. } = *self.rules;
        let mut tokens = self.fitting_prompt(message)?;
        // A continuation keeps its leading space, and a reply is a text of its own.
        let mut stream = TextStream::new(encoder, if is_raw { &tokens } else { &[] })?;
        let mut reply = String::new();
        show(&console::style(label).bold().to_string())?;
        let outcome = self.generate(model, &mut tokens, |token| {
            let text = stream.push(token)?;
            reply += &text;
            show(&as_text(&text))
        });
        let rest = stream.finish()?;
        show(&format!("{}\n", as_text(&rest)))?;
        outcome?.inspect(|why_cut| say(why_cut));
        if !is_raw {
            self.exchanges.push([message.to_owned(), reply + &rest]);
        }
        Ok(())
    }

    /// Adds tokens until the model ends its reply. If something else ends it, that is returned.
    fn generate(
        &mut self,
        model: &CausalLm,
        tokens: &mut Vec<u32>,
        mut on_token: impl FnMut(u32) -> Result<()>,
    ) -> Result<Option<String>> {
        // In a script, Ctrl-C ends the command as it ends any other.
        let interrupt = Interrupt::listen_if(std::io::stdin().is_terminal());
        for _ in 0..self.rules.max_tokens {
            if interrupt.is_pressed() {
                return Ok(Some("the reply was stopped".to_owned()));
            }
            if tokens.len() == self.max_length {
                return Ok(Some("the reply was cut at the end of the model's context".to_owned()));
            }
            let token = self.sampler.pick(&model.next_logits(tokens, &mut self.seen)?, tokens)?;
            if self.rules.encoder.stops().contains(&token) {
                return Ok(None);
            }
            tokens.push(token);
            on_token(token)?;
        }
        Ok(Some(format!("the reply was cut at --max-tokens {}", self.rules.max_tokens)))
    }

    /// Forgets the oldest exchanges until there is room for a reply.
    fn fitting_prompt(&mut self, message: &str) -> Result<Vec<u32>> {
        let max_length = self.max_length;
        // Most replies are far shorter than their limit, which may be the whole context.
        let room = self.rules.max_tokens.min(max_length.div_ceil(4));
        let (mut dropped, mut tokens) = (0, self.prompt(&self.exchanges, message)?);
        while tokens.len() + room > max_length && dropped < self.exchanges.len() {
            dropped += 1;
            tokens = self.prompt(&self.exchanges[dropped..], message)?;
        }
        ensure!(tokens.len() < max_length, TooLong { tokens: tokens.len(), max_length });
        self.exchanges.drain(..dropped);
        if dropped > 0 {
            let what = match dropped {
                1 => "message and its reply are".to_owned(),
                _ => format!("{dropped} messages and their replies are"),
            };
            say(&format!(
                "to fit the model's context of {max_length} tokens, the oldest {what} dropped"
            ));
        }
        Ok(tokens)
    }

    fn prompt(&self, exchanges: &[[String; 2]], message: &str) -> Result<Vec<u32>> {
        let Rules { encoder, is_raw, system, .. } = *self.rules;
        if is_raw {
            return encoder.text_prompt(message);
        }
        let mut messages = Vec::from_iter(system.map(|text| ["system", text]));
        for [asked, replied] in exchanges {
            messages.extend([["user", asked], ["assistant", replied]]);
        }
        messages.push(["user", message]);
        encoder.chat_prompt(&messages)
    }
}

fn show(text: &str) -> Result<()> {
    let mut screen = std::io::stdout();
    screen.write_all(text.as_bytes())?;
    Ok(screen.flush()?)
}
