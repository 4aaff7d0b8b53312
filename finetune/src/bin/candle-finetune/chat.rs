//! `candle-finetune chat`: talks with a tuned model. docs/results.md is its manual.

mod conversation;
mod interrupt;
mod loading;

use std::io::{BufRead, ErrorKind, IsTerminal, Write};
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use candle_core::quantized::GgmlDType;
use candle_finetune::causal_lm::{Sampler, Sampling};
use candle_finetune::data::Encoder;
use candle_finetune::gguf;
use candle_finetune::source::Source;
use candle_fused::distributed::Group;
use clap::Parser;
use conversation::{Conversation, Rules, TooLong};
use loading::Models;
use serde_json::Value;

use crate::showing::about_checkpoint;
use crate::text::as_text;

/// For a model that names no `max_new_tokens`.
const MAX_TOKENS: usize = 1024;

/// The keys that end a terminal's input.
const END_OF_INPUT: &str = if cfg!(windows) { "Ctrl-Z" } else { "Ctrl-D" };

/// Chats with a language model. Each line of input is a message, and the reply is printed as it is generated.
///
/// /reset starts a new conversation, /exit quits, and Ctrl-C stops a reply. End a line with \ to continue the
/// message on the next line. The sampling defaults come from the model's generation_config.json.
#[derive(Parser)]
#[command(bin_name = "candle-finetune chat")]
pub struct Chat {
    /// The model: a training run's --output folder, a model's or an adapter's folder, a GGUF file, or a name on the
    /// Hugging Face Hub.
    #[arg(value_name = "RUN")]
    model: String,
    /// Also print the reply of the model from before the fine-tuning.
    #[arg(long)]
    compare: bool,
    /// The system prompt.
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue each message as plain text, without the chat template [default for a run that was not trained on
    /// chats].
    #[arg(long)]
    raw: bool,
    /// The maximum number of tokens in a reply [default: the model's max_new_tokens, or 1024].
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<NonZeroUsize>,
    /// The sampling temperature. Higher values give more varied replies, and 0 is greedy decoding.
    #[arg(long)]
    temperature: Option<f64>,
    /// Top-k sampling: sample only from this many of the likeliest tokens. 0 turns it off.
    #[arg(long, value_name = "TOKENS")]
    top_k: Option<usize>,
    /// Top-p (nucleus) sampling: sample only from the likeliest tokens whose probabilities add up to this.
    #[arg(long, value_name = "PROBABILITY")]
    top_p: Option<f64>,
    /// Above 1, this makes tokens that are already in the conversation less likely.
    #[arg(long, value_name = "FACTOR")]
    repetition_penalty: Option<f64>,
    /// The random seed for sampling [default: 0].
    #[arg(long)]
    seed: Option<u64>,
    /// Quantize the weights to one of llama.cpp's types, such as q8_0 or q4_k. f32 turns that off [default: as in
    /// training].
    #[arg(long, value_name = "TYPE", value_parser = gguf::type_named)]
    quantize: Option<GgmlDType>,
    /// The device: cpu, cuda or cuda:N [default: a GPU if there is one].
    #[arg(long)]
    device: Option<String>,
}

impl Chat {
    pub fn run(&self) -> Result<()> {
        let device = crate::device::device(self.device.as_deref(), &Group::world()?)?;
        let source = Source::find(&self.model)?;
        loading::require_language_model(&source)?;
        let today = jiff::ZonedDateTime::now().date().to_string();
        let encoder = source.encoder(None, &today)?;
        let rules = self.rules(&source, &encoder)?;
        about_checkpoint(&source).inspect(|text| say(text));
        let models = Models::load(&source, self.compare, self.quantize, &device)?;
        match self.talk(&models, &rules) {
            // A reader such as `head` has seen enough.
            Err(error) if is_broken_pipe(&error) => Ok(()),
            outcome => outcome,
        }
    }

