//! CSV and TSV as spreadsheets save them: a header, and a record in each row after it.

use std::collections::BTreeSet;
use std::io::BufRead;

use anyhow::{Result, ensure};
use minijinja::Value;

use super::cells::{Cell, Dialect, Rows};
use super::columns::KEYS;
use super::{Position, Records};
use crate::quoted;

const DELIMITERS: [u8; 4] = *b"|,;\t";

pub struct Csv<R> {
    rows: Rows<R>,
    header: Option<Header>,
}

struct Header {
    /// Empty for a column that has none.
    names: Vec<String>,
    line: usize,
    is_spaced: bool,
}

impl<R: BufRead> Csv<R> {
    pub fn new(text: R, dialect: Dialect) -> Self {
        Self { rows: Rows::new(text, dialect), header: None }
    }
}

impl<R: BufRead> Records for Csv<R> {
    fn next(&mut self) -> Result<Option<Value>> {
        while let Some(row) = self.rows.next()? {
            let cells = row.into_iter().map(Cell::into_text).collect::<Result<Vec<_>>>()?;
            if cells.iter().all(|cell| cell.trim().is_empty()) {
                continue;
            }
            match &self.header {
                None if is_excels_hint(cells[0].as_bytes()) => {}
                None => self.header = Some(Header::new(&cells, self.rows.row_line)?),
                // Files that were joined have each brought their header.
                Some(header) if header.is_repeated_by(&cells) => {}
                Some(header) => return header.record(cells).map(Some),
            }
        }
        Ok(None)
    }

    fn position(&self) -> Position {
        Position::Line(self.rows.row_line)
    }
}

impl Header {
    fn new(cells: &[String], line: usize) -> Result<Self> {
        let names: Vec<_> = cells.iter().map(|cell| name_in(cell)).collect();
        let mut seen = BTreeSet::new();
        for name in names.iter().filter(|name| !name.is_empty()) {
            ensure!(
                seen.insert(name),
                "the header has two columns named {}; rename one",
                quoted(name)
            );
        }
        Ok(Self { names, line, is_spaced: is_spaced(cells) })
    }

    fn is_repeated_by(&self, cells: &[String]) -> bool {
        // With one column, the row may be a text of that one word.
        cells.len() > 1
            && cells.iter().map(|cell| name_in(cell)).eq(self.names.iter().map(String::as_str))
    }

    fn record(&self, cells: Vec<String>) -> Result<Value> {
        let Self { names, line, .. } = self;
        // A completion may well start with a space, so spaces are never dropped.
        ensure!(
            !(self.is_spaced && is_spaced(&cells)),
            "the row and the header have a space after each delimiter, which would be learnt; remove those spaces, or only the header's if the texts do start with one"
        );
        let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let header = || format!("the header on line {line} names {}", quoted(&names[..named]));
        ensure!(
            cells.len() >= named,
            "the row has only {} of {named} cells, where {}. A cell with a line break needs quotes around it, and the file must have no notes among its rows",
            cells.len(),
            header()
        );
        let mut pairs = Vec::new();
        for (at, cell) in cells.into_iter().enumerate() {
            match names.get(at).filter(|name| !name.is_empty()) {
                Some(name) if cell.is_empty() => pairs.push((name.as_str(), Value::from(()))),
                Some(name) => pairs.push((name.as_str(), cell.into())),
                // pandas and R number the rows in a first column with no name.
                None => ensure!(
                    at == 0 || cell.trim().is_empty(),
                    "cell {} of the row has no column, since {}. The header must be the first row, with no title above it, and a cell that holds the delimiter needs quotes around it",
                    at + 1,
                    header()
                ),
            }
        }
        Ok(Value::from_pairs(pairs))
    }
}

/// Whether a space follows each delimiter, as when a row is typed by hand.
fn is_spaced(cells: &[String]) -> bool {
    cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' '))
}

fn name_in(cell: &str) -> String {
    cell.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}').to_lowercase()
}

/// Excel takes the delimiter from a first line such as `sep=;`.
fn is_excels_hint(line: &[u8]) -> bool {
    line.starts_with(b"sep=") && line.len() <= 5
}

fn first_line(start: &[u8]) -> &[u8] {
    let mut lines = start.split(|byte| b"\r\n".contains(byte));
    lines.find(|line| !line.trim_ascii().is_empty()).unwrap_or_default()
}

/// Whether the first line names two of our keys. A pipe has no extension, and Excel saves TSV as .txt.
pub fn is_start_of_table(start: &[u8]) -> bool {
    let line = String::from_utf8_lossy(first_line(start));
    let names = line.split(DELIMITERS.map(char::from)).map(|cell| name_in(cell.trim_matches('"')));
    names.filter(|name| KEYS.contains(&name.as_str())).count() >= 2
}

/// `text` is the whole of the file that begins with `start`.
pub fn dialect_of(start: &[u8], usual_delimiter: u8, text: impl BufRead) -> Dialect {
    let delimiter = match first_line(start) {
        line @ [.., delimiter] if is_excels_hint(line) => *delimiter,
        header => commonest_delimiter(header, usual_delimiter),
    };
    let line_end = if start.contains(&b'\r') && !start.contains(&b'\n') { b'\r' } else { b'\n' };
    let dialect = Dialect { delimiter, has_quoting: true, line_end };
    Dialect { has_quoting: delimiter != b'\t' || has_quoting(Rows::new(text, dialect)), ..dialect }
}

/// The usual one wins a tie.
fn commonest_delimiter(header: &[u8], usual: u8) -> u8 {
    let outside_quotes = || header.split(|&byte| byte == b'"').step_by(2).flatten();
    let count = |delimiter: &u8| outside_quotes().filter(|&byte| byte == delimiter).count();
    DELIMITERS.into_iter().chain([usual]).max_by_key(count).unwrap_or(usual)
}

/// Spreadsheets and pandas quote the cells of TSV as those of CSV, while files such as GLUE's have bare quotes.
/// The first cell that only one of the two could have written decides.
fn has_quoting(mut rows: Rows<impl BufRead>) -> bool {
    loop {
        let row = match rows.next() {
            Ok(Some(row)) if is_several_rows(&row) => return false,
            Ok(Some(row)) => row,
            Ok(None) => return true,
            // A bare quote has swallowed the file. Any other fault shows again when the file is read.
            Err(_) => return false,
        };
        if let Some(cell) =
            row.iter().find(|cell| cell.has_quote_within() || cell.is_badly_quoted())
        {
            return cell.is_quoted() && !cell.is_badly_quoted();
        }
    }
}

/// Whether a row spans lines that each have as many cells as it has. Two bare quotes have then joined whole rows.
fn is_several_rows(row: &[Cell]) -> bool {
    let written = Vec::from_iter(row.iter().map(|cell| &cell.written[..])).join(&b'\t');
    let is_row = |line: &[u8]| line.split(|&byte| byte == b'\t').count() == row.len();
    row.len() > 1 && written.contains(&b'\n') && written.split(|&byte| byte == b'\n').all(is_row)
}
