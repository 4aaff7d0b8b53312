//! Where Python's Jinja and `json.dumps` differ from minijinja.

use std::fmt::{self, Write};
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Rest, ValueKind};
use minijinja::{Environment, Error, State, Value};

use super::invalid;

pub(super) fn imitate_in(environment: &mut Environment) {
    environment.set_unknown_method_callback(super::methods::call);
    for name in ["iterable", "sequence"] {
        environment.add_test(name, |value: &Value| !value.is_none() && value.try_iter().is_ok());
    }
    environment.add_filter("trim", |state: &mut State, value: &Value, letters: Rest<Value>| {
        let text = as_text(state, value)?;
        super::methods::call(state, &text, "strip", &letters)
    });
    let is_scientific = |value: &Value| value.downcast_object_ref::<Scientific>().is_some();
    environment.add_test("number", move |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool) || is_scientific(value)
    });
    environment.add_test("float", move |value: &Value| {
        minijinja::tests::is_float(value) || is_scientific(value)
    });
    environment.add_filter("tojson", to_json);
    environment.add_filter("string", as_text);
    environment.set_formatter(|output, state, value| {
        let text = as_text(state, value)?;
        minijinja::escape_formatter(output, state, &text)
    });
}

/// `str(value)`.
fn as_text(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        ValueKind::Undefined => Ok("".into()),
        _ => Style { is_python: true, ..Style::default() }
            .text_of(value, Some(state))
            .map(Value::from),
    }
}

/// `json.dumps(value, ensure_ascii=False)`.
pub fn to_json_text(value: &Value) -> Result<String, Error> {
    Style::default().text_of(value, None)
}

/// transformers' filter, which has these arguments of `json.dumps` in this order.
fn to_json(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    named: Kwargs,
) -> Result<String, Error> {
    let argument = |name: &str, given: Option<Value>| {
        named.get::<Option<Value>>(name).map(|value| value.or(given).unwrap_or(().into()))
    };
    let mut style = Style {
        is_ascii: argument("ensure_ascii", ensure_ascii)?.is_true(),
        sorts_keys: argument("sort_keys", None)?.is_true(),
        ..Style::default()
    };
    let (indent, separators) = (argument("indent", indent)?, argument("separators", None)?);
    named.assert_all_used()?;
    if !indent.is_none() {
        style.comma = ",".to_owned();
        style.indent = Some(match indent.as_str() {
            Some(text) => text.to_owned(),
            None => " ".repeat(u16::try_from(indent)?.into()),
        });
    }
    if !separators.is_none() {
        style.comma = separators.get_item_by_index(0)?.to_string();
        style.colon = separators.get_item_by_index(1)?.to_string();
    }
    style.text_of(value, Some(state))
}

/// How a value is written: as JSON, or as Python's `repr`.
struct Style {
    is_python: bool,
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl Default for Style {
    fn default() -> Self {
        let (comma, colon) = (", ".to_owned(), ": ".to_owned());
        Self { is_python: false, is_ascii: false, sorts_keys: false, indent: None, comma, colon }
    }
}

impl Style {
    fn text_of(&self, value: &Value, state: Option<&State>) -> Result<String, Error> {
        let mut writer = Writer { style: self, state, text: String::new() };
        writer.value(value, 0)?;
        Ok(writer.text)
    }
}

struct Writer<'a, 'template, 'env> {
    style: &'a Style,
    /// The rendering that pays for the text.
    state: Option<&'a State<'template, 'env>>,
    text: String,
}

