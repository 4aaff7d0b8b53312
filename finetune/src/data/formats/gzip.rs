//! Checks a gzip file before it is read.

use std::fs::File;
use std::io::{self, Read, Seek};

use anyhow::{Context, Result};
use flate2::read::MultiGzDecoder;

use super::limits::require_in_proportion;

/// Text packs to a fifth, and chats that repeat a long prompt to a fiftieth.
const MOST_TIMES: u64 = 200;

/// Unpacks the file once, and keeps nothing.
pub fn check(file: File) -> Result<()> {
    let (mut decoder, mut unpacked) = (MultiGzDecoder::new(file), 0);
    loop {
        let more = io::copy(&mut decoder.by_ref().take(1 << 20), &mut io::sink())
            .context("the gzip file is damaged or cut short")?;
        if more == 0 {
            return Ok(());
        }
        unpacked += more;
        require_in_proportion(unpacked, decoder.get_mut().stream_position()?, MOST_TIMES)?;
    }
}
