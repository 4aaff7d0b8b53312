//! The kinds of record, and what becomes of each of their keys.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::chat::dialects::{from_alpaca, from_sharegpt};
use super::chat::{Chat, Message};
use super::fields::{field, is_blank, keys_of, message_list, string, structured};
use crate::quoted;

/// Leaving these out would change what a record means.
const REFUSED_IN_RECORDS: [&str; 14] = [
    "label",
    "weight",
    "train",
    "chosen",
    "rejected",
    "functions",
    "image",
    "images",
    "audio",
    "audios",
    "video",
    "videos",
    "completion_mask",
    "assistant_masks",
];

pub(super) enum Record {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(Chat),
}

impl Record {
    /// Also gives its format's name. The keys that it has no use for are added to `ignored`.
    pub fn new(object: &Value, ignored: &mut BTreeSet<String>) -> Result<(Self, &'static str)> {
        let [messages, prompt, completion, text] =
            ["messages", "prompt", "completion", "text"].map(|key| field(object, key));
        let turns = field(object, "conversations");
        let (record, format, used): (_, _, &[&str]) =
            match (messages, prompt, completion, text, turns) {
                (Some(messages), ..) => {
                    (chat(object, messages_in("messages", messages)?)?, "chats", &["messages"])
                }
                (_, Some(prompt), Some(completion), ..) if are_messages(&prompt, &completion) => {
                    let mut messages = messages_in("prompt", prompt)?;
                    messages.iter_mut().for_each(|message| message.is_learnt = false);
                    messages.extend(messages_in("completion", completion)?);
                    (
                        chat(object, messages)?,
                        "chats as prompts and completions",
                        &["prompt", "completion"],
                    )
                }
                (_, Some(prompt), Some(completion), ..) => {
                    let (prompt, completion) =
                        (string("prompt", &prompt)?, string("completion", &completion)?);
                    (
                        Self::Completion { prompt, completion },
                        "prompts and completions",
                        &["prompt", "completion"],
                    )
                }
                (.., Some(text), _) => (Self::Text(string("text", &text)?), "texts", &["text"]),
                (.., Some(turns)) => {
                    let messages = messages_in("conversations", turns)?;
                    (chat(object, messages)?, "chats in ShareGPT's form", &["conversations"])
                }
                _ if has_column(object, "instruction") && has_column(object, "output") => (
                    chat(object, from_alpaca(object)?)?,
                    "chats of an instruction and its output",
                    &["instruction", "input", "output", "history"],
                ),
                _ => bail!("{}", lack_in(object)),
            };
        for key in keys_of(object).into_iter().filter(|key| !used.contains(&key.as_str())) {
            record.account_for(&key, &object.get_attr(&key)?, ignored)?;
        }
        Ok((record, format))
    }

    /// Takes a key besides the record's main ones.
    fn account_for(&self, key: &str, value: &Value, ignored: &mut BTreeSet<String>) -> Result<()> {
        let is_of_chats = ["system", "tools", "documents", "chat_template_kwargs"].contains(&key);
        let is_neutral = match key {
            "weight" => f64::try_from(value.clone()).is_ok_and(|weight| weight == 1.0),
            "label" | "train" => {
                value.kind() == ValueKind::Bool && value.is_true() && !matches!(self, Self::Text(_))
            }
            _ => false,
        };
        if is_neutral || is_of_chats && matches!(self, Self::Chat(_)) {
            return Ok(());
        }
        if (is_of_chats || REFUSED_IN_RECORDS.contains(&key)) && !is_blank(value) {
            bail!(
                "it has the key {key:?}, which would change how it is trained on, but is not supported for this kind of record; remove the key, or pass --column ignore={key}"
            );
        }
        ignored.insert(key.to_owned());
        Ok(())
    }
}

/// Whether an object has a key, even with null for its value.
fn has_column(object: &Value, key: &str) -> bool {
    object.get_attr(key).is_ok_and(|value| !value.is_undefined())
}

