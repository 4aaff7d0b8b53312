//! A model's tokenizer and chat template, and which tokens of a record are to be learnt.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use jiff::civil::Date;
use minijinja::context;
use serde_json::Value;
use tokenizers::{Encoding, Tokenizer};

use super::records::{Chat, field, is_reply};
use super::template::Template;

/// What is further into a record than this many bytes for each token of an example is not tokenized.
const BYTES_PER_TOKEN: usize = 64;

/// Tokens, each with whether it is to be learnt.
pub(super) type Marked = Vec<(u32, bool)>;

/// Turns text and chats into the tokens that transformers would.
pub struct Encoder {
    tokenizer: Tokenizer,
    /// An error here matters only if there are chats.
    template: Result<Template, String>,
    /// What the tokenizer puts before a text.
    pub(super) start: Option<u32>,
    pub(super) end: Option<u32>,
    end_of_turn: Option<u32>,
    stops: Vec<u32>,
}

impl Encoder {
    /// Reads the tokenizer's files in a model's folder. `chat_template` takes the place of the model's own.
    /// Some templates print the date, which is `today`, as in `2026-01-31`.
    pub fn read(folder: &Path, chat_template: Option<&str>, today: &str) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let json = text_of(&path)?
            .with_context(|| format!("{} has no tokenizer.json", folder.display()))?;
        let unusable = |error| anyhow!("cannot use {}: {error}", path.display());
        let mut tokenizer = Tokenizer::from_bytes(json).map_err(unusable)?;
        // Some files ask for these, which would cut the text short or train on padding.
        tokenizer.with_truncation(None).map_err(unusable)?.with_padding(None);
        let files = ["tokenizer_config", "special_tokens_map", "generation_config", "config"];
        let [settings, older, generation, config] =
            files.map(|name| json_of(&folder.join(name).with_extension("json")));
        let (settings, older, generation, config) = (settings?, older?, generation?, config?);

        let mut tokens = special_tokens(&older);
        tokens.extend(special_tokens(&settings));
        let named_end = tokens.iter().rfind(|(name, _)| name == "eos_token");
        let named_end = named_end.and_then(|(_, token)| tokenizer.token_to_id(token));
        let stops: Vec<u32> = named_end
            .into_iter()
            .chain([&generation, &config].into_iter().flat_map(end_ids))
            .collect();
        let source = match chat_template {
            Some(source) => Some(source.to_owned()),
            None => {
                text_of(&folder.join("chat_template.jinja"))?.or_else(|| template_in(&settings))
            }
        };
        let today: Date = today.parse()?;
        let template = match source {
            Some(source) => {
                Template::new(&source, tokens, today).map_err(|error| error.to_string())
            }
            None => Err(
                "the model has no chat template; give it one, or use an instruction-tuned model"
                    .to_owned(),
            ),
        };
        let [with, without] =
            [true, false].map(|adds| tokenizer.encode("a", adds).map_err(unusable));
        let (with, without) =
            (with?.get_ids().first().copied(), without?.get_ids().first().copied());
        let start = with.filter(|_| with != without);
        let mut encoder = Self {
            tokenizer,
            template,
            start,
            end: stops.first().copied(),
            end_of_turn: None,
            stops,
        };
        encoder.end_of_turn = encoder.find_end_of_turn();
        encoder.stops.extend(encoder.end_of_turn);
        encoder.stops.sort_unstable();
        encoder.stops.dedup();
        Ok(encoder)
    }

    /// The tokens that end a text or a reply.
    pub fn stops(&self) -> &[u32] {
        &self.stops
    }

    /// The text of some tokens, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(|error| anyhow!("{error}"))
    }

    /// The special token that the template puts right after a reply, if there is one.
    fn find_end_of_turn(&self) -> Option<u32> {
        let turns = [("user", "?"), ("assistant", "The reply")]
            .map(|(role, content)| context! { role, content });
        let (text, _) = self.template.as_ref().ok()?.render(&turns, None, false).ok()?;
        let after = self.tokenize(text.rsplit_once("The reply")?.1.trim_start()).ok()?;
        let added = self.tokenizer.get_added_tokens_decoder();
        after.get_ids().first().copied().filter(|id| added.contains_key(id))
    }

    pub(super) fn tokenize(&self, text: &str) -> Result<Encoding> {
        self.tokenizer.encode(text, false).map_err(|error| anyhow!("cannot tokenize it: {error}"))
    }

    /// The two in a row, with no template. Past `max_length` the tokens may be incomplete.
    pub(super) fn completion(
        &self,
        prompt: &str,
        completion: &str,
        max_length: usize,
    ) -> Result<Marked> {
        let text = [prompt, completion].concat();
        let encoding = self.tokenize(within_reach(&text, max_length))?;
        let mut tokens: Marked = self.start.map(|start| (start, false)).into_iter().collect();
        tokens.extend(marked(&encoding, std::slice::from_ref(&(prompt.len()..text.len()))));
        tokens.extend(
            self.end.filter(|end| encoding.get_ids().last() != Some(end)).map(|end| (end, true)),
        );
        Ok(tokens)
    }

    /// The same for a chat, in which the assistant's turns count, each with the token that ends it.
    pub(super) fn chat(&self, chat: &Chat, max_length: usize) -> Result<Marked> {
        let template = self.template.as_ref().map_err(|problem| anyhow!("{problem}"))?;
        let render = |count: usize, prompts| {
            template.render(&chat.messages[..count], chat.tools.as_ref(), prompts)
        };
        let (text, mut replies) = render(chat.messages.len(), false)?;
        let encoding = self.tokenize(within_reach(&text, max_length))?;
        // Where the text parts from that of the first messages alone.
        let end_of = |count: usize, prompts| -> Result<usize> {
            let (earlier, _) = render(count, prompts)?;
            Ok(text.floor_char_boundary(
                text.bytes().zip(earlier.bytes()).take_while(|(a, b)| a == b).count(),
            ))
        };
        if template.marks_replies {
            let first = if chat.first_counted > 0 { end_of(chat.first_counted, false)? } else { 0 };
            replies.retain(|reply| reply.end > first);
            return Ok(marked(&encoding, &replies));
        }
        let tokens = || encoding.get_ids().iter().zip(encoding.get_offsets());
        let reach = encoding.get_offsets().get(max_length).map_or(text.len(), |offsets| offsets.0);
        // A turn that opens the chat answers nothing, and many templates cannot print the chat before it.
        for at in (chat.first_counted.max(1)..chat.messages.len())
            .filter(|&at| is_reply(&chat.messages[at]))
        {
            let start = end_of(at, true)?;
            if start >= reach {
                break;
            }
            let stop_from = |from: usize| {
                let stop = tokens().find(|(id, place)| place.0 >= from && self.stops.contains(id));
                stop.map_or(text.len(), |(_, place)| place.1)
            };
            // The reply may quote the token that ends it, and the template may print something before it.
            let content = field(&chat.messages[at], "content").map(|content| content.to_string());
            let content = content.as_deref().unwrap_or_default().trim();
            let found = text[start..].find(content).map(|offset| start + offset);
            let after_content = found
                .filter(|&found| found < stop_from(start))
                .map_or(start, |found| found + content.len());
            let end = match self.end_of_turn {
                Some(_) => stop_from(after_content),
                None => end_of(at + 1, false)?,
            };
            replies.push(start..end);
        }
        Ok(marked(&encoding, &replies))
    }
}

