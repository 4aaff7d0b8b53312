//! A model's tokenizer and chat template, and which tokens of a record are to be learnt.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use jiff::civil::Date;
use serde_json::{Value, json};
use tokenizers::{Encoding, Tokenizer};

use super::chat::{Chat, Message, Teacher, shared_start};
use super::model_files::ModelFiles;
use super::template::{Template, on_large_stack};
use super::tokenizer;

/// What is further into a record than this many bytes for each token of an example is not tokenized.
const BYTES_PER_TOKEN: usize = 64;
/// A character that joins no other in a token.
const LEAD: &str = "\u{1}";

/// Tokens, each with whether it is to be learnt.
pub(super) type Marked = Vec<(u32, bool)>;

/// Turns text and chats into the tokens that transformers would.
pub struct Encoder {
    pub(super) tokenizer: Tokenizer,
    /// Whether transformers changes the tokenizer that is in `tokenizer.json`.
    pub(super) is_rebuilt: bool,
    /// An error here matters only if there are chats.
    pub(super) template: Result<Template, String>,
    /// For chats with tools, if the model has one for them.
    tool_template: Option<Result<Template, String>>,
    /// The source that takes the place of the model's own templates.
    given_template: Option<String>,
    /// What the tokenizer puts before a text.
    pub(super) start: Option<u32>,
    pub(super) end: Option<u32>,
    stops: Vec<u32>,
    has_template: bool,
    generation_config: Value,
}

impl Encoder {
    /// Reads the tokenizer's files in a model's folder. `chat_template` takes the place of the model's own.
    /// Some templates print the date, which is `today`, as in `2026-01-31`.
    pub fn read(folder: &Path, chat_template: Option<&str>, today: &str) -> Result<Self> {
        Self::of_files(&ModelFiles::read(folder)?, chat_template, today.parse()?)
    }

    /// The same for the model in `base`, under an adapter that may have a tokenizer of its own.
    pub(crate) fn of_adapted(
        base: &Path,
        adapter: Option<&Path>,
        chat_template: Option<&str>,
        today: &str,
    ) -> Result<Self> {
        let files = ModelFiles::of_adapted(base, adapter)?;
        Self::of_files(&files, chat_template, today.parse()?)
    }

    pub(super) fn of_files(
        files: &ModelFiles,
        chat_template: Option<&str>,
        today: Date,
    ) -> Result<Self> {
        // On this thread, whose allocator will reuse what the reading has freed.
        let tokenizer = tokenizer::read(files)?;
        on_large_stack(|| Self::new(files, tokenizer, chat_template, today))
    }

    fn new(
        files: &ModelFiles,
        (tokenizer, is_rebuilt): (Tokenizer, bool),
        given_template: Option<&str>,
        today: Date,
    ) -> Result<Self> {
        let tokens = files.named_tokens();
        let (source, tool_source) = match given_template {
            Some(source) => (Some(source.to_owned()), None),
            None => (files.chat_template("default")?, files.chat_template("tool_use")?),
        };
        let compile = |source: String| {
            Template::new(&source, &tokens, today).map_err(|error| error.to_string())
        };
        let lacking = "the model has no chat template; pass a --chat-template, or use an instruction-tuned model";

        let first_of = |adds_tokens: bool| match tokenizer.encode("a", adds_tokens) {
            Ok(encoding) => Ok(encoding.get_ids().first().copied()),
            Err(error) => Err(anyhow!("cannot use the tokenizer: {error}")),
        };
        let (with, without) = (first_of(true)?, first_of(false)?);
        let named_end = tokens.iter().find(|(name, _)| name == "eos_token");
        let named_end = named_end.and_then(|(_, token)| tokenizer.token_to_id(token));
        let stops: Vec<u32> = named_end.into_iter().chain(files.end_ids()).collect();
        let mut encoder = Self {
            is_rebuilt,
            has_template: source.is_some(),
            generation_config: files.generation_config.clone(),
            template: source.map_or(Err(lacking.to_owned()), compile),
            tool_template: tool_source.map(compile),
            given_template: given_template.map(str::to_owned),
            start: with.filter(|_| with != without),
            end: stops.first().copied(),
            stops,
            tokenizer,
        };
        encoder.stops.extend(encoder.find_end_of_turn());
        encoder.stops.sort_unstable();
        encoder.stops.dedup();
        Ok(encoder)
    }

