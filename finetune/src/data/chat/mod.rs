//! What a chat teaches: every token of every reply, with its tool calls and the end of its turn, and nothing else.

pub(super) mod dialects;
mod message;
mod printer;
mod reply;
mod text;

use std::ops::Range;

use anyhow::{Result, bail};
pub(super) use message::Message;
use message::{Form, NoContent};
use minijinja::Value;
use minijinja::value::ValueKind;
use printer::{Printed, Printer};
use reply::Reply;
pub(super) use text::shared_start;

use super::refusal::Refusal;
use super::template::{Failure, Template};

/// With more messages than this, it is the chat that takes a template past its limits.
const LONG_CHAT: usize = 100;

pub(super) struct Chat {
    pub messages: Vec<Message>,
    /// What else the template is given, such as `tools`.
    pub variables: Vec<(String, Value)>,
}

/// A text, and the bytes of it to learn, in order.
pub(super) struct Lesson {
    pub text: String,
    pub learnt: Vec<Range<usize>>,
}

/// A template, with what it takes to read its text.
pub(super) struct Teacher<'a> {
    pub template: &'a Template,
    /// The texts of the tokens that end a turn.
    pub stops: &'a [String],
    /// How many bytes of a text fit into an example.
    pub reach: &'a dyn Fn(&str) -> Result<usize>,
}

impl Chat {
    /// The user and the assistant, who say these texts in turn.
    pub fn of_turns(texts: &[&str]) -> Self {
        let turns = ["user", "assistant"].into_iter().cycle().zip(texts);
        Self {
            messages: turns.map(|(role, text)| Message::said(role, text)).collect(),
            variables: Vec::new(),
        }
    }

    /// The tools and the documents, each with the longest plain words in it, which show where it was printed.
    pub fn samples_of_variables(&self) -> impl Iterator<Item = (&str, String)> {
        let lists =
            self.variables.iter().filter(|(name, _)| name == "tools" || name == "documents");
        lists.filter_map(|(name, list)| Some((name.as_str(), longest_words(list)?)))
    }

    pub fn has_tools(&self) -> bool {
        self.variables.iter().any(|(name, _)| name == "tools")
    }

    /// Whether it is the user and the assistant in turn, with nothing but text.
    pub fn is_simple(&self) -> bool {
        let roles = ["user", "assistant"].into_iter().cycle();
        let is_simple = |(message, role): (&Message, &str)| {
            message.role == role
                && message.is_bare()
                && message.content.as_ref().is_some_and(|text| !text.contains('<'))
        };
        self.variables.is_empty() && self.messages.iter().zip(roles).all(is_simple)
    }

    /// The text that transformers prints.
    pub fn print(&self, template: &Template) -> Result<String> {
        Ok(Printer::new(self, template, Form::default())?.print(self.messages.len(), false)?.text)
    }

    /// The same, with the start of a reply to it.
    pub fn print_prompt(&self, template: &Template) -> Result<String> {
        Ok(Printer::new(self, template, Form::default())?.print(self.messages.len(), true)?.text)
    }

    /// The forms that make a difference to this chat, with the usual one first.
    fn forms(&self) -> Vec<Form> {
        let any = |has: fn(&Message) -> bool| usize::from(self.messages.iter().any(has));
        let (calls, parts) = (any(Message::has_json), any(|message| message.had_parts));
        let mut forms = Vec::new();
        for &has_content_as_parts in &[false, true][..=parts] {
            for &has_json_as_text in &[false, true][..=calls] {
                for &no_content in
                    &[NoContent::AsGiven, NoContent::Empty, NoContent::Null][..=2 * calls]
                {
                    forms.push(Form { no_content, has_json_as_text, has_content_as_parts });
                }
            }
        }
        forms
    }
}