fn within_reach(text: &str, max_length: usize) -> &str {
    &text[..text.floor_char_boundary(max_length.saturating_add(1).saturating_mul(BYTES_PER_TOKEN))]
}

/// A token counts if it has any of the bytes of one of `parts`.
fn marked(encoding: &Encoding, parts: &[Range<usize>]) -> Marked {
    // Some tokenizers give a token of white space no bytes, and its end as its place.
    let counts = |(start, end): (usize, usize)| {
        parts.iter().any(|part| end > part.start && (start < part.end || end == part.end))
    };
    encoding
        .get_ids()
        .iter()
        .zip(encoding.get_offsets())
        .map(|(&id, &offsets)| (id, counts(offsets)))
        .collect()
}

fn text_of(path: &Path) -> Result<Option<String>> {
    // Several times the largest published tokenizer.
    const MAX_BYTES: u64 = 128 << 20;
    if path.metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
        anyhow::bail!("{} has more than 128 MiB, expected a tokenizer's file", path.display());
    }
    let read =
        || std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    Ok(path
        .is_file()
        .then(read)
        .transpose()?
        .map(|text| text.trim_start_matches('\u{feff}').to_owned()))
}

/// Null if there is no such file.
fn json_of(path: &Path) -> Result<Value> {
    let Some(text) = text_of(path)? else { return Ok(Value::Null) };
    serde_json::from_str(&text).with_context(|| format!("{} is not valid JSON", path.display()))
}

fn special_tokens(file: &Value) -> Vec<(String, String)> {
    let entries =
        file.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    let text = |token: &Value| Some(token.as_str().or(token["content"].as_str())?.to_owned());
    entries.filter_map(|(name, token)| Some((name.clone(), text(token)?))).collect()
}

fn end_ids(file: &Value) -> Vec<u32> {
    let ids = &file["eos_token_id"];
    let list = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
    list.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect()
}

/// One template, or a list of named ones.
fn template_in(settings: &Value) -> Option<String> {
    let given = &settings["chat_template"];
    let named = given.as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
    Some(named.map_or(given, |named| &named["template"]).as_str()?.to_owned())
}