    fn rules<'a>(&'a self, source: &Source, encoder: &'a Encoder) -> Result<Rules<'a>> {
        let why_raw = match source.settings["chats"].as_bool() {
            _ if self.raw => Some("--raw is given"),
            Some(false) => Some("the run was not trained on chats"),
            _ => (!encoder.has_chat_template()).then_some("the model has no chat template"),
        };
        let (config, seed) = (encoder.generation_config(), self.seed.unwrap_or(0));
        let sampling = self.sampling(config);
        let sampler = Sampler::new(sampling, seed)?;
        if let Some(why) = why_raw {
            ensure!(self.system.is_none(), "--system is for chats, and {why}");
            say(&format!(
                "{why}, so the model continues each message as plain text, without the earlier ones"
            ));
        }
        say(&description(sampling, seed));
        let of_model = config["max_new_tokens"].as_u64().filter(|&count| count > 0);
        let of_model = of_model.map_or(MAX_TOKENS, |count| count as usize);
        Ok(Rules {
            encoder,
            is_raw: why_raw.is_some(),
            system: self.system.as_deref(),
            max_tokens: self.max_tokens.map_or(of_model, Into::into),
            sampler,
        })
    }

    /// The flags, then the model's `generation_config.json`, then transformers' defaults.
    fn sampling(&self, config: &Value) -> Sampling {
        // These flags would mean nothing without sampling.
        let is_asked_for = self.seed.is_some() || self.top_k.is_some() || self.top_p.is_some();
        let number = |key: &str| config[key].as_f64().unwrap_or(1.0);
        let samples = is_asked_for || config["do_sample"] == true;
        let temperature = if samples { number("temperature") } else { 0.0 };
        Sampling {
            repetition_penalty: self.repetition_penalty.unwrap_or(number("repetition_penalty")),
            temperature: self.temperature.unwrap_or(temperature),
            top_k: self.top_k.unwrap_or(config["top_k"].as_u64().unwrap_or(50) as usize),
            top_p: self.top_p.unwrap_or(number("top_p")),
        }
    }

    fn talk(&self, models: &Models, rules: &Rules) -> Result<()> {
        let is_typed = std::io::stdin().is_terminal();
        if is_typed {
            say(&format!(
                "/reset starts a new conversation, /exit or {END_OF_INPUT} quits, and Ctrl-C stops a reply"
            ));
        }
        let start = || [(); 2].map(|()| Conversation::new(rules, models.max_length));
        let [mut tuned, mut base] = start();
        while let Some(message) = next_message(is_typed)? {
            match message.trim() {
                "" => continue,
                "/exit" => break,
                "/reset" => {
                    [tuned, base] = start();
                    say("starting a new conversation");
                    continue;
                }
                _ => {}
            }
            let label = if self.compare { "tuned: " } else { "" };
            let mut outcome = tuned.reply(models.tuned(), &message, label);
            if self.compare && outcome.is_ok() {
                outcome = models.with_base(|own| base.reply(own, &message, "base:  "));
            }
            match outcome {
                Err(error) if is_typed && error.is::<TooLong>() => say(&error.to_string()),
                outcome => outcome?,
            }
        }
        Ok(())
    }
}

fn description(
    Sampling { repetition_penalty, temperature, top_k, top_p }: Sampling,
    seed: u64,
) -> String {
    let mut text = match temperature == 0.0 {
        true => "greedy decoding".to_owned(),
        false => format!(
            "sampling with temperature {temperature}, top-k {top_k}, top-p {top_p} and seed {seed}"
        ),
    };
    if repetition_penalty != 1.0 {
        text += &format!(", with a repetition penalty of {repetition_penalty}");
    }
    text
}

/// The next line, and those that a backslash at a line's end joins to it. It is `None` at the end of the input.
fn next_message(is_typed: bool) -> Result<Option<String>> {
    let (mut lines, mut message) = (std::io::stdin().lock().lines(), None::<String>);
    loop {
        if is_typed {
            drop(write!(std::io::stderr(), "{}", if message.is_none() { "\n> " } else { "  " }));
        }
        let Some(line) = lines.next().transpose().context("cannot read the message")? else {
            if is_typed {
                drop(writeln!(std::io::stderr()));
            }
            return Ok(message);
        };
        // PowerShell begins a pipe with a byte order mark.
        let line = line.trim_start_matches('\u{feff}');
        let text = message.get_or_insert_default();
        match line.strip_suffix('\\') {
            Some(start) => *text += &format!("{start}\n"),
            None => return Ok(Some(format!("{text}{line}"))),
        }
    }
}

/// The command's own words go to stderr, so that a pipe gets only the replies.
fn say(text: &str) {
    drop(writeln!(std::io::stderr(), "{}", console::style(as_text(text)).for_stderr().dim()));
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|error: &std::io::Error| error.kind() == ErrorKind::BrokenPipe)
}
