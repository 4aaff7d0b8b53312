//! Gives a file's columns the names of our keys.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use minijinja::Value;

pub const KEYS: [&str; 16] = [
    "messages",
    "conversations",
    "prompt",
    "completion",
    "text",
    "instruction",
    "input",
    "output",
    "system",
    "tools",
    "chosen",
    "rejected",
    "label",
    "anchor",
    "positive",
    "negative",
];
/// What a column is mapped to in order to drop it.
const IGNORE: &str = "ignore";

/// Pairs of our key and the file's column.
#[derive(Clone, Debug, Default)]
pub struct Columns(Vec<(String, String)>);

impl Columns {
    pub fn new(pairs: &[(String, String)]) -> Result<Self> {
        let mut seen = BTreeSet::new();
        for (key, _) in pairs.iter().filter(|(key, _)| key != IGNORE) {
            ensure!(
                KEYS.contains(&key.as_str()),
                "--column has the key {key:?}, expected KEY=COLUMN where KEY is {} or {IGNORE}",
                KEYS.join(", ")
            );
            ensure!(
                seen.insert(key),
                "--column has the key {key:?} twice, expected one column for it"
            );
        }
        Ok(Self(pairs.to_vec()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The file's column that one of our keys is read from.
    pub fn source_of<'a>(&'a self, key: &'a str) -> &'a str {
        self.0.iter().find(|(own, _)| own == key).map_or(key, |(_, column)| column)
    }

    /// A column that is mapped, and is not among `names`.
    pub fn missing_from(&self, names: &[String]) -> Option<&str> {
        let mut columns = self.0.iter().map(|(_, column)| column.as_str());
        columns.find(|column| name_for(column, names).is_none())
    }

    /// The record with its columns renamed. One that already had the name of a mapped key is dropped.
    pub fn apply(&self, record: Value) -> Result<Value> {
        if self.is_empty() {
            return Ok(record);
        }
        let names = names_in(&record)?;
        let mut pairs = Vec::new();
        let mut replaced = Vec::new();
        for (key, column) in &self.0 {
            let name = name_for(column, &names);
            replaced.extend(name);
            if key != IGNORE {
                replaced.push(key);
                let value = name.map(|name| record.get_attr(name)).transpose()?;
                pairs.push((key.as_str(), value.unwrap_or(().into())));
            }
        }
        for name in names.iter().filter(|name| !replaced.contains(name)) {
            pairs.push((name, record.get_attr(name)?));
        }
        Ok(Value::from_pairs(pairs))
    }
}

/// The keys of a record, even those whose value is null.
pub fn names_in(record: &Value) -> Result<Vec<String>> {
    Ok(record.try_iter()?.map(|name| name.to_string()).collect())
}

/// The names of a CSV file's header are read in lower case, while users type them as they see them.
fn name_for<'a>(column: &str, names: &'a [String]) -> Option<&'a String> {
    let find = |wanted: &str| names.iter().find(|name| *name == wanted);
    find(column).or_else(|| find(&column.trim().to_lowercase()))
}
