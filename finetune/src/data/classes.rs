//! Records of a text and its label.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::fields::{is_printed_list, keys_of, required, required_text};
use super::refusal::refused;
use super::table::Parsed;
use super::{Files, Table, TextTokenizer};
use crate::quoted;

const MOST_CLASSES: usize = 10_000;
const MOST_LABEL_BYTES: usize = 1000;
/// What R, pandas and spreadsheets write for a missing number.
const GAPS: [&str; 7] = ["na", "n/a", "#n/a", "<na>", "nan", "null", "none"];

/// Where the names of the classes come from.
#[derive(Clone, Copy, Debug)]
pub enum Classes<'a> {
    /// From the data, in the order that a Parquet file gives them, or else in numerical or alphabetical
    /// order. A model's own classes stay if the data fits them.
    Found {
        /// Those of the model, if it is a classifier already.
        of_model: Option<&'a [String]>,
    },
    /// Any other label is an error. A label may also be the number of its class.
    Fixed(&'a [String]),
}

/// A label of the data, and the place of its first record.
struct Label {
    name: String,
    place: String,
}

impl Table {
    /// Reads records with `text` and `label`. It also returns the names of the classes, in the order of their numbers.
    pub fn read_classes(
        files: &Files,
        tokenizer: &TextTokenizer,
        classes: Classes,
        skips_refused: bool,
    ) -> Result<(Self, Vec<String>)> {
        let (mut found, mut numbers) = (Vec::new(), BTreeMap::new());
        let mut table = Self::read(files, skips_refused, |place, object, findings| {
            let text = required_text(object, "text", "text and label").map_err(refused)?;
            let name = label_of(object).map_err(refused)?;
            let (tokens, is_cut) = tokenizer.marked(&text)?;
            let others = keys_of(object).into_iter().filter(|key| key != "text" && key != "label");
            findings.ignored_keys.extend(others);
            let label = *numbers.entry(name.clone()).or_insert_with(|| {
                found.push(Label { name, place: place.to_string() });
                found.len() as u32 - 1
            });
            ensure!(
                found.len() <= MOST_CLASSES,
                "there are more than {MOST_CLASSES} different labels"
            );
            Ok(Parsed { texts: vec![tokens], label, is_cut, format: "texts with labels" })
        })?;
        let names = match classes {
            Classes::Fixed(names) => names.to_vec(),
            Classes::Found { of_model: Some(names) } if fits(&found, names) => names.to_vec(),
            Classes::Found { .. } => match files.declared_classes()? {
                Some(names) if (2..=MOST_CLASSES).contains(&names.len()) => names,
                _ => new_classes(&found, table.len())?,
            },
        };
        let numbers = numbers_among(&names, &found)?;
        let pairs = found
            .iter()
            .zip(&numbers)
            .map(|(label, &number)| [&label.name, &names[number as usize]]);
        let renamed = pairs.filter(|[label, class]| *label != plain_name(class));
        let renamed = Vec::from_iter(
            renamed
                .take(20)
                .map(|[label, class]| format!("{} as {}", quoted(label), quoted(class))),
        );
        if !renamed.is_empty() {
            table.findings.notes.push(format!(
                "these labels are read as classes of other names: {}",
                renamed.join(", ")
            ));
        }
        table.renumber(&numbers);
        Ok((table, names))
    }
}

fn label_of(object: &Value) -> Result<String> {
    let label = required(object, "label", "text and label")?;
    let is_single = matches!(label.kind(), ValueKind::String | ValueKind::Number | ValueKind::Bool);
    ensure!(is_single, "label is a {}, expected one name or number for each text", label.kind());
    let text = label.to_string();
    let text = text.trim();
    ensure!(!text.is_empty(), "label is empty");
    ensure!(!is_printed_list(text), "label is a list, expected one name or number for each text");
    ensure!(text.len() <= MOST_LABEL_BYTES, "label has more than {MOST_LABEL_BYTES} bytes");
    Ok(plain_name(text).to_owned())
}

