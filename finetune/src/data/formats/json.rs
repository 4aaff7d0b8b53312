//! JSON objects that follow one another, or are in an array.

use std::io::{self, BufRead, Read};

use anyhow::{Result, anyhow, bail, ensure};
use minijinja::Value;
use serde::Deserialize;

use super::limits::{MAX_RECORD_BYTES, require_record_fits};
use super::{BYTE_ORDER_MARK, Position, Records};

pub struct Json<R> {
    reader: R,
    /// The line that the reader has reached.
    line: usize,
    /// The line on which the latest record starts.
    record_line: usize,
    is_in_array: bool,
}

impl<R> Json<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, line: 1, record_line: 1, is_in_array: false }
    }
}

impl<R: Read> Read for Json<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(buffer)?;
        self.line += buffer[..len].iter().filter(|&&byte| byte == b'\n').count();
        Ok(len)
    }
}

impl<R: BufRead> Records for Json<R> {
    fn next(&mut self) -> Result<Option<Value>> {
        loop {
            self.record_line = self.line;
            let Some(&byte) = self.reader.fill_buf()?.first() else {
                ensure!(!self.is_in_array, "the file ends before the closing ] of its array");
                return Ok(None);
            };
            match byte {
                b'{' => {
                    let mut text = self.take(MAX_RECORD_BYTES as u64 + 1);
                    let record =
                        Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut text));
                    require_record_fits(MAX_RECORD_BYTES + 1 - text.limit() as usize)?;
                    return record.map(Some).map_err(explained);
                }
                b'[' if !self.is_in_array => self.is_in_array = true,
                b']' if self.is_in_array => self.is_in_array = false,
                // Files that were joined may each have brought a byte order mark.
                _ if byte == b','
                    || byte.is_ascii_whitespace()
                    || BYTE_ORDER_MARK.contains(&byte) => {}
                _ => bail!("it has {:?}, expected a JSON object", char::from(byte)),
            }
            self.read_exact(&mut [0])?;
        }
    }

    fn position(&self) -> Position {
        Position::Line(self.record_line)
    }
}

/// Whether a file that starts like this has records, whatever its name.
pub fn is_start_of_records(start: &[u8]) -> bool {
    let start = start.trim_ascii_start();
    let first = start.strip_prefix(b"[").unwrap_or(start).trim_ascii_start();
    let is_object =
        first.strip_prefix(b"{").is_some_and(|rest| rest.trim_ascii_start().starts_with(b"\""));
    is_object || has_lines_in_brackets(start)
}

/// Whether most lines are objects or lists of some sort. As prose, a damaged file of records would teach its syntax.
fn has_lines_in_brackets(start: &[u8]) -> bool {
    let lines =
        start.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    let is_record = |line: &&[u8]| {
        let line = line.strip_suffix(b",").unwrap_or(line);
        matches!(line, [b'{', .., b'}'] | [b'[', b'{' | b'[' | b'"', .., b']'])
            && line.iter().any(|byte| b"\"'".contains(byte))
    };
    2 * lines.clone().filter(is_record).count() >= lines.count().max(1)
}

/// serde_json counts lines from the start of the record, and reads on into the next one.
fn explained(error: serde_json::Error) -> anyhow::Error {
    let message = error.to_string();
    match message.split(" at line ").next().unwrap_or_default() {
        "invalid unicode code point" => anyhow!("it is not UTF-8 text; save the file as UTF-8"),
        problem => anyhow!("the record that starts here is not valid JSON: {problem}"),
    }
}
