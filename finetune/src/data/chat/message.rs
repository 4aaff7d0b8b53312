//! One turn of a chat, and the forms in which templates expect it.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use crate::data::fields::{checked_json, field, is_blank, keys_of, string, structured};
use crate::data::template::to_json_text;
use crate::quoted;

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
/// transformers takes the first that is there, and gives it to the template under the first two.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// With 0 or false, a reply is only context.
const WEIGHT_KEYS: [&str; 7] =
    ["weight", "train", "training", "trainable", "label", "loss", "loss_mask"];
/// Leaving these out, or learning them, would change what a turn means.
const REFUSED_IN_TURNS: [&str; 7] =
    ["function_call", "tool_responses", "refusal", "train_detail", "masked", "mask", "audio"];
/// What Llama's, LangChain's and Anthropic's formats call a call's `arguments`.
const ARGUMENTS_ALIASES: [&str; 3] = ["parameters", "args", "input"];

/// How messages are handed to a template. The default is what transformers does with the usual data.
#[derive(Clone, Copy, Default)]
pub struct Form {
    pub no_content: NoContent,
    pub has_json_as_text: bool,
    pub has_content_as_parts: bool,
}

/// What stands for the content of a turn that only calls tools.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum NoContent {
    /// An empty string stays, and a null is left out.
    #[default]
    AsGiven,
    Empty,
    Null,
}

/// What a string is to its message.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Content,
    Reasoning,
    /// A tool's name, or a string in its arguments or its result. Templates may escape it.
    Call,
}

pub struct Message {
    pub role: String,
    pub content: Option<String>,
    pub is_learnt: bool,
    pub had_parts: bool,
    pub had_arguments_as_text: bool,
    reasoning: Option<String>,
    /// With their arguments parsed.
    calls: Vec<Value>,
    /// The content of a tool's turn, if that is JSON.
    result: Option<Value>,
    raw: Value,
}

impl Message {
    pub fn said(role: &str, content: &str) -> Self {
        Self {
            role: role.to_owned(),
            content: Some(content.to_owned()),
            is_learnt: role == "assistant",
            had_parts: false,
            had_arguments_as_text: false,
            reasoning: None,
            calls: Vec::new(),
            result: None,
            raw: Value::from_pairs([("role", role), ("content", content)]),
        }
    }

    pub fn new(raw: Value) -> Result<Self> {
        let role = string("role", &field(&raw, "role").context("it has no role")?)?;
        ensure!(
            ROLES.contains(&&*role),
            "role is {}, expected one of {}",
            quoted(&role),
            ROLES.join(", ")
        );
        if let Some(key) = REFUSED_IN_TURNS
            .iter()
            .find(|key| field(&raw, key).is_some_and(|value| value.is_true()))
        {
            bail!(
                "it has the key {key:?}, which is not supported; a reply has content, reasoning_content, tool_calls and a weight of 0 or 1, and a tool's result is a turn of its own"
            );
        }
        let mut message = Self {
            content: None,
            is_learnt: is_learnt(&raw, &role)?,
            had_parts: false,
            had_arguments_as_text: false,
            reasoning: reasoning_in(&raw)?,
            calls: Vec::new(),
            result: None,
            role,
            raw,
        };
        if let Some(content) = field(&message.raw, "content") {
            match text_of_content(&content) {
                Ok(text) => {
                    (message.content, message.had_parts) =
                        (Some(text), content.kind() == ValueKind::Seq)
                }
                Err(_) if ["tool", "ipython"].contains(&&*message.role) => {
                    message.result = Some(checked_json("content", content)?)
                }
                Err(error) => return Err(error),
            }
        }
        if let Some(calls) = field(&message.raw, "tool_calls") {
            for call in structured("tool_calls", calls, ValueKind::Seq)?.try_iter()? {
                message.add_call(structured("a tool call", call, ValueKind::Map)?)?;
            }
        }
        ensure!(message.content.is_some() || message.has_json(), "it has no content");
        Ok(message)
    }