/// A label has the same name in every format, though pandas writes 1 as 1.0 and true as True.
fn plain_name(label: &str) -> &str {
    let text = label.trim();
    let whole = text.split_once('.').filter(|(whole, rest)| {
        whole.parse::<i64>().is_ok() && !rest.is_empty() && rest.bytes().all(|digit| digit == b'0')
    });
    let truth = ["true", "false"].into_iter().find(|word| text.eq_ignore_ascii_case(word));
    whole.map(|(whole, _)| whole).or(truth).unwrap_or(text)
}

/// Whether the data has only classes of the model. Bare numbers could mean anything, so they fit only a model
/// whose classes have no names either.
fn fits(found: &[Label], names: &[String]) -> bool {
    let by_name = numbers_by_name(names);
    let are_nameless =
        names.iter().enumerate().all(|(number, name)| *name == format!("LABEL_{number}"));
    found.iter().all(|label| number_in(&by_name, &label.name).is_some())
        || are_nameless && found.len() == names.len() && numbers_among(names, found).is_ok()
}

/// Each class by its name, and also in lower case.
fn numbers_by_name(names: &[String]) -> BTreeMap<String, u32> {
    let plain = || names.iter().map(|name| plain_name(name).to_owned()).zip(0..);
    plain().map(|(name, number)| (name.to_lowercase(), number)).chain(plain()).collect()
}

fn number_in(by_name: &BTreeMap<String, u32>, label: &str) -> Option<u32> {
    by_name.get(label).or_else(|| by_name.get(&label.to_lowercase())).copied()
}

fn numbers_among(names: &[String], found: &[Label]) -> Result<Vec<u32>> {
    let by_name = numbers_by_name(names);
    // Among classes that are named by numbers, a number that is no name is a mistake.
    let takes_numbers = by_name.keys().all(|name| name.parse::<i64>().is_err());
    let number = |Label { name, place }: &Label| {
        let as_number =
            name.parse().ok().filter(|&number| takes_numbers && number < names.len() as u32);
        number_in(&by_name, name).or(as_number).with_context(|| {
            format!(
                "{place}: the label {} is none of the classes {}; only the data to train on can bring new ones, and not to an adapter",
                quoted(name),
                quoted(names)
            )
        })
    };
    found.iter().map(number).collect()
}

fn new_classes(found: &[Label], records: usize) -> Result<Vec<String>> {
    if let [only] = found {
        bail!("every record has the label {}, expected two or more classes", quoted(&only.name))
    }
    let mut by_letters = BTreeMap::new();
    for label in found {
        if let Some(first) = by_letters.insert(label.name.to_lowercase(), label) {
            bail!(
                "{}: the label {} differs only in its capitals from {} at {}; spell them alike",
                label.place,
                quoted(&label.name),
                quoted(&first.name),
                first.place
            )
        }
    }
    let number =
        |name: &str| name.replace(',', ".").parse::<f64>().ok().filter(|number| number.is_finite());
    let is_gap = |label: &&Label| GAPS.contains(&&*label.name.to_lowercase());
    let are_numbers = found.iter().all(|label| number(&label.name).is_some() || is_gap(&label));
    if let Some(Label { name, place }) = found.iter().find(is_gap).filter(|_| are_numbers) {
        bail!(
            "{place}: the label {name} marks a gap among numbers; remove such records, or give them a class"
        )
    }
    let is_fraction = |label: &&Label| are_numbers && label.name.parse::<i64>().is_err();
    if let Some(Label { name, place }) = found.iter().find(is_fraction) {
        bail!("{place}: the label {name} is no whole number, expected classes and not scores")
    }
    ensure!(
        found.len() <= (records / 2).max(20),
        "the {records} records have {} different labels, too many to be classes; check which column is the label",
        found.len()
    );
    let mut names: Vec<String> = found.iter().map(|label| label.name.clone()).collect();
    names.sort_by_cached_key(|name| {
        (name.parse::<i64>().ok().filter(|_| are_numbers), name.clone())
    });
    Ok(names)
}
