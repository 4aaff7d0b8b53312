//! Tells the format of a file, and reads it as records or as plain text.

mod cells;
mod columns;
mod csv;
mod folders;
mod gzip;
mod json;
mod limits;
mod panics;
mod parquet;
mod parquet_size;
mod text;

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Result, ensure};
pub(super) use columns::{Columns, names_in};
use flate2::read::MultiGzDecoder;
pub(super) use folders::files_in;
use minijinja::Value;
pub(super) use text::each_piece;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// How much of a file is looked at to tell its format.
const START_BYTES: u64 = 1 << 16;
const JSON_EXTENSIONS: [&str; 3] = ["json", "jsonl", "ndjson"];
const CSV_EXTENSIONS: [&str; 3] = ["csv", "tsv", "tab"];
const PARQUET_EXTENSIONS: [&str; 2] = ["parquet", "pq"];

pub(super) enum Contents {
    Text(Box<dyn BufRead>),
    Records(Box<dyn Records>),
}

/// A file that is read a record at a time.
pub(super) trait Records {
    /// The next record, as a map.
    fn next(&mut self) -> Result<Option<Value>>;

    /// Where the latest record starts, or the one that could not be read.
    fn position(&self) -> Position;

    /// The names of a column's classes, in the order of their numbers, if the file has them.
    fn classes_of(&self, _column: &str) -> Option<&[String]> {
        None
    }
}

/// Both count from 1.
#[derive(Clone, Copy, Debug)]
pub(super) enum Position {
    Line(usize),
    Row(usize),
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Line(number) => write!(formatter, "line {number}"),
            Self::Row(number) => write!(formatter, "row {number}"),
        }
    }
}

/// What a file's first bytes say that it is.
enum Packing {
    Parquet,
    Gzip,
    None,
}

/// Refuses a file that is damaged or unpacks past the limits. That takes far less time than tokenizing up to the fault.
pub(super) fn check(path: &Path) -> Result<()> {
    match packing_of(path)? {
        Packing::Parquet => parquet_size::check(File::open(path)?),
        Packing::Gzip => gzip::check(File::open(path)?),
        Packing::None => Ok(()),
    }
}

/// `name` is what the user calls the file at `path`.
pub(super) fn open(path: &Path, name: &Path) -> Result<Contents> {
    if let Packing::Parquet = packing_of(path)? {
        return Ok(Contents::Records(Box::new(parquet::Parquet::new(File::open(path)?)?)));
    }
    let extension = extension(name);
    let is_named = |names: &[&str]| names.contains(&extension.as_str());
    ensure!(
        !is_named(&PARQUET_EXTENSIONS),
        "it does not start as a Parquet file does; it may be compressed, a Git LFS pointer, or a failed download"
    );
    ensure!(
        !is_named(&["xlsx", "xls", "ods", "numbers"]),
        "it is a spreadsheet; save it as CSV in UTF-8"
    );
    ensure!(
        !is_named(&["arrow", "feather"]),
        "it is an Arrow file; save it as Parquet, as Dataset.to_parquet does"
    );
    ensure!(
        !is_named(&["zip", "tar", "tgz", "zst", "bz2", "xz", "7z"]),
        "it is an archive, and only single gzipped files are supported; unpack it first"
    );
    let (start, text) = unpacked(path)?;
    ensure!(
        !start.contains(&0),
        "it has NUL characters, so it is UTF-16 or no text at all; save it as UTF-8"
    );
    ensure!(
        !start.starts_with(b"version https://git-lfs.github.com/"),
        "it is a Git LFS pointer; `git lfs pull` fetches the data"
    );
    let is_json = is_named(&JSON_EXTENSIONS) || json::is_start_of_records(&start);
    Ok(if is_named(&CSV_EXTENSIONS) || !is_json && csv::is_start_of_table(&start) {
        let usual_delimiter = if extension == "csv" { b',' } else { b'\t' };
        let dialect = csv::dialect_of(&start, usual_delimiter, unpacked(path)?.1);
        Contents::Records(Box::new(csv::Csv::new(text, dialect)))
    } else if is_json {
        Contents::Records(Box::new(json::Json::new(text)))
    } else {
        Contents::Text(text)
    })
}

fn packing_of(path: &Path) -> Result<Packing> {
    let mut start = Vec::new();
    File::open(path)?.take(START_BYTES).read_to_end(&mut start)?;
    Ok(match start[..] {
        // A text may start with these letters too, but has no zero bytes.
        [b'P', b'A', b'R', b'1', ..] if start.contains(&0) => Packing::Parquet,
        [0x1f, 0x8b, ..] => Packing::Gzip,
        _ => Packing::None,
    })
}

/// The start of a file's text, and all of that text, without a byte order mark.
fn unpacked(path: &Path) -> Result<(Vec<u8>, Box<dyn BufRead>)> {
    let mut rest: Box<dyn Read> = match packing_of(path)? {
        Packing::Gzip => Box::new(MultiGzDecoder::new(File::open(path)?)),
        _ => Box::new(File::open(path)?),
    };
    let mut start = Vec::new();
    rest.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    let start = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start).to_vec();
    Ok((start.clone(), Box::new(BufReader::new(Cursor::new(start).chain(rest)))))
}

/// A name's extension in lower case, or the one before it if that is gzip's.
fn extension(name: &Path) -> String {
    let name = name.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = name.strip_suffix(".gz").or(name.strip_suffix(".gzip")).unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}