/// Why an object is no record.
fn lack_in(object: &Value) -> String {
    let is_null = |key: &str| object.get_attr(key).is_ok_and(|value| value.is_none());
    let has = |key: &str| field(object, key).is_some();
    let halves = [("prompt", "completion"), ("completion", "prompt")];
    let half =
        halves.into_iter().find(|(one, other)| has(one) && is_null(other)).map(|(_, other)| other);
    let main_keys = ["messages", "text", "completion", "conversations"];
    match half.or(main_keys.into_iter().find(|key| is_null(key))) {
        Some(key) => format!("{key} is null or empty"),
        None => format!(
            "the record has the keys {}, expected text, or prompt and completion, or messages, or conversations, or instruction and output. --column KEY=COLUMN reads a key from a column with another name, and a table's first row must name its columns",
            quoted(keys_of(object))
        ),
    }
}

/// In CSV, both are strings. Lists that pandas has printed count too, so that they are refused and not learnt as text.
fn are_messages(prompt: &Value, completion: &Value) -> bool {
    let is_list = |value: &Value| message_list(value).is_some() || is_printed_by_python(value);
    prompt.kind() == ValueKind::Seq || is_list(prompt) && is_list(completion)
}

fn is_printed_by_python(value: &Value) -> bool {
    let starts = ["[{'role': ", "[{'content': ", "[{'from': "];
    value.as_str().is_some_and(|text| starts.iter().any(|start| text.starts_with(start)))
}

pub(super) fn require_not_printed_by_python(key: &str, list: &Value) -> Result<()> {
    ensure!(
        !is_printed_by_python(list),
        "{key} is a list as Python prints it, expected JSON; write the cell with json.dumps, or save the table as Parquet"
    );
    Ok(())
}

fn messages_in(key: &str, list: Value) -> Result<Vec<Message>> {
    require_not_printed_by_python(key, &list)?;
    let list = match list.as_str() {
        Some(json) => serde_json::from_str(json).map_err(|error| {
            anyhow!(
                "{key} is a string that is not valid JSON ({error}), expected a list of messages"
            )
        })?,
        None => list,
    };
    ensure!(
        list.kind() == ValueKind::Seq,
        "{key} is a {}, expected a list of messages",
        list.kind()
    );
    let message = |turn: Value| {
        // A column of the type Json in `datasets` has each turn as a string.
        let parsed = turn.as_str().and_then(|json| serde_json::from_str(json).ok());
        Message::new(from_sharegpt(parsed.unwrap_or(turn))?)
    };
    let numbered = (1..).zip(list.try_iter()?);
    numbered
        .map(|(number, turn)| message(turn).with_context(|| format!("message {number}")))
        .collect()
}

fn chat(object: &Value, mut messages: Vec<Message>) -> Result<Record> {
    let given = |key: &str| field(object, key).filter(|value| !is_blank(value));
    if let Some(system) = given("system") {
        let system = string("system", &system)?;
        match messages.first().filter(|first| first.role == "system") {
            Some(first) if first.content.as_ref() == Some(&system) => {}
            Some(_) => bail!("it has the key \"system\" and another system message; keep one"),
            None => messages.insert(0, Message::said("system", &system)),
        }
    }
    ensure!(
        messages.iter().any(|message| message.role == "assistant"),
        "the chat has no assistant message to train on"
    );
    let mut variables = Vec::new();
    for key in ["tools", "documents"] {
        // An empty list is not the same as none to some templates.
        let Some(list) = field(object, key).filter(|list| list.as_str() != Some("")) else {
            continue;
        };
        let items = structured(key, list, ValueKind::Seq)?.try_iter()?;
        let items =
            items.map(|item| structured(&format!("one of the {key}"), item, ValueKind::Map));
        variables.push((key.to_owned(), items.collect::<Result<Vec<_>>>()?.into()));
    }
    if let Some(more) = given("chat_template_kwargs") {
        let more = structured("chat_template_kwargs", more, ValueKind::Map)?;
        for key in keys_of(&more) {
            ensure!(
                !["messages", "add_generation_prompt"].contains(&key.as_str()),
                "chat_template_kwargs has {key:?}, expected the template's own variables"
            );
            variables.push((key.clone(), more.get_attr(&key)?));
        }
    }
    Ok(Record::Chat(Chat { messages, variables }))
}
