//! Prints a chat, and finds where each of its strings has landed.
//!
//! The chat is printed twice: as it is, and with a numbered mark at each end of each string. If the second text
//! without its marks is the first, the marks say where the strings are, however the template has moved them.

use std::ops::Range;

use anyhow::Result;
use minijinja::Value;

use super::Chat;
use super::message::{Form, Kind};
use super::text::core_of;
use crate::data::template::{Failure, GENERATION_MARKS, Template};

/// How many printings may go into finding the strings whose marks change the text.
const MAX_TRIALS: usize = 48;

/// One string of a message.
pub struct Part {
    pub message: usize,
    pub kind: Kind,
    pub text: String,
    /// What the marks enclose.
    pub core: Range<usize>,
}

/// Where a part's core is in a printed text.
#[derive(Clone, PartialEq)]
pub enum Place {
    At(Range<usize>),
    /// The template has printed only one of its ends.
    Cut,
    LeftOut,
    /// It could not be marked.
    Unknown,
}

pub struct Printed {
    pub text: String,
    /// One for each part.
    pub places: Vec<Place>,
    /// What the template's `generation` tags enclose.
    pub generations: Vec<Range<usize>>,
}

impl Printed {
    pub fn place(&self, part: usize) -> Option<Range<usize>> {
        match &self.places[part] {
            Place::At(range) => Some(range.clone()),
            _ => None,
        }
    }
}

/// Even an empty turn has a place.
fn is_part(kind: Kind, text: &str) -> bool {
    kind == Kind::Content || !text.trim().is_empty()
}

pub struct Printer<'a> {
    pub chat: &'a Chat,
    pub parts: Vec<Part>,
    template: &'a Template,
    pub form: Form,
    /// What each mark starts with. No string of the chat has it.
    prefix: String,
    bytes: usize,
}

impl<'a> Printer<'a> {
    pub fn new(chat: &'a Chat, template: &'a Template, form: Form) -> Result<Self> {
        let mut parts = Vec::new();
        for (message, turn) in chat.messages.iter().enumerate() {
            turn.to_value(form, &mut |kind, text| {
                if is_part(kind, text) {
                    parts.push(Part { message, kind, text: text.to_owned(), core: core_of(text) });
                }
                String::new()
            })?;
        }
        // Letters and digits, which no template escapes.
        let mut prefixes = (0..).map(|salt| format!("Qzx{salt}x")).take(100);
        let prefix = prefixes.find(|prefix| parts.iter().all(|part| !part.text.contains(prefix)));
        let variables = chat.variables.iter().map(|(_, value)| value.to_string().len());
        let bytes = parts.iter().map(|part| part.text.len() + 1000).chain(variables).sum();
        Ok(Self { chat, parts, template, form, prefix: prefix.unwrap_or("Qzxx".to_owned()), bytes })
    }

    /// The parts of the messages in this range.
    pub fn parts_of(&self, messages: Range<usize>) -> Range<usize> {
        let first_of = |message: usize| self.parts.partition_point(|part| part.message < message);
        first_of(messages.start)..first_of(messages.end)
    }

    /// The first `count` messages, and with `prompts` the start of a reply to them.
    pub fn print(&self, count: usize, prompts: bool) -> Result<Printed> {
        let parts = self.parts_of(0..count).end;
        // The last stands for the `generation` tags.
        let mut is_marked = vec![false; parts + 1];
        let text = self.render(count, prompts, &is_marked)?;
        let mut printed = Printed {
            text,
            places: vec![Place::Unknown; self.parts.len()],
            generations: Vec::new(),
        };
        // Marks change the text where a template compares a string or measures it. Those are found by halving.
        let mut untried = std::collections::VecDeque::new();
        untried.push_back(0..parts + 1);
        for _ in 0..MAX_TRIALS {
            let Some(group) = untried.pop_front() else { break };
            is_marked[group.clone()].fill(true);
            match self
                .render(count, prompts, &is_marked)
                .map(|marked| self.unmarked(&marked, &is_marked))
            {
                Ok(found) if found.text == printed.text => printed = found,
                Err(error) if matches!(error.downcast_ref(), Some(Failure::PastLimits)) => {
                    return Err(error);
                }
                _ => {
                    is_marked[group.clone()].fill(false);
                    let middle = group.start + group.len() / 2;
                    untried.extend(
                        [group.start..middle, middle..group.end]
                            .into_iter()
                            .filter(|_| group.len() > 1),
                    );
                }
            }
        }
        Ok(printed)
    }

    fn render(&self, count: usize, prompts: bool, is_marked: &[bool]) -> Result<String> {
        let marks = |number: usize| {
            [2 * number, 2 * number + 1].map(|mark| format!("{}{mark}Z", self.prefix))
        };
        let mut number = 0;
        let mut mark = |kind, text: &str| {
            if !is_part(kind, text) {
                return text.to_owned();
            }
            let (core, [before, after]) = (self.parts[number].core.clone(), marks(number));
            number += 1;
            match is_marked[number - 1] {
                true => {
                    [&text[..core.start], &before, &text[core.clone()], &after, &text[core.end..]]
                        .concat()
                }
                false => text.to_owned(),
            }
        };
        let messages = self.chat.messages[..count]
            .iter()
            .map(|message| message.to_value(self.form, &mut mark));
        let tags = is_marked.len() - 1;
        let tag_marks = if is_marked[tags] { marks(tags) } else { Default::default() };
        let variables = [
            ("messages", Value::from(messages.collect::<Result<Vec<_>>>()?)),
            ("add_generation_prompt", prompts.into()),
            ("tools", ().into()),
            ("documents", ().into()),
            (GENERATION_MARKS, tag_marks.to_vec().into()),
        ];
        let own = self.chat.variables.iter().map(|(name, value)| (name.as_str(), value.clone()));
        Ok(self.template.render(Value::from_pairs(variables.into_iter().chain(own)), self.bytes)?)
    }

    /// Takes the marks out. Where a string is printed twice, as a tool's name is beside its result, the first counts.
    fn unmarked(&self, marked: &str, is_marked: &[bool]) -> Printed {
        let tags = is_marked.len() - 1;
        let (mut ends, mut tag_ends) = (vec![None; 2 * tags], Vec::new());
        let mut pieces = marked.split(&self.prefix);
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (digits, rest) = piece.split_once('Z').unwrap_or((piece, ""));
            match digits.parse::<usize>() {
                Ok(mark) if mark < 2 * tags => ends[mark] = ends[mark].or(Some(text.len())),
                Ok(_) => tag_ends.push(text.len()),
                Err(_) => text.push_str(digits),
            }
            text.push_str(rest);
        }
        let place = |part: usize| match ends.get(2 * part..2 * part + 2) {
            Some(&[Some(start), Some(end)]) if start <= end => Place::At(start..end),
            Some([None, None]) if is_marked[part] => Place::LeftOut,
            Some([None, None]) | None => Place::Unknown,
            Some(_) => Place::Cut,
        };
        let generations = tag_ends.as_chunks().0.iter().map(|&[start, end]| start..end).collect();
        Printed { text, places: (0..self.parts.len()).map(place).collect(), generations }
    }
}
