//! Splits CSV and TSV into rows of cells.

use std::io::BufRead;

use anyhow::{Context, Result, anyhow, ensure};
use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use super::limits::require_record_fits;

const UNCLOSED_QUOTE: &str = "a cell starts with a quote and does not end with one; put quotes around the whole cell, and double each quote within it";

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    /// Whether quotes enclose cells. Otherwise they are letters like any other.
    pub has_quoting: bool,
    /// The byte that counts as the end of a line.
    pub line_end: u8,
}

pub struct Rows<R> {
    text: R,
    parser: Reader,
    dialect: Dialect,
    /// The line that the parser has reached.
    line: usize,
    /// The line on which the latest row starts.
    pub row_line: usize,
}

#[derive(Default)]
pub struct Cell {
    /// As the file has it, without the delimiter.
    pub written: Vec<u8>,
    content: Vec<u8>,
}

impl<R: BufRead> Rows<R> {
    pub fn new(text: R, dialect: Dialect) -> Self {
        let parser =
            ReaderBuilder::new().delimiter(dialect.delimiter).quoting(dialect.has_quoting).build();
        Self { text, parser, dialect, line: 1, row_line: 1 }
    }

    pub fn next(&mut self) -> Result<Option<Vec<Cell>>> {
        self.skip_line_ends()?;
        self.row_line = self.line;
        let (mut cells, mut cell, mut size) = (Vec::new(), Cell::default(), 0);
        let mut content = [0; 1024];
        loop {
            let input = self.text.fill_buf()?;
            let (outcome, read, len) = self.parser.read_field(input, &mut content);
            cell.written.extend(&input[..read]);
            cell.content.extend(&content[..len]);
            self.consume(read)?;
            size += read;
            require_record_fits(size + cells.len() * size_of::<Cell>()).map_err(|error| {
                anyhow!("{error}; if it should be shorter, look for a quote that is not closed")
            })?;
            match outcome {
                ReadFieldResult::InputEmpty | ReadFieldResult::OutputFull => {}
                ReadFieldResult::End => return Ok(None),
                ReadFieldResult::Field { record_end } => {
                    // Only the end of the file ends a cell with no byte of its own.
                    cell.written.truncate(cell.written.len() - usize::from(read > 0));
                    cells.push(std::mem::take(&mut cell));
                    if record_end {
                        return Ok(Some(cells));
                    }
                }
            }
        }
    }

    /// The parser would skip them too, but as a part of the next cell.
    fn skip_line_ends(&mut self) -> Result<()> {
        while let Some(b'\r' | b'\n') = self.text.fill_buf()?.first() {
            self.consume(1)?;
        }
        Ok(())
    }

    fn consume(&mut self, len: usize) -> Result<()> {
        let bytes = &self.text.fill_buf()?[..len];
        self.line += bytes.iter().filter(|&&byte| byte == self.dialect.line_end).count();
        self.text.consume(len);
        Ok(())
    }
}

impl Cell {
    pub fn is_quoted(&self) -> bool {
        self.written != self.content
    }

    pub fn has_quote_within(&self) -> bool {
        self.content.contains(&b'"')
    }

    /// The parser forgives a quote that is never closed, and takes the rows after it for the rest of the cell.
    pub fn is_badly_quoted(&self) -> bool {
        let quoted = || {
            let parts: Vec<_> = self.content.split(|&byte| byte == b'"').collect();
            [b"\"", &parts.join(&b"\"\""[..])[..], b"\""].concat()
        };
        self.is_quoted() && self.written != quoted()
    }

    /// Its text, with the same line ends whichever system has saved it.
    pub fn into_text(self) -> Result<String> {
        ensure!(!self.is_badly_quoted(), UNCLOSED_QUOTE);
        let text = String::from_utf8(self.content).ok();
        let text = text.context("it is not UTF-8 text; save the file as UTF-8")?;
        Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
    }
}
