//! The methods of Python's strings that minijinja lacks, or lets allocate without paying.

use minijinja::value::from_args;
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::invalid;

pub(super) fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let Some(text) = value.as_str() else {
        return pycompat::unknown_method_callback(state, value, method, args);
    };
    state.consume_fuel(fuel_for(text, method, args))?;
    let is_space = |letter: char| letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter);
    let argument = || from_args::<(&str,)>(args).map(|(other,)| other);
    Ok(match method {
        "strip" if args.is_empty() => text.trim_matches(is_space).into(),
        "lstrip" if args.is_empty() => text.trim_start_matches(is_space).into(),
        "rstrip" if args.is_empty() => text.trim_end_matches(is_space).into(),
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "index" => text[..text.find(argument()?).ok_or(invalid("substring not found"))?]
            .chars()
            .count()
            .into(),
        "partition" | "rpartition" => {
            let (separator, is_first) = (argument()?, method == "partition");
            let halves =
                if is_first { text.split_once(separator) } else { text.rsplit_once(separator) };
            let parts = match halves {
                Some((before, after)) => [before, separator, after],
                None if is_first => [text, "", ""],
                None => ["", "", text],
            };
            parts.map(Value::from).to_vec().into()
        }
        "rsplit" => {
            let (separator, most): (&str, Option<usize>) = from_args(args)?;
            let count = most.map_or(usize::MAX, |most| most.saturating_add(1));
            let mut parts: Vec<Value> = text.rsplitn(count, separator).map(Value::from).collect();
            parts.reverse();
            parts.into()
        }
        _ => return pycompat::unknown_method_callback(state, value, method, args),
    })
}

/// What a call may allocate at once, in units of 64 bytes.
fn fuel_for(text: &str, method: &str, args: &[Value]) -> u64 {
    match (method, args.first().and_then(Value::as_str)) {
        ("split" | "rsplit", Some(separator)) => text.matches(separator).count() as u64,
        ("split" | "splitlines", _) => text.matches(char::is_whitespace).count() as u64,
        ("format", _) => {
            let numbers = text
                .split(|letter: char| !letter.is_ascii_digit())
                .filter(|digits| !digits.is_empty());
            let widths = numbers
                .fold(0, |sum: u64, digits| sum.saturating_add(digits.parse().unwrap_or(u64::MAX)));
            let longest =
                args.iter().map(|value| value.as_str().map_or(0, str::len)).max().unwrap_or(0);
            widths.saturating_add((longest * text.matches('{').count()) as u64) / 64
        }
        _ => 0,
    }
}