    /// The tokens that end a text or a reply.
    pub fn stops(&self) -> &[u32] {
        &self.stops
    }

    /// Whether there is a chat template, even if it is one that cannot be used.
    pub fn has_chat_template(&self) -> bool {
        self.has_template
    }

    /// The model's `generation_config.json`, or null.
    pub fn generation_config(&self) -> &Value {
        &self.generation_config
    }

    /// The tokens of a chat up to the start of the next reply. Each message is a role and its text.
    pub fn chat_prompt(&self, messages: &[[&str; 2]]) -> Result<Vec<u32>> {
        let template = self.template.as_ref().map_err(|problem| anyhow!("{problem}"))?;
        let messages = messages.iter().map(|[role, text]| Message::said(role, text)).collect();
        let chat = Chat { messages, variables: Vec::new() };
        let text = on_large_stack(|| chat.print_prompt(template))?;
        Ok(self.tokenize(&text)?.get_ids().to_vec())
    }

    /// The tokens of a text that is to be continued, with the start token that it has in training.
    pub fn text_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenize(text)?.get_ids().to_vec();
        let start = self.start.filter(|start| tokens.first() != Some(start));
        tokens.splice(..0, start);
        Ok(tokens)
    }

    /// The text of some tokens, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(|error| anyhow!("{error}"))
    }

    /// Whether a token was added to the learnt vocabulary, as those of a template are.
    pub fn is_added(&self, token: u32) -> bool {
        self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().contains_key(&token)
    }

    /// The tokens of a greeting and its reply, up to the one that ends the turn. It is `None` if the template
    /// has no such token within `max_length`.
    pub fn simple_chat(&self, max_length: usize) -> Option<Vec<u32>> {
        let chat = Chat::of_turns(&["Hello!", "Hello! How can I help you today?"]);
        let tokens =
            on_large_stack(|| self.chat(&chat, max_length, &mut BTreeSet::new())).ok()?.pop()?;
        let end = tokens.iter().position(|(id, counts)| *counts && self.stops.contains(id))?;
        (1..max_length).contains(&end).then(|| tokens[..=end].iter().map(|&(id, _)| id).collect())
    }

    /// Makes a saved model in `folder`, which has the tokenizer's files already, print chats as this encoder
    /// does, and stop at each token that ends a reply. A base model's files lack that of its template.
    pub fn save_changes(&self, folder: &Path) -> Result<()> {
        if let Some(source) = &self.given_template {
            std::fs::write(folder.join("chat_template.jinja"), source)?;
            let for_tools = folder.join("additional_chat_templates/tool_use.jinja");
            if for_tools.is_file() {
                std::fs::remove_file(for_tools)?;
            }
        }
        let mut config = ModelFiles::read(folder)?.generation_config;
        let known = &config["eos_token_id"];
        if self.stops.iter().all(|&stop| {
            *known == stop || known.as_array().is_some_and(|all| all.contains(&stop.into()))
        }) {
            return Ok(());
        }
        config["eos_token_id"] = json!(self.stops);
        // With this key, transformers would take the model's config in its place.
        config.as_object_mut().map(|config| config.remove("_from_model_config"));
        Ok(std::fs::write(folder.join("generation_config.json"), format!("{config:#}\n"))?)
    }

    /// The special token with which the template ends a reply, if there is one.
    pub(super) fn find_end_of_turn(&self) -> Option<u32> {
        let after_reply = |count: usize| {
            let text = Chat::of_turns(&["?", "The reply", "?"][..count])
                .print(self.template.as_ref().ok()?)
                .ok()?;
            Some(text.rsplit_once("The reply")?.1.trim_start().to_owned())
        };
        let ids_of =
            |text: &str| Some(self.tokenize(within_reach(text, 100)).ok()?.get_ids().to_vec());
        let at_the_end = after_reply(2)?;
        let shared = shared_start(&at_the_end, &after_reply(3).unwrap_or_default());
        let (in_each_turn, rest) = (ids_of(&at_the_end[..shared])?, &at_the_end[shared..]);
        let known = in_each_turn.iter().copied().find(|id| self.stops.contains(id));
        let mut added = ids_of(&at_the_end)?.into_iter().filter(|&id| self.is_added(id));
        // Several tokens may close a turn. Where the last turn has more, such as the next header, it is the first.
        known.or(if rest.trim().is_empty() { added.next_back() } else { added.next() })
    }

    /// Whether the tokenizer puts a space before a text.
    pub(super) fn adds_space(&self) -> Result<bool> {
        Ok(self.tokenize(LEAD)?.len() > 1)
    }

    /// A later piece of a text must not get that space, so it is tokenized behind the lead.
    pub(super) fn ids_of_piece(&self, piece: &str, is_first: bool) -> Result<Vec<u32>> {
        if !is_first {
            let (lead, both) = (self.tokenize(LEAD)?, self.tokenize(&[LEAD, piece].concat())?);
            if let Some(ids) = both.get_ids().strip_prefix(lead.get_ids()) {
                return Ok(ids.to_vec());
            }
        }
        Ok(self.tokenize(piece)?.get_ids().to_vec())
    }

    fn tokenize(&self, text: &str) -> Result<Encoding> {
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
        let learnt = prompt.len()..text.len();
        let mut tokens = self.marked(&text, &[learnt], max_length)?;
        let is_last = |token: &u32| {
            !completion.is_empty() && tokens.last().is_some_and(|(last, _)| last == token)
        };
        tokens.extend(self.end.filter(|end| !is_last(end)).map(|end| (end, true)));
        let start =
            self.start.filter(|&start| tokens.first().is_none_or(|(first, _)| *first != start));
        tokens.splice(..0, start.map(|start| (start, false)));
        Ok(tokens)
    }

    /// The same for a chat, which may take several examples. What the template does not read is added to `ignored`.
    pub(super) fn chat(
        &self,
        chat: &Chat,
        max_length: usize,
        ignored: &mut BTreeSet<String>,
    ) -> Result<Vec<Marked>> {
        let template =
            self.tool_template.as_ref().filter(|_| chat.has_tools()).unwrap_or(&self.template);
        let template = template.as_ref().map_err(|problem| anyhow!("{problem}"))?;
        let variables = chat.variables.iter().map(|(name, _)| name.clone());
        for key in chat.messages.iter().flat_map(Message::other_keys).chain(variables) {
            if !ignored.contains(&key) && !template.mentions(&key) {
                ignored.insert(key);
            }
        }
        let reach = |text: &str| match text.len() <= max_length {
            true => Ok(text.len()),
            false => {
                let near = within_reach(text, max_length);
                Ok(self
                    .tokenize(near)?
                    .get_offsets()
                    .get(max_length)
                    .map_or(near.len(), |offsets| offsets.0))
            }
        };
        let added = self.stops.iter().filter(|&&stop| self.is_added(stop));
        let stops =
            added.map(|&stop| self.tokenizer.id_to_token(stop).context("a stop has no text"));
        let teacher =
            Teacher { template, stops: &stops.collect::<Result<Vec<_>>>()?, reach: &reach };
        let lessons = teacher.lessons(chat)?;
        for (name, sample) in chat.samples_of_variables() {
            if lessons.first().is_some_and(|lesson| !lesson.text.contains(&sample)) {
                ignored.insert(name.to_owned());
            }
        }
        lessons.iter().map(|lesson| self.marked(&lesson.text, &lesson.learnt, max_length)).collect()
    }

    /// A token counts if it has any of the bytes of one of `parts`, which are in order.
    fn marked(&self, text: &str, parts: &[Range<usize>], max_length: usize) -> Result<Marked> {
        let encoding = self.tokenize(within_reach(text, max_length))?;
        let counts = |id: u32, (mut start, mut end): (usize, usize)| {
            // A special token may take up the white space beside it, which does not make it part of a reply.
            if let Some(own) =
                text.get(start..end).filter(|own| self.is_added(id) && !own.trim().is_empty())
            {
                (start, end) = (end - own.trim_start().len(), start + own.trim_end().len());
            }
            // Some tokenizers give a token of white space no bytes, and its end as its place.
            let part =
                parts.get(parts.partition_point(|part| part.end <= start && part.end != end));
            part.is_some_and(|part| end > part.start)
        };
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens.map(|(&id, &offsets)| (id, counts(id, offsets))).collect())
    }
}

pub(super) fn within_reach(text: &str, max_length: usize) -> &str {
    &text[..text.floor_char_boundary(max_length.saturating_add(1).saturating_mul(BYTES_PER_TOKEN))]
}
