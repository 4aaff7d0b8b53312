//! Records of a text and its label.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::fields::{is_printed_list, keys_of, required, required_text};
use super::refusal::refused;
use super::table::Parsed;
use super::template::on_large_stack;
use super::{Files, Findings, Table, TextTokenizer};
use crate::quoted;

const MOST_CLASSES: usize = 10_000;
const MOST_LISTED: usize = 20;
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
    /// A record with any other label is refused. A label may also be the number of its class.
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
        let names = match classes {
            Classes::Fixed(names) => names.to_vec(),
            Classes::Found { of_model } => find_classes(files, of_model, skips_refused)?,
        };
        let (numbering, mut renamed) = (Numbering::new(&names), Vec::new());
        let mut table = Self::read(files, skips_refused, |object, findings| {
            let (text, name) = text_and_label(object).map_err(refused)?;
            let label = numbering.number_of(&name).map_err(refused)?;
            let class = &names[label as usize];
            if name != plain_name(class) && renamed.len() < MOST_LISTED {
                let note = format!("{} as {}", quoted(&name), quoted(class));
                renamed.extend((!renamed.contains(&note)).then_some(note));
            }
            let (tokens, is_cut) = tokenizer.marked(&text)?;
            let others = keys_of(object).into_iter().filter(|key| key != "text" && key != "label");
            findings.ignored_keys.extend(others);
            Ok(Parsed { texts: vec![tokens], label, is_cut, format: "texts with labels" })
        })?;
        if !renamed.is_empty() {
            let note =
                format!("these labels are read as classes of other names: {}", renamed.join(", "));
            table.findings.notes.push(note);
        }
        Ok((table, names))
    }
}

/// Reads the labels before any text is tokenized, so that a record whose label is no class can then be refused.
fn find_classes(
    files: &Files,
    of_model: Option<&[String]>,
    skips_refused: bool,
) -> Result<Vec<String>> {
    let (mut found, records) = on_large_stack(|| labels_in(files, skips_refused))?;
    if found.iter().all(|label| is_number(&label.name) || is_gap(&label.name)) {
        found.retain(|label| !is_gap(&label.name));
    }
    if let Some(names) = of_model.filter(|names| fits(&found, names)) {
        return Ok(names.to_vec());
    }
    match files.declared_classes()? {
        Some(names) if (2..=MOST_CLASSES).contains(&names.len()) => Ok(names),
        _ => new_classes(&found, records),
    }
}

/// The different labels, and how many records have one.
fn labels_in(files: &Files, skips_refused: bool) -> Result<(Vec<Label>, usize)> {
    let (mut found, mut seen, mut records) = (Vec::new(), BTreeSet::new(), 0);
    files.each_record(|place, object| {
        let name = match text_and_label(object) {
            Ok((_, name)) => name,
            // The second reading counts it.
            Err(error) => {
                return Findings::default().tolerate(skips_refused, place, Err(refused(error)));
            }
        };
        records += 1;
        if seen.insert(name.clone()) {
            found.push(Label { name, place: place.to_string() });
        }
        ensure!(found.len() <= MOST_CLASSES, "there are more than {MOST_CLASSES} different labels");
        Ok(())
    })?;
    Ok((found, records))
}

fn text_and_label(object: &Value) -> Result<(String, String)> {
    Ok((required_text(object, "text", "text and label")?, label_of(object)?))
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
    let numbering = Numbering::new(names);
    let are_nameless =
        names.iter().enumerate().all(|(number, name)| *name == format!("LABEL_{number}"));
    found.iter().all(|label| numbering.by_name(&label.name).is_some())
        || are_nameless
            && found.len() == names.len()
            && found.iter().all(|label| numbering.number_of(&label.name).is_ok())
}

/// Finds the class of a label.
struct Numbering<'a> {
    names: &'a [String],
    /// Each class by its name, and also in lower case.
    numbers: BTreeMap<String, u32>,
    /// Among classes that are named by numbers, a number that is no name is a mistake.
    takes_numbers: bool,
}

impl<'a> Numbering<'a> {
    fn new(names: &'a [String]) -> Self {
        let plain = || names.iter().map(|name| plain_name(name).to_owned()).zip(0..);
        let lower_case = plain().map(|(name, number)| (name.to_lowercase(), number));
        let takes_numbers = plain().all(|(name, _)| name.parse::<i64>().is_err());
        Self { names, numbers: lower_case.chain(plain()).collect(), takes_numbers }
    }

    fn by_name(&self, label: &str) -> Option<u32> {
        self.numbers.get(label).or_else(|| self.numbers.get(&label.to_lowercase())).copied()
    }

    fn number_of(&self, label: &str) -> Result<u32> {
        let is_class = |number: &u32| self.takes_numbers && (*number as usize) < self.names.len();
        match self.by_name(label).or(label.parse().ok().filter(is_class)) {
            Some(number) => Ok(number),
            None if is_gap(label) => bail!(
                "the label {label} is a missing value; remove such records, or give them a class"
            ),
            None => bail!(
                "the label {} is not one of the classes {}; only training data can add a class, and an existing adapter takes no new ones",
                quoted(label),
                quoted(self.names)
            ),
        }
    }
}

fn is_gap(label: &str) -> bool {
    GAPS.contains(&&*label.to_lowercase())
}

fn is_number(label: &str) -> bool {
    label.replace(',', ".").parse().is_ok_and(f64::is_finite)
}

fn new_classes(found: &[Label], records: usize) -> Result<Vec<String>> {
    if let [only] = found {
        bail!("every record has the label {}, expected two or more classes", quoted(&only.name))
    }
    let mut by_letters = BTreeMap::new();
    for label in found {
        if let Some(first) = by_letters.insert(label.name.to_lowercase(), label) {
            bail!(
                "{}: the label {} differs only in letter case from {} at {}; spell them alike",
                label.place,
                quoted(&label.name),
                quoted(&first.name),
                first.place
            )
        }
    }
    let are_numbers = found.iter().all(|label| is_number(&label.name));
    let is_fraction = |label: &&Label| are_numbers && label.name.parse::<i64>().is_err();
    if let Some(Label { name, place }) = found.iter().find(is_fraction) {
        bail!(
            "{place}: the label {name} is not an integer; labels must be classes, since regression is not supported"
        )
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
