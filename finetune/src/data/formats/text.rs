//! Plain text, a piece at a time.

use std::io::Read;

use anyhow::{Result, anyhow};

/// A tokenizer needs a hundred times the memory of its text.
const PIECE_BYTES: usize = 1 << 16;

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
