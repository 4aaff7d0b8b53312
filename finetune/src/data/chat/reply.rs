//! Finds one reply in a printed chat: from where the model's prompt ends, to the token that ends its turn.

use std::ops::Range;

use anyhow::{Result, bail};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::message::Kind;
use super::printer::{Part, Place, Printed, Printer};
use super::text::{THINK_TAGS, first_tag, has_letters_of, last_tag, shared_start};
use super::{Chat, unless_raised};
use crate::data::refusal::Refusal;
use crate::data::template::Template;

pub struct Reply<'a> {
    printer: &'a Printer<'a>,
    template: &'a Template,
    /// The texts of the tokens that end a turn.
    stops: &'a [String],
    /// Its place among the messages.
    at: usize,
    /// What the model is given before it writes this reply. Some templates refuse to print that.
    pub prompt: Option<Printed>,
}

impl<'a> Reply<'a> {
    pub fn new(
        printer: &'a Printer,
        template: &'a Template,
        stops: &'a [String],
        at: usize,
    ) -> Result<Self> {
        let prompt = if at == 0 { None } else { unless_raised(printer.print(at, true))? };
        let reply = Self { printer, template, stops, at, prompt };
        reply.require_question()?;
        Ok(reply)
    }

    /// The messages since the last learnt reply must be in the prompt, or this one would answer nothing.
    fn require_question(&self) -> Result<()> {
        let (messages, Some(prompt)) = (&self.printer.chat.messages, &self.prompt) else {
            return Ok(());
        };
        let first = messages[..self.at]
            .iter()
            .rposition(|message| message.is_learnt)
            .map_or(0, |at| at + 1);
        for part in self
            .printer
            .parts_of(first..self.at)
            .filter(|&part| prompt.places[part] == Place::LeftOut)
        {
            let Part { message, kind, text, .. } = &self.printer.parts[part];
            let role = &messages[*message].role;
            // Templates shorten earlier replies on purpose.
            if !text.trim().is_empty() && (role != "assistant" || *kind == Kind::Call) {
                bail!(Refusal(format!(
                    "the chat template leaves out {}message {}, whose role is {role}; pass a --chat-template that prints it, or move it into the text of another turn",
                    if role == "assistant" { "the tool calls of " } else { "" },
                    message + 1,
                )))
            }
        }
        Ok(())
    }

    /// Whether `printed` has, before `start`, all that the prompt has from the system, the user and the tools.
    pub fn has_context_before(&self, printed: &Printed, start: usize) -> bool {
        let (chat, Some(prompt)) = (self.printer.chat, &self.prompt) else { return true };
        let is_lost = |part: usize| {
            let is_later = printed.place(part).is_some_and(|place| place.start > start);
            (is_later || printed.places[part] == Place::LeftOut) && prompt.place(part).is_some()
        };
        let is_of_reply =
            |part: usize| chat.messages[self.printer.parts[part].message].role == "assistant";
        let is_kept = |sample: &str| {
            printed.text[..start].matches(sample).count() >= prompt.text.matches(sample).count()
        };
        self.printer.parts_of(0..self.at).all(|part| is_of_reply(part) || !is_lost(part))
            && chat.samples_of_variables().all(|(_, sample)| is_kept(&sample))
    }

    /// The bytes to learn. It is a `Refusal` unless they have all of the reply, and no other message.
    pub fn find_in(&self, printed: &Printed) -> Result<Range<usize>> {
        let (text, own) = (&printed.text, self.printer.parts_of(self.at..self.at + 1));
        let mut extents = Vec::new();
        for part in own.clone().filter(|&part| printed.places[part] != Place::Unknown) {
            let extent = printed
                .place(part)
                .and_then(|core| extent_of(&self.printer.parts[part], text, core));
            extents.push(extent.ok_or_else(|| self.not_whole(self.printer.parts[part].kind))?);
        }
        let later = own.end..self.printer.parts.len();
        let next_from = |from: usize| {
            let starts =
                later.clone().filter_map(|part| printed.place(part)).map(|place| place.start);
            starts.filter(|&start| start >= from).min().unwrap_or(text.len())
        };
        let first = extents.iter().map(|extent| extent.start).min();
        let start =
            self.start_in(printed, first.unwrap_or_else(|| next_from(0)), first.is_some())?;
        let mut last = extents.iter().map(|extent| extent.end).max().unwrap_or(start);
        for part in own.filter(|&part| printed.places[part] == Place::Unknown) {
            let Part { text: given, kind, .. } = &self.printer.parts[part];
            let found = text[start..next_from(last)]
                .find(given.trim())
                .ok_or_else(|| self.not_whole(*kind))?;
            last = last.max(start + found + given.trim().len());
        }
        let span = start..self.end_in(printed, last..next_from(last))?;
        self.require_arguments(&text[span.clone()])?;
        if span.is_empty() || self.has_another_message(printed, &span) {
            return Err(self.unclear());
        }
        Ok(self.widened_by_tags(printed, span, first.unwrap_or(start)))
    }

