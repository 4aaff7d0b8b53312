//! Reads a file a piece at a time: as JSON records, or as plain text.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::Value;
use serde::Deserialize;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// A tokenizer needs a hundred times the memory of its text.
const PIECE_BYTES: usize = 1 << 16;

/// A file that counts the lines that have been read.
pub struct Source {
    reader: BufReader<File>,
    line: usize,
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(buffer)?;
        self.line += buffer[..len].iter().filter(|&&byte| byte == b'\n').count();
        Ok(len)
    }
}

impl Source {
    /// Also says whether the file has records: by its name, or because it looks like JSON.
    pub fn open(path: &Path) -> Result<(Self, bool)> {
        ensure!(!path.is_dir(), "it is a folder, expected a file of plain text or JSON Lines");
        let mut reader = BufReader::with_capacity(PIECE_BYTES, File::open(path)?);
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let is_named = |names: &[&str]| names.iter().any(|name| extension == *name);
        ensure!(
            !is_named(&["csv", "tsv", "parquet", "arrow", "xlsx", "gz", "zip"]),
            "it is a table or an archive, expected plain text or JSON Lines"
        );
        if reader.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
            reader.consume(BYTE_ORDER_MARK.len());
        }
        let start = reader.fill_buf()?.trim_ascii_start();
        ensure!(
            !start.contains(&0),
            "it has zero bytes, so it is not UTF-8 text; save it as UTF-8"
        );
        let first = start.strip_prefix(b"[").unwrap_or(start).trim_ascii_start();
        let is_object =
            first.strip_prefix(b"{").is_some_and(|rest| rest.trim_ascii_start().starts_with(b"\""));
        let has_records =
            is_object || has_lines_in_brackets(start) || is_named(&["json", "jsonl", "ndjson"]);
        Ok((Self { reader, line: 1 }, has_records))
    }

    /// Calls `take` with each object and its line, whether they follow one another or are in an array.
    pub fn each_record(mut self, mut take: impl FnMut(usize, Value) -> Result<()>) -> Result<()> {
        let mut is_in_array = false;
        while let Some(&byte) = self.reader.fill_buf()?.first() {
            let line = self.line;
            if byte == b'{' {
                let record =
                    Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut self));
                record
                    .map_err(explained)
                    .and_then(|record| take(line, record))
                    .with_context(|| format!("line {line}"))?;
                continue;
            }
            match byte {
                b'[' if !is_in_array => is_in_array = true,
                b']' if is_in_array => is_in_array = false,
                // Files that were joined may each have brought a byte order mark.
                _ if byte == b','
                    || byte.is_ascii_whitespace()
                    || BYTE_ORDER_MARK.contains(&byte) => {}
                _ => bail!("line {line}: it has {:?}, expected a JSON object", char::from(byte)),
            }
            self.read_exact(&mut [0])?;
        }
        ensure!(!is_in_array, "line {}: the file ends within its array", self.line);
        Ok(())
    }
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

/// Calls `take` with pieces of the text. Where it can, each starts with the space before a word, as a token does.
pub fn each_piece(mut text: impl Read, mut take: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let (mut bytes, mut line) = (Vec::new(), 1);
    let lines_in = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count();
    loop {
        let is_last = text.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut bytes)? < PIECE_BYTES;
        let is_gap = |around: &[u8]| {
            around[1] == b' ' && !around[0].is_ascii_whitespace() && around[2].is_ascii_alphabetic()
        };
        let starts_character = |pair: &[u8]| pair[0] != b'\r' && pair[1] & 0xc0 != 0x80;
        let cut = bytes
            .windows(3)
            .rposition(is_gap)
            .or_else(|| bytes.windows(2).rposition(starts_character));
        let end = cut.filter(|_| !is_last).map_or(bytes.len(), |before| before + 1);
        let piece = str::from_utf8(&bytes[..end]).map_err(|error| {
            let line = line + lines_in(&bytes[..error.valid_up_to()]);
            anyhow!("line {line}: it is not UTF-8 text; save the file as UTF-8")
        })?;
        take(piece)?;
        if is_last {
            return Ok(());
        }
        line += lines_in(&bytes[..end]);
        bytes.drain(..end);
    }
}
