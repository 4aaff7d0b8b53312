//! Reads the values of a record, whatever its kind.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::template::with_python_floats;
use crate::quoted;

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

/// A value that is not null. `expected` names the keys of the record's kind.
pub(super) fn required(object: &Value, key: &str, expected: &str) -> Result<Value> {
    ensure!(
        !object.get_attr(key)?.is_undefined(),
        "the record has the keys {}, expected {expected}; --column {key}=NAME reads {key} from a column with another name",
        quoted(keys_of(object))
    );
    field(object, key).with_context(|| format!("{key} is empty"))
}

/// The same for a string with something in it.
pub(super) fn required_text(object: &Value, key: &str, expected: &str) -> Result<String> {
    let text = string(key, &required(object, key, expected)?)?;
    ensure!(!text.trim().is_empty(), "{key} is empty");
    Ok(text)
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
    checked_json(key, value)
}

/// A value that a template may print as JSON.
pub(super) fn checked_json(key: &str, value: Value) -> Result<Value> {
    ensure!(
        !has_bytes(&value),
        "{key} holds a date, a decimal or binary data; store that as a string"
    );
    with_python_floats(value)
}

/// Parquet's types that JSON lacks are read as bytes.
fn has_bytes(value: &Value) -> bool {
    let mut items = value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq => items.any(|item| has_bytes(&item)),
        ValueKind::Map => items.any(|key| value.get_item(&key).is_ok_and(|item| has_bytes(&item))),
        kind => kind == ValueKind::Bytes,
    }
}

/// Whether a value says nothing, as an exported table's empty cell does.
pub(super) fn is_blank(value: &Value) -> bool {
    value.len() == Some(0)
}

/// The value as a list, if it is one, or if it is a table's cell with a list of messages in JSON.
pub(super) fn message_list(value: &Value) -> Option<Value> {
    if value.kind() == ValueKind::Seq {
        return Some(value.clone());
    }
    let json = value.as_str().filter(|text| text.trim_start().starts_with('['))?;
    let list: Value = serde_json::from_str(json).ok()?;
    // A text may well be some other list in JSON.
    let is_message = |item: Value| field(&item, "role").or(field(&item, "from")).is_some();
    (!is_blank(&list) && list.try_iter().ok()?.all(is_message)).then_some(list)
}

/// Whether a table's cell holds a list of strings or of numbers, as JSON, pandas or NumPy print one.
pub(super) fn is_printed_list(cell: &str) -> bool {
    let Some(items) = cell.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) else {
        return false;
    };
    let is_quoted = items.starts_with(['\'', '"']) && items.ends_with(['\'', '"']);
    is_quoted || items.split([',', ' ']).all(|item| item.is_empty() || item.parse::<f64>().is_ok())
}