    /// Where the prompt ends, which is not after `limit`.
    fn start_in(&self, printed: &Printed, limit: usize, is_reply_at_limit: bool) -> Result<usize> {
        // The two texts are compared from the last string that both have, since the template may have moved
        // or rewritten what comes before it.
        let (from, from_in_prompt) =
            self.last_shared(printed, self.prompt.as_ref().unwrap_or(printed), self.at, limit);
        let gap = &printed.text[from..limit];
        if let Some(prompt) = &self.prompt {
            let rest_of_prompt = &prompt.text[from_in_prompt..];
            let shared = shared_start(gap, rest_of_prompt);
            // A prompt may go on where the chat does not, as with `<think>`.
            let has_ended_last_turn = self.first_stop(&rest_of_prompt[shared..]).is_none()
                && !(is_reply_at_limit && self.first_stop(&gap[shared..]).is_some());
            if has_ended_last_turn || rest_of_prompt[shared..].trim().is_empty() {
                return Ok(from + shared);
            }
        }
        self.after_header(gap).map(|start| from + start)
    }

    /// The end of the last thing in `gap` that is like the header of a reply in the simplest chat.
    fn after_header(&self, gap: &str) -> Result<usize> {
        let simplest =
            Chat { variables: self.printer.chat.variables.clone(), ..Chat::of_turns(&["?"]) };
        let printer = Printer::new(&simplest, self.template, self.printer.form)?;
        let [asked, prompted] = [false, true].map(|prompts| printer.print(1, prompts));
        let (asked, prompted) = (asked?.text, prompted?.text);
        let header = &prompted[shared_start(&prompted, &asked)..];
        let Some(first) = header.chars().next() else { return Ok(gap.len()) };
        let matches =
            gap.match_indices(first).map(|(at, _)| (shared_start(&gap[at..], header), at));
        Ok(matches.max().filter(|(len, _)| *len > 0).map_or(gap.len(), |(len, at)| at + len))
    }

    /// Where the turn ends in `after`, which lies between the reply's last string and the next message's first.
    fn end_in(&self, printed: &Printed, after: Range<usize>) -> Result<usize> {
        let (from, after) = (after.start, &printed.text[after]);
        let stop = self.first_stop(after);
        let is_at = |stop: &Range<usize>, end: usize| {
            after[end.min(stop.start)..stop.start].trim().is_empty()
        };
        if let Some(stop) = stop.clone().filter(|stop| is_at(stop, 0)) {
            return Ok(from + stop.end);
        }
        // What belongs to the turn is also printed when the chat ends with it.
        let alone = self.printer.print(self.at + 1, false)?;
        let (anchor, anchor_alone) = self.last_shared(printed, &alone, self.at + 1, from);
        let shared =
            shared_start(&printed.text[anchor..from + after.len()], &alone.text[anchor_alone..]);
        let closing = &after[..(anchor + shared).saturating_sub(from)];
        if let Some(stop) = stop.filter(|stop| is_at(stop, closing.len())) {
            return Ok(from + stop.end);
        }
        if last_tag(closing.trim_end()).is_some() {
            return Ok(from + closing.trim_end().len());
        }
        // The last turn may end with another token than the rest do.
        let ends_otherwise = self.first_stop(&alone.text[anchor_alone + shared..]).is_some();
        let own_end = first_tag(&after[closing.len()..]).filter(|_| ends_otherwise);
        Ok(from + closing.len() + own_end.map_or(0, str::len))
    }

    /// Where, in each of two texts, the last string of the first `count` messages ends that both have. In
    /// `printed` that is not after `limit`.
    fn last_shared(
        &self,
        printed: &Printed,
        other: &Printed,
        count: usize,
        limit: usize,
    ) -> (usize, usize) {
        let ends = |part: usize| Some((printed.place(part)?.end, other.place(part)?.end));
        let all = self.printer.parts_of(0..count).filter_map(ends);
        all.filter(|&(end, _)| end <= limit).max().unwrap_or((0, 0))
    }

    fn first_stop(&self, text: &str) -> Option<Range<usize>> {
        let places =
            self.stops.iter().filter_map(|stop| text.find(stop).map(|at| at..at + stop.len()));
        places.min_by_key(|place| place.start)
    }