    fn add_call(&mut self, call: Value) -> Result<()> {
        let function = function_of(&call);
        string(
            "a tool call's name",
            &field(&function, "name").context("a tool call has no name")?,
        )?;
        let given_key = ["arguments"]
            .into_iter()
            .chain(ARGUMENTS_ALIASES)
            .find(|key| field(&function, key).is_some());
        let mut entries = Vec::new();
        for key in keys_of(&function) {
            let value = function.get_attr(&key)?;
            if Some(key.as_str()) == given_key {
                self.had_arguments_as_text |= value.as_str().is_some();
                entries.push(("arguments".to_owned(), structured(&key, value, ValueKind::Map)?));
                continue;
            }
            let is_structured = matches!(value.kind(), ValueKind::Map | ValueKind::Seq);
            ensure!(
                given_key.is_some() || !is_structured,
                "a tool call has {}, expected its arguments under \"arguments\"",
                quoted(&key)
            );
            entries.push((key, value));
        }
        self.calls.push(with_function(&call, Value::from_pairs(entries))?);
        Ok(())
    }

    /// Whether it has calls, or a tool's result that is not text.
    pub fn has_json(&self) -> bool {
        self.has_calls() || self.result.is_some()
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// The keys that mean something only if the template reads them.
    pub fn other_keys(&self) -> impl Iterator<Item = String> {
        let is_known = |key: &str| {
            ["role", "content", "tool_calls"]
                .iter()
                .chain(&REASONING_KEYS)
                .chain(&WEIGHT_KEYS)
                .any(|known| *known == key)
        };
        keys_of(&self.raw).into_iter().filter(move |key| !is_known(key))
    }

    /// Whether it has nothing but a role and content.
    pub fn is_bare(&self) -> bool {
        keys_of(&self.raw).len() == 2 && !self.has_json()
    }

    /// The arguments of each call.
    pub fn arguments(&self) -> impl Iterator<Item = Value> {
        self.calls.iter().filter_map(|call| field(&function_of(call), "arguments"))
    }

    /// The message for a template. `edit` gets each of its strings, always in the same order.
    pub fn to_value(
        &self,
        form: Form,
        edit: &mut impl FnMut(Kind, &str) -> String,
    ) -> Result<Value> {
        let reasoning =
            self.reasoning.as_ref().map(|text| Value::from(edit(Kind::Reasoning, text)));
        let content = match &self.result {
            Some(result) => Some(json_in(form, result, edit)?),
            None => self.content_in(form, edit),
        };
        let mut calls = Vec::new();
        for call in &self.calls {
            let function = edited_map(&function_of(call), &mut |key, value| match key {
                "name" => edited_strings(&value, edit),
                "arguments" => json_in(form, &value, edit),
                _ => Ok(value),
            })?;
            calls.push(with_function(call, function)?);
        }

        let mut pairs = Vec::new();
        for key in keys_of(&self.raw).into_iter().filter(|key| key != "content") {
            let value = match key.as_str() {
                // Some templates only ask whether the key is there, and then print no content.
                "tool_calls" if calls.is_empty() => continue,
                "tool_calls" => calls.clone().into(),
                _ if REASONING_KEYS.contains(&key.as_str()) => {
                    reasoning.clone().unwrap_or_default()
                }
                _ => self.raw.get_attr(&key)?,
            };
            pairs.push((key, value));
        }
        pairs.splice(1..1, content.map(|content| ("content".to_owned(), content)));
        for key in &REASONING_KEYS[..2] {
            pairs.extend(reasoning.clone().map(|reasoning| ((*key).to_owned(), reasoning)));
        }
        Ok(Value::from_pairs(pairs))
    }

    fn content_in(&self, form: Form, edit: &mut impl FnMut(Kind, &str) -> String) -> Option<Value> {
        let text = match (self.content.as_deref(), form.no_content) {
            (None, NoContent::AsGiven) => return None,
            (None | Some(""), NoContent::Null) if self.has_calls() => return Some(().into()),
            (None, _) => String::new(),
            (Some(text), _) if self.has_calls() && text.trim().is_empty() => text.to_owned(),
            (Some(text), _) => edit(Kind::Content, text),
        };
        let part = || Value::from_pairs([("type", "text"), ("text", &text)]);
        Some(if form.has_content_as_parts { vec![part()].into() } else { text.as_str().into() })
    }
}

/// Most templates would print a list of parts as it stands.
fn text_of_content(content: &Value) -> Result<String> {
    if content.kind() != ValueKind::Seq {
        return string("content", content);
    }
    let text = |part: Value| {
        let is_text =
            |kind: Value| ["text", "input_text", "output_text"].contains(&&*kind.to_string());
        let text = field(&part, "text").filter(|_| field(&part, "type").is_none_or(is_text));
        string("text", &text.context("a part of its content is not text")?)
    };
    content.try_iter()?.map(text).collect()
}

fn reasoning_in(raw: &Value) -> Result<Option<String>> {
    let given = REASONING_KEYS.iter().filter_map(|key| Some(string(key, &field(raw, key)?)));
    let mut texts = given.collect::<Result<Vec<_>>>()?;
    texts.sort_by_key(|text| text.is_empty());
    ensure!(
        texts.iter().all(|text| text.is_empty() || *text == texts[0]),
        "it has its reasoning under two keys, expected only one of {}",
        REASONING_KEYS.join(", ")
    );
    Ok(texts.into_iter().next())
}

fn is_learnt(raw: &Value, role: &str) -> Result<bool> {
    let mut is_learnt = role == "assistant";
    for key in WEIGHT_KEYS {
        let Some(value) = field(raw, key).filter(|value| !is_blank(value)) else { continue };
        let weight = match value.kind() {
            ValueKind::Bool => Some(f64::from(u8::from(value.is_true()))),
            _ => f64::try_from(value.clone()).ok(),
        };
        if weight == Some(0.0) {
            is_learnt = false;
        } else if weight != Some(1.0) || role != "assistant" && key != "weight" {
            bail!(
                "its {key} is {:.50}, expected 0 or false, or 1 or true for a turn of the assistant",
                value.to_string()
            );
        }
    }
    Ok(is_learnt)
}

/// A call has its name and arguments under `function`, or else itself.
fn function_of(call: &Value) -> Value {
    field(call, "function")
        .filter(|function| function.kind() == ValueKind::Map)
        .unwrap_or(call.clone())
}

/// The call with another function in that place.
fn with_function(call: &Value, function: Value) -> Result<Value> {
    if field(call, "function").is_none_or(|function| function.kind() != ValueKind::Map) {
        return Ok(function);
    }
    edited_map(call, &mut |key, value| Ok(if key == "function" { function.clone() } else { value }))
}

fn json_in(
    form: Form,
    value: &Value,
    edit: &mut impl FnMut(Kind, &str) -> String,
) -> Result<Value> {
    let edited = edited_strings(value, edit)?;
    Ok(if form.has_json_as_text { to_json_text(&edited)?.into() } else { edited })
}

fn edited_map(map: &Value, edit: &mut impl FnMut(&str, Value) -> Result<Value>) -> Result<Value> {
    let pair = |key: Value| {
        Ok((key.clone(), edit(key.as_str().unwrap_or_default(), map.get_item(&key)?)?))
    };
    Ok(Value::from_pairs(map.try_iter()?.map(pair).collect::<Result<Vec<_>>>()?))
}

fn edited_strings(value: &Value, edit: &mut impl FnMut(Kind, &str) -> String) -> Result<Value> {
    match value.kind() {
        ValueKind::String => Ok(edit(Kind::Call, value.as_str().unwrap_or_default()).into()),
        ValueKind::Seq => Ok(value
            .try_iter()?
            .map(|item| edited_strings(&item, edit))
            .collect::<Result<Vec<_>>>()?
            .into()),
        ValueKind::Map => edited_map(value, &mut |_, item| edited_strings(&item, edit)),
        _ => Ok(value.clone()),
    }
}
