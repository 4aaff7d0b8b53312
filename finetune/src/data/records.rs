//! The three kinds of record.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

pub enum Record {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(Chat),
}

pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Option<Value>,
    /// The assistant's turns before this message are only a prompt.
    pub first_counted: usize,
}

/// A key whose value is not null. Exported tables have null for the columns of other kinds of record.
pub fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

pub fn is_reply(message: &Value) -> bool {
    field(message, "role").is_some_and(|role| role.as_str() == Some("assistant"))
}

impl Record {
    pub fn new(object: &Value) -> Result<Self> {
        let [messages, prompt, completion, text, tools] =
            ["messages", "prompt", "completion", "text", "tools"].map(|key| field(object, key));
        let (messages, first_counted) = match (messages, prompt, completion, text) {
            (Some(messages), ..) => (messages_in("messages", &messages)?, 0),
            (_, Some(prompt), Some(completion), _) if prompt.kind() == ValueKind::Seq => {
                let prompt = messages_in("prompt", &prompt)?;
                ([&prompt[..], &messages_in("completion", &completion)?].concat(), prompt.len())
            }
            (_, Some(prompt), Some(completion), _) => {
                let (prompt, completion) =
                    (string("prompt", &prompt)?, string("completion", &completion)?);
                return Ok(Self::Completion { prompt, completion });
            }
            (.., Some(text)) => return string("text", &text).map(Self::Text),
            _ => {
                let keys: Vec<String> = object.try_iter()?.map(|key| key.to_string()).collect();
                bail!(
                    "the record has the keys {keys:?}, expected text, or prompt and completion, or messages"
                )
            }
        };
        ensure!(
            messages[first_counted..].iter().any(is_reply),
            "the chat has no turn of the assistant to learn"
        );
        Ok(Self::Chat(Chat { messages, tools, first_counted }))
    }
}

fn string(key: &str, value: &Value) -> Result<String> {
    Ok(value
        .as_str()
        .with_context(|| format!("{key} is a {}, expected a string", value.kind()))?
        .to_owned())
}

fn messages_in(key: &str, list: &Value) -> Result<Vec<Value>> {
    ensure!(
        list.kind() == ValueKind::Seq,
        "{key} is a {}, expected a list of messages",
        list.kind()
    );
    let numbered = (1..).zip(list.try_iter()?);
    numbered
        .map(|(number, raw)| message(&raw).with_context(|| format!("message {number}")))
        .collect()
}

/// The message with its content as a string, since a template would print a list of parts as it stands.
fn message(raw: &Value) -> Result<Value> {
    let role = string("role", &field(raw, "role").context("it has no role")?)?;
    ensure!(ROLES.contains(&&*role), "role is {role:?}, expected one of {}", ROLES.join(", "));
    let content = match field(raw, "content") {
        Some(parts) if parts.kind() == ValueKind::Seq => {
            let text = |part| {
                string("text", &field(&part, "text").context("a part of its content is not text")?)
            };
            parts.try_iter()?.map(text).collect::<Result<String>>()?
        }
        Some(content) => string("content", &content)?,
        None => field(raw, "tool_calls").map(|_| String::new()).context("it has no content")?,
    };
    let keys = raw.try_iter()?.filter_map(|key| Some(key.as_str()?.to_owned()));
    let others = keys
        .filter(|key| key != "content")
        .filter_map(|key| Some((key.clone(), field(raw, &key)?)));
    Ok(Value::from_pairs(others.chain([("content".to_owned(), content.into())])))
}