    /// Keys, numbers and booleans cannot be marked.
    fn require_arguments(&self, printed: &str) -> Result<()> {
        let message = &self.printer.chat.messages[self.at];
        for arguments in message.arguments() {
            // A template that expects JSON in a string would print an object as Python does.
            let is_python = |key: Value| printed.contains(&format!("{{'{key}': "));
            let is_misread = message.had_arguments_as_text
                && !self.printer.form.has_json_as_text
                && arguments.try_iter()?.take(1).any(is_python);
            if is_misread || !has_keys_and_numbers(printed, &arguments) {
                return Err(self.not_whole(Kind::Call));
            }
        }
        Ok(())
    }

    fn has_another_message(&self, printed: &Printed, span: &Range<usize>) -> bool {
        let others = (0..self.printer.parts.len())
            .filter(|&part| self.printer.parts[part].message != self.at);
        others
            .filter_map(|part| printed.place(part))
            .any(|place| place.start < span.end && span.start < place.end)
    }

    /// `generation` tags say where a reply starts and ends, as long as all of it is learnt and no other message.
    fn widened_by_tags(&self, printed: &Printed, span: Range<usize>, first: usize) -> Range<usize> {
        let mut blocks = printed
            .generations
            .iter()
            .filter(|block| block.start < span.end && span.start < block.end);
        let Some(first_block) = blocks.next() else { return span };
        let start = if first_block.start <= first { first_block.start } else { span.start };
        let tagged = start..blocks.next_back().unwrap_or(first_block).end.max(span.end);
        if self.has_another_message(printed, &tagged) { span } else { tagged }
    }

    fn not_whole(&self, kind: Kind) -> anyhow::Error {
        let (what, way_out) = match kind {
            Kind::Content => (
                "text",
                "or remove what it drops, such as reasoning in <think> tags or text beside a tool call",
            ),
            Kind::Reasoning => {
                ("reasoning", "or remove the reasoning, or write it into the content")
            }
            Kind::Call => ("tool calls", "or write the calls into the content"),
        };
        let at = self.at + 1;
        Refusal(format!(
            "the chat template does not print all the {what} of message {at}; pass a --chat-template that does, {way_out}"
        ))
        .into()
    }

    fn unclear(&self) -> anyhow::Error {
        let at = self.at + 1;
        Refusal(format!(
            "the chat template does not print message {at} as a turn of its own; pass a --chat-template that does"
        ))
        .into()
    }
}

/// Where all of `part` is in `text`, given the place of its core. `None` if some of it is not there.
fn extent_of(part: &Part, text: &str, core: Range<usize>) -> Option<Range<usize>> {
    let counts = |letter: &char| match part.kind {
        Kind::Call => letter.is_ascii_alphanumeric(),
        _ => !letter.is_whitespace() && !letter.is_control(),
    };
    has_letters_of(&text[core.clone()], &part.text[part.core.clone()], counts).then_some(())?;
    let mut extent = core;
    // The tags at its ends follow one another, with only white space or its escapes between them.
    let is_filler = |letter: char| {
        letter.is_whitespace() || part.kind == Kind::Call && "\\nrt".contains(letter)
    };
    let (mut before, mut after) =
        (part.text[..part.core.start].trim_end(), part.text[part.core.end..].trim_start());
    let may_lack = |tag: &str| THINK_TAGS.contains(&tag) || part.kind == Kind::Call;
    let mut reach = extent.start;
    while let Some(tag) = last_tag(before) {
        match text[..reach].trim_end_matches(is_filler).strip_suffix(tag) {
            Some(rest) => reach = rest.len(),
            None if may_lack(tag) => {}
            None => return None,
        }
        // The prompt may end with `<think>`.
        extent.start = if THINK_TAGS.contains(&tag) { extent.start } else { reach };
        before = before[..before.len() - tag.len()].trim_end();
    }
    while let Some(tag) = first_tag(after) {
        match text[extent.end..].trim_start_matches(is_filler).strip_prefix(tag) {
            Some(rest) => extent.end = text.len() - rest.len(),
            None if may_lack(tag) => {}
            None => return None,
        }
        after = after[tag.len()..].trim_start();
    }
    Some(extent)
}

fn has_keys_and_numbers(printed: &str, value: &Value) -> bool {
    let mut items = value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq => items.all(|item| has_keys_and_numbers(printed, &item)),
        ValueKind::Map => items.all(|key| {
            let item = value.get_item(&key).unwrap_or_default();
            let name = key.as_str().unwrap_or_default();
            // Templates may skip a null, or escape a key.
            let is_plain =
                name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
            item.is_none()
                || (!is_plain || printed.contains(name)) && has_keys_and_numbers(printed, &item)
        }),
        ValueKind::Number | ValueKind::Plain => printed.contains(&value.to_string()),
        ValueKind::Bool => printed.to_lowercase().contains(&value.to_string().to_lowercase()),
        _ => true,
    }
}
