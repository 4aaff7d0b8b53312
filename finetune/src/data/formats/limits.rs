//! How large a record may be, and how far a file may unpack.

use anyhow::{Result, ensure};

/// A record is held in memory whole.
pub const MAX_RECORD_BYTES: usize = 64 << 20;
/// What any file may unpack to, however small it is.
const FREE_BYTES: u64 = 64 << 20;

pub fn require_record_fits(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_RECORD_BYTES, "the record has more than 64 MiB, which is the limit");
    Ok(())
}

pub fn require_in_proportion(unpacked: u64, packed: u64, most_times: u64) -> Result<()> {
    ensure!(
        unpacked <= FREE_BYTES.saturating_add(packed.saturating_mul(most_times)),
        "it unpacks to more than 64 MiB plus {most_times} times its size, which is the limit; if the file is sound, decompress it first"
    );
    Ok(())
}