impl Writer<'_, '_, '_> {
    fn push(&mut self, text: &str) -> Result<(), Error> {
        self.state.map_or(Ok(()), |state| state.consume_fuel(1 + text.len() as u64 / 64))?;
        self.text.push_str(text);
        Ok(())
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_python = self.style.is_python;
        match value.kind() {
            ValueKind::String => self.push(&self.quoted(value.as_str().unwrap_or_default())),
            ValueKind::Number if !value.is_integer() => {
                self.push(&float_text(f64::try_from(value.clone())?))
            }
            ValueKind::Seq | ValueKind::Iterable => {
                let is_tuple = is_python && value.is_tuple();
                let closing = if value.len() == Some(1) { ",)" } else { ")" };
                let brackets = if is_tuple { ["(", closing] } else { ["[", "]"] };
                self.items(value.try_iter()?, None, brackets, depth)
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.style.sorts_keys {
                    keys.sort();
                }
                self.items(keys.into_iter(), Some(value), ["{", "}"], depth)
            }
            ValueKind::None if !is_python => self.push("null"),
            ValueKind::Bool if !is_python => {
                self.push(if value.is_true() { "true" } else { "false" })
            }
            ValueKind::Undefined if !is_python => Err(invalid("an undefined value has no JSON")),
            _ => self.push(&value.to_string()),
        }
    }

    /// With a `map`, the items are its keys.
    fn items(
        &mut self,
        items: impl Iterator<Item = Value>,
        map: Option<&Value>,
        [opening, closing]: [&str; 2],
        depth: usize,
    ) -> Result<(), Error> {
        let (style, mut is_empty) = (self.style, true);
        self.push(opening)?;
        for item in items {
            self.push(if is_empty { "" } else { &style.comma })?;
            is_empty = false;
            self.new_line(depth + 1)?;
            let Some(map) = map else {
                self.value(&item, depth + 1)?;
                continue;
            };
            match style.is_python || item.kind() == ValueKind::String {
                true => self.value(&item, depth + 1)?,
                false => self.push(&self.quoted(&style.text_of(&item, self.state)?))?,
            }
            self.push(&style.colon)?;
            self.value(&map.get_item(&item)?, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.push(closing)
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = &self.style.indent else { return Ok(()) };
        self.push("\n")?;
        (0..depth).try_for_each(|_| self.push(indent))
    }

    fn quoted(&self, text: &str) -> String {
        if self.style.is_python {
            // Inside a list, minijinja quotes a string as Python does.
            let listed = Value::from(vec![Value::from(text)]).to_string();
            return listed[1..listed.len() - 1].to_owned();
        }
        let json = serde_json::Value::from(text).to_string();
        if !self.style.is_ascii {
            return json;
        }
        let mut ascii = String::new();
        for unit in json.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => ascii.push(byte.into()),
                _ => drop(write!(ascii, "\\u{unit:04x}")),
            }
        }
        ascii
    }
}

/// A float that Python prints with an exponent. minijinja would spell out its zeros wherever it joins texts.
#[derive(Debug)]
struct Scientific(String);

impl Object for Scientific {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A record's value, whose floats print as they do in Python.
pub fn with_python_floats(value: Value) -> anyhow::Result<Value> {
    let items = value.try_iter().into_iter().flatten();
    Ok(match value.kind() {
        ValueKind::Seq => items.map(with_python_floats).collect::<anyhow::Result<Vec<_>>>()?.into(),
        ValueKind::Map => {
            let pair = |key: Value| Ok((key.clone(), with_python_floats(value.get_item(&key)?)?));
            Value::from_pairs(items.map(pair).collect::<anyhow::Result<Vec<_>>>()?)
        }
        ValueKind::Number if !value.is_integer() => {
            let number = f64::try_from(value.clone())?;
            let text = float_text(number);
            // JSON's reader has made a float of any integer past 64 bits.
            let has_lost_digits = number.abs() >= i64::MAX as f64 && text.len() > 18;
            anyhow::ensure!(
                !has_lost_digits,
                "the number {text} has more digits than can be kept; write it as a string"
            );
            if text.contains('e') { Value::from_object(Scientific(text)) } else { value }
        }
        _ => value,
    })
}

/// Rust turns to an exponent where Python does, but gives it no sign and only one digit.
fn float_text(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
