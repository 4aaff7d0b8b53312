//! The rows of a Parquet file, as records.

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result, anyhow};
use minijinja::Value;
use parquet::basic::ConvertedType;
use parquet::file::metadata::FileMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;

use super::panics::caught;
use super::{Position, Records};

/// How many rows are decoded at once. They keep their pages in memory, which may hold images.
const BATCH_ROWS: usize = 16;

pub struct Parquet {
    rows: RowIter<'static>,
    row: usize,
    /// The names that the numbers of a column stand for.
    classes: BTreeMap<String, Vec<String>>,
}

impl Parquet {
    pub fn new(file: File) -> Result<Self> {
        unless_damaged(|| -> Result<_> {
            let reader = SerializedFileReader::new(file)?;
            let metadata = reader.metadata().file_metadata();
            let classes = classes_in(metadata).unwrap_or_default();
            let mut columns = metadata.schema().get_fields().to_vec();
            columns.retain(|column| !has_intervals(column));
            let schema = Type::group_type_builder(metadata.schema().name()).with_fields(columns);
            let schema = schema.build()?;
            let rows = RowIter::from_file_into(Box::new(reader)).project(Some(schema))?;
            Ok(Self { rows: rows.with_batch_size(BATCH_ROWS), row: 0, classes })
        })
    }

    fn cell(&self, column: &str, field: &Field) -> Result<Value> {
        let value = value_of(field);
        let (Some(names), Some(number)) = (self.classes.get(column), value.as_i64()) else {
            return Ok(value);
        };
        // The test sets of `datasets` have -1 for a label that is kept secret.
        let Ok(number) = usize::try_from(number) else { return Ok(().into()) };
        let name = names.get(number).with_context(|| {
            format!("{column} is {number}, but the file names only {} classes", names.len())
        })?;
        Ok(name.as_str().into())
    }
}

impl Records for Parquet {
    fn classes_of(&self, column: &str) -> Option<&[String]> {
        self.classes.get(column).map(Vec::as_slice)
    }

    fn next(&mut self) -> Result<Option<Value>> {
        self.row += 1;
        let Some(row) = unless_damaged(|| self.rows.next().transpose())? else { return Ok(None) };
        let cells =
            row.get_column_iter().map(|(name, field)| Ok((name.as_str(), self.cell(name, field)?)));
        Ok(Some(Value::from_pairs(cells.collect::<Result<Vec<_>>>()?)))
    }

    fn position(&self) -> Position {
        Position::Row(self.row)
    }
}

/// Makes a call into the `parquet` crate, which panics on some damaged files, and may quote a whole cell.
pub fn unless_damaged<T, E: Into<anyhow::Error>>(call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    caught(call).map_err(|error| {
        anyhow!("the Parquet file is damaged or cut short: {:.200}", error.to_string())
    })
}

/// The one type that the crate cannot read.
fn has_intervals(column: &Type) -> bool {
    column.get_basic_info().converted_type() == ConvertedType::INTERVAL
        || column.is_group() && column.get_fields().iter().any(|field| has_intervals(field))
}

/// The names of each `ClassLabel` column, as Hugging Face's `datasets` stores them.
fn classes_in(metadata: &FileMetaData) -> Option<BTreeMap<String, Vec<String>>> {
    let entry = metadata.key_value_metadata()?.iter().find(|entry| entry.key == "huggingface")?;
    let description: serde_json::Value = serde_json::from_str(entry.value.as_ref()?).ok()?;
    let features = description["info"]["features"].as_object()?;
    let labels = features.iter().filter(|(_, feature)| feature["_type"] == "ClassLabel");
    let names = labels.filter_map(|(column, feature)| {
        Some((column.clone(), serde_json::from_value(feature["names"].clone()).ok()?))
    });
    Some(names.collect())
}

fn value_of(field: &Field) -> Value {
    // pandas has NaN for a missing number.
    let float = |number: f64| if number.is_nan() { ().into() } else { number.into() };
    match field {
        Field::Null => ().into(),
        Field::Bool(value) => (*value).into(),
        Field::Byte(number) => (*number).into(),
        Field::Short(number) => (*number).into(),
        Field::Int(number) => (*number).into(),
        Field::Long(number) => (*number).into(),
        Field::UByte(number) => (*number).into(),
        Field::UShort(number) => (*number).into(),
        Field::UInt(number) => (*number).into(),
        Field::ULong(number) => (*number).into(),
        Field::Float16(number) => float(number.to_f64()),
        Field::Float(number) => float(f64::from(*number)),
        Field::Double(number) => float(*number),
        Field::Str(text) => text.as_str().into(),
        Field::ListInternal(list) => Vec::from_iter(list.elements().iter().map(value_of)).into(),
        Field::MapInternal(map) => Value::from_pairs(
            map.entries().iter().map(|(key, value)| (value_of(key), value_of(value))),
        ),
        // A struct has the keys of every row, with null for those that this row never had.
        Field::Group(row) => {
            let given = row.get_column_iter().filter(|(_, field)| !matches!(field, Field::Null));
            Value::from_pairs(given.map(|(name, field)| (name.as_str(), value_of(field))))
        }
        // Binary data, dates, times and decimals have no one spelling. As bytes that are not UTF-8,
        // they are refused if they are used.
        _ => Value::from_bytes(vec![0xff]),
    }
}
