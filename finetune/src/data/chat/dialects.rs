//! ShareGPT's turns and Alpaca's records, as messages.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::Message;
use crate::data::fields::{field, keys_of, string, structured};
use crate::quoted;

/// A turn with `from` and `value` as one with `role` and `content`. Any other turn stays as it is.
pub fn from_sharegpt(turn: Value) -> Result<Value> {
    let (None, Some(speaker)) = (field(&turn, "role"), field(&turn, "from")) else {
        return Ok(turn);
    };
    let speaker = string("from", &speaker)?;
    let role = match speaker.as_str() {
        "system" => "system",
        "human" | "user" => "user",
        "gpt" | "assistant" | "chatgpt" | "bard" | "bing" | "model" | "function_call" => {
            "assistant"
        }
        "observation" | "tool" => "tool",
        _ => bail!(
            "from is {}, expected system, human, gpt, function_call or observation",
            quoted(&speaker)
        ),
    };
    let value = field(&turn, "value");
    ensure!(value.is_some() || field(&turn, "tool_calls").is_some(), "it has no value");
    let mut pairs = vec![("role".to_owned(), role.into())];
    match value {
        Some(calls) if speaker == "function_call" => {
            pairs.push(("tool_calls".to_owned(), tool_calls(calls)?))
        }
        value => pairs.extend(value.map(|value| ("content".to_owned(), value))),
    }
    for key in keys_of(&turn).into_iter().filter(|key| key != "from" && key != "value") {
        ensure!(
            pairs.iter().take(2).all(|(own, _)| *own != key),
            "it has both value and {key}; keep one"
        );
        let value = turn.get_attr(&key)?;
        pairs.push((key, value));
    }
    Ok(Value::from_pairs(pairs))
}

/// LLaMA-Factory has the JSON of one call, or of a list of them.
fn tool_calls(value: Value) -> Result<Value> {
    const KEY: &str = "the value of a function_call";
    let is_list = value.kind() == ValueKind::Seq
        || value.as_str().is_some_and(|json| json.trim_start().starts_with('['));
    let functions = match is_list {
        true => structured(KEY, value, ValueKind::Seq)?.try_iter()?.collect(),
        false => vec![structured(KEY, value, ValueKind::Map)?],
    };
    let call = |function| Value::from_pairs([("type", "function".into()), ("function", function)]);
    Ok(Vec::from_iter(functions.into_iter().map(call)).into())
}

/// The earlier turns in `history`, then the instruction with its input, and the output as the reply.
pub fn from_alpaca(record: &Value) -> Result<Vec<Message>> {
    // An empty string counts as missing, since CSV cannot tell the two apart.
    let text = |key: &str| -> Result<_> {
        let text = field(record, key).map(|value| string(key, &value)).transpose()?;
        Ok(text.filter(|text| !text.trim().is_empty()))
    };
    let parts: Vec<_> = [text("instruction")?, text("input")?].into_iter().flatten().collect();
    ensure!(!parts.is_empty(), "instruction is empty");
    let mut exchanges = history_of(record)?;
    exchanges.push([parts.join("\n\n"), text("output")?.context("output is empty")?]);
    let turns = |[question, reply]: &[String; 2]| {
        [Message::said("user", question), Message::said("assistant", reply)]
    };
    Ok(exchanges.iter().flat_map(turns).collect())
}

fn history_of(record: &Value) -> Result<Vec<[String; 2]>> {
    let Some(history) = field(record, "history") else { return Ok(Vec::new()) };
    let exchange = |pair: Value| {
        ensure!(
            pair.kind() == ValueKind::Seq && pair.len() == Some(2),
            "history has an entry that is not a pair, expected lists of an instruction and its reply"
        );
        let text = |at| string("a part of history", &pair.get_item_by_index(at)?);
        Ok([text(0)?, text(1)?])
    };
    structured("history", history, ValueKind::Seq)?.try_iter()?.map(exchange).collect()
}