impl Teacher<'_> {
    /// The texts that together teach each reply once. An error is a `Refusal` unless the template never ends.
    pub fn lessons(&self, chat: &Chat) -> Result<Vec<Lesson>> {
        let mut refusals = Vec::new();
        for form in chat.forms() {
            match self.lessons_by(&Printer::new(chat, self.template, form)?) {
                Err(error) if error.is::<Refusal>() || is_raised(&error) => refusals.push(error),
                Err(error) if chat.messages.len() > LONG_CHAT && error.is::<Failure>() => {
                    let count = chat.messages.len();
                    bail!(Refusal(format!("for its {count} messages, {error}; split the chat")))
                }
                outcome => return outcome,
            }
        }
        // What was printed says more than what was raised about a form that the template does not expect.
        let clearest = refusals.iter().find(|error| error.is::<Refusal>()).or(refusals.first());
        Err(Refusal(clearest.map(ToString::to_string).unwrap_or_default()).into())
    }

    /// The whole chat teaches most replies. Some templates print less of a reply once the chat has gone on, as
    /// Qwen3's drops earlier reasoning. Such a reply is taught by the chat that ends with it.
    fn lessons_by(&self, printer: &Printer) -> Result<Vec<Lesson>> {
        let messages = &printer.chat.messages;
        let mut printed = printer.print(messages.len(), false)?;
        let reach = (self.reach)(&printed.text)?;
        let mut untaught = Vec::new();
        for at in (0..messages.len()).filter(|&at| messages[at].is_learnt) {
            if starts_after(printer, &printed, at, reach) {
                break;
            }
            untaught.push((at, Reply::new(printer, self.template, self.stops, at)?));
        }

        let (mut lessons, mut count) = (Vec::new(), messages.len());
        loop {
            let (mut learnt, mut left) = (Vec::new(), Vec::new());
            for (at, reply) in untaught {
                match (reply.find_in(&printed), &reply.prompt) {
                    (Ok(span), _) if reply.has_context_before(&printed, span.start) => {
                        learnt.push(span)
                    }
                    // Mistral's template prints the system's text only while it waits for a reply.
                    (Ok(span), Some(prompt)) if at + 1 == count => {
                        let text = [&prompt.text, &printed.text[span]].concat();
                        let reply = prompt.text.len()..text.len();
                        lessons.push(Lesson { text, learnt: vec![reply] });
                    }
                    (Err(error), _) if at + 1 == count || !error.is::<Refusal>() => {
                        return Err(error);
                    }
                    _ => left.push((at, reply)),
                }
            }
            if !learnt.is_empty() || reach < printed.text.len() && lessons.is_empty() {
                learnt.sort_by_key(|span| span.start);
                lessons.push(Lesson { text: printed.text, learnt });
            }
            let Some((last, _)) = left.last() else { break };
            count = last + 1;
            (printed, untaught) = (printer.print(count, false)?, left);
        }
        lessons.reverse();
        Ok(lessons)
    }
}

/// Whether the message `at` and the one before it both start past `reach`.
fn starts_after(printer: &Printer, printed: &Printed, at: usize, reach: usize) -> bool {
    let places =
        printer.parts_of(at.saturating_sub(1)..at + 1).filter_map(|part| printed.place(part));
    places.map(|place| place.start).min().is_some_and(|start| start >= reach)
}

fn longest_words(value: &Value) -> Option<String> {
    let items = value.try_iter().into_iter().flatten();
    let candidates: Vec<String> = match (value.kind(), value.as_str()) {
        (_, Some(text)) => {
            let runs = text
                .split(|letter: char| !letter.is_ascii_alphanumeric() && !" _".contains(letter));
            runs.map(|run| run.trim().to_owned()).collect()
        }
        (ValueKind::Seq, _) => items.filter_map(|item| longest_words(&item)).collect(),
        (ValueKind::Map, _) => {
            // Templates print these of every tool and document, and may leave out the rest.
            let main = items.filter(|key| {
                ["function", "name", "description", "title", "text"].contains(&&*key.to_string())
            });
            main.filter_map(|key| longest_words(&value.get_item(&key).ok()?)).collect()
        }
        _ => Vec::new(),
    };
    candidates.into_iter().filter(|words| !words.is_empty()).max_by_key(String::len)
}

fn is_raised(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Failure::Raised(_)))
}

/// `None` if the template has raised an error.
fn unless_raised<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if is_raised(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}
