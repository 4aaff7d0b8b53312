//! One turn of a chat, and the forms in which templates expect it.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use crate::data::records::{Refusal, field, is_blank, keys_of, string, structured};
use crate::data::template::to_json_text;

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];
/// transformers takes the first that is there, and gives it to the template under the first two.
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// With 0 or false, a reply is only context.
const WEIGHT_KEYS: [&str; 5] = ["weight", "train", "training", "loss", "loss_mask"];
/// Leaving these out would change what a turn means.
const NOT_FOLLOWED: [&str; 6] =
    ["function_call", "refusal", "train_detail", "masked", "mask", "audio"];

/// How messages are handed to a template. The default is what transformers does with the usual data.
#[derive(Clone, Copy, Default)]
pub struct Form {
    pub no_content: NoContent,
    pub has_arguments_as_text: bool,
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
    /// A tool's name, or a string among its arguments. Templates may escape it.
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
            raw: Value::from_pairs([("role", role), ("content", content)]),
        }
    }

    pub fn new(raw: Value) -> Result<Self> {
        let role = string("role", &field(&raw, "role").context("it has no role")?)?;
        ensure!(
            ROLES.contains(&&*role),
            "role is {role:.50?}, expected one of {}",
            ROLES.join(", ")
        );
        for key in NOT_FOLLOWED {
            if field(&raw, key).is_some_and(|value| value.is_true()) {
                bail!(Refusal(format!(
                    "it has the key {key:?}, which cannot be followed; a turn has content, reasoning_content, tool_calls and a weight of 0 or 1"
                )));
            }
        }
        let content = field(&raw, "content");
        let reasonings =
            REASONING_KEYS.iter().filter_map(|key| Some(string(key, &field(&raw, key)?)));
        let mut reasonings = reasonings.collect::<Result<Vec<_>>>()?;
        reasonings.sort_by_key(|text| text.is_empty());
        let mut message = Self {
            content: content.as_ref().map(text_of_content).transpose()?,
            is_learnt: is_learnt(&raw, &role)?,
            had_parts: content.is_some_and(|content| content.kind() == ValueKind::Seq),
            had_arguments_as_text: false,
            reasoning: reasonings.into_iter().next(),
            calls: Vec::new(),
            role,
            raw,
        };
        if let Some(calls) = field(&message.raw, "tool_calls") {
            for call in structured("tool_calls", calls, ValueKind::Seq)?.try_iter()? {
                message.add_call(structured("a tool call", call, ValueKind::Map)?)?;
            }
        }
        ensure!(message.content.is_some() || message.has_calls(), "it has no content");
        Ok(message)
    }

    fn add_call(&mut self, call: Value) -> Result<()> {
        let function = function_of(&call);
        string(
            "a tool call's name",
            &field(&function, "name").context("a tool call has no name")?,
        )?;
        self.had_arguments_as_text |=
            field(&function, "arguments").is_some_and(|given| given.as_str().is_some());
        self.calls.push(edited_function(&call, &mut |key, value| match key {
            "arguments" if !value.is_none() => structured("arguments", value, ValueKind::Map),
            _ => Ok(value),
        })?);
        Ok(())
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
        keys_of(&self.raw).len() == 2 && !self.has_calls()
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
        let content = match (self.content.as_deref(), form.no_content) {
            (None | Some(""), NoContent::Null) if self.has_calls() => Some(().into()),
            (None, NoContent::AsGiven) => None,
            (text, _) => {
                let text = edit(Kind::Content, text.unwrap_or_default());
                let part = || Value::from_pairs([("type", "text"), ("text", &text)]);
                Some(if form.has_content_as_parts {
                    vec![part()].into()
                } else {
                    text.as_str().into()
                })
            }
        };
        let mut calls = Vec::new();
        for call in &self.calls {
            calls.push(edited_function(call, &mut |key, value| match key {
                "arguments" if form.has_arguments_as_text => {
                    Ok(to_json_text(&edited_strings(&value, edit)?)?.into())
                }
                "name" | "arguments" => edited_strings(&value, edit),
                _ => Ok(value),
            })?);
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
}

/// Most templates would print a list of parts as it stands.
fn text_of_content(content: &Value) -> Result<String> {
    if content.kind() != ValueKind::Seq {
        return string("content", content);
    }
    let text = |part: Value| {
        let is_text = field(&part, "type").is_none_or(|kind| kind.to_string().ends_with("text"));
        match field(&part, "text").filter(|_| is_text) {
            Some(text) => string("text", &text),
            None => bail!(Refusal("a part of its content is not text".to_owned())),
        }
    };
    content.try_iter()?.map(text).collect()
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
            bail!(Refusal(format!(
                "its {key} is {:.50}, expected 0 or false, or 1 or true for a turn of the assistant",
                value.to_string()
            )));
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

/// The call with what `edit` makes of each entry of its function.
fn edited_function(
    call: &Value,
    edit: &mut impl FnMut(&str, Value) -> Result<Value>,
) -> Result<Value> {
    if field(call, "function").is_none_or(|function| function.kind() != ValueKind::Map) {
        return edited_map(call, edit);
    }
    edited_map(call, &mut |key, value| {
        if key == "function" { edited_map(&value, edit) } else { Ok(value) }
    })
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
