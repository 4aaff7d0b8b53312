//! The three kinds of record, and what becomes of each of their keys.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::chat::{Chat, Message};
use super::template::with_python_floats;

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

/// Why a record cannot be learnt as it is meant. Unlike other errors, it need not end the reading.
#[derive(Debug)]
pub(super) struct Refusal(pub String);

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

pub(super) enum Record {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(Chat),
}

/// A key whose value is not null. Exported tables have null for the columns of other kinds of record.
pub(super) fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// The keys of an object whose values are not null.
pub(super) fn keys_of(object: &Value) -> Vec<String> {
    let keys = object.try_iter().into_iter().flatten().map(|key| key.to_string());
    keys.filter(|key| field(object, key).is_some()).collect()
}

pub(super) fn string(key: &str, value: &Value) -> Result<String> {
    Ok(value
        .as_str()
        .with_context(|| format!("{key} is a {}, expected a string", value.kind()))?
        .to_owned())
}

/// A list or an object, which some files hold as a string of JSON.
pub(super) fn structured(key: &str, value: Value, kind: ValueKind) -> Result<Value> {
    let expected = if kind == ValueKind::Seq { "a list" } else { "an object" };
    let value = match value.as_str().map(str::trim) {
        Some("") if kind == ValueKind::Seq => Vec::<Value>::new().into(),
        Some("") => Value::from_pairs(Vec::<(Value, Value)>::new()),
        // It may have been encoded twice.
        Some(json) => match serde_json::from_str(json) {
            Ok(parsed) => return structured(key, parsed, kind),
            Err(_) => bail!("{key} is a string that is not valid JSON, expected {expected}"),
        },
        None => value,
    };
    ensure!(value.kind() == kind, "{key} is a {}, expected {expected}", value.kind());
    with_python_floats(value)
}

/// Whether a value says nothing, as an exported table's empty cell does.
pub(super) fn is_blank(value: &Value) -> bool {
    value.len() == Some(0)
}

impl Record {
    /// Also gives its format's name. The keys that it has no use for are added to `ignored`.
    pub fn new(object: &Value, ignored: &mut BTreeSet<String>) -> Result<(Self, &'static str)> {
        let [messages, prompt, completion, text] =
            ["messages", "prompt", "completion", "text"].map(|key| field(object, key));
        let (record, format, used): (_, _, &[&str]) = match (messages, prompt, completion, text) {
            (Some(messages), ..) => {
                (chat(object, messages_in("messages", messages)?)?, "chats", &["messages"])
            }
            (_, Some(prompt), Some(completion), _) if prompt.kind() == ValueKind::Seq => {
                let mut messages = messages_in("prompt", prompt)?;
                messages.iter_mut().for_each(|message| message.is_learnt = false);
                messages.extend(messages_in("completion", completion)?);
                (
                    chat(object, messages)?,
                    "chats as prompts and completions",
                    &["prompt", "completion"],
                )
            }
            (_, Some(prompt), Some(completion), _) => {
                let (prompt, completion) =
                    (string("prompt", &prompt)?, string("completion", &completion)?);
                (
                    Self::Completion { prompt, completion },
                    "prompts and completions",
                    &["prompt", "completion"],
                )
            }
            (.., Some(text)) => (Self::Text(string("text", &text)?), "texts", &["text"]),
            _ => bail!("{}, expected text, or prompt and completion, or messages", lack_in(object)),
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
                "it has the key {key:?}, which changes what it means, and cannot be followed for this kind of record; remove the key to learn the record without it"
            );
        }
        ignored.insert(key.to_owned());
        Ok(())
    }
}

/// Why an object is no record.
fn lack_in(object: &Value) -> String {
    let is_null = |key: &str| object.get_attr(key).is_ok_and(|value| value.is_none());
    let has = |key: &str| field(object, key).is_some();
    let halves = [("prompt", "completion"), ("completion", "prompt")];
    let half =
        halves.into_iter().find(|(one, other)| has(one) && is_null(other)).map(|(_, other)| other);
    match half.or(["messages", "text", "completion"].into_iter().find(|key| is_null(key))) {
        Some(key) => format!("{key} is null"),
        None => format!("the record has the keys {:.300}", format!("{:?}", keys_of(object))),
    }
}

fn messages_in(key: &str, list: Value) -> Result<Vec<Message>> {
    ensure!(
        list.kind() == ValueKind::Seq,
        "{key} is a {}, expected a list of messages",
        list.kind()
    );
    let numbered = (1..).zip(list.try_iter()?);
    numbered
        .map(|(number, raw)| Message::new(raw).with_context(|| format!("message {number}")))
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
        "the chat has no turn of the assistant to learn"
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
