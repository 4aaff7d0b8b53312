//! Downloads one file, going on from where an earlier attempt stopped.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use candle_core::{Error, Result};
use indicatif::{ProgressBar, ProgressStyle};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::has_size;
use super::failure::{Failure, Kind, Outcome, Wanted, header, plain};
use super::http::{ATTEMPTS, Client};
use super::tree::{Commit, ListedFile};
use crate::pretrained::files::{about, sync};

const BUFFER_BYTES: usize = 1 << 16;
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

/// Fills `partial` with the file, and checks its size and its hash.
pub(super) fn download(
    client: &Client,
    commit: &Commit,
    file: &ListedFile,
    partial: &Path,
) -> Result<()> {
    let output = File::options().read(true).write(true).create(true).truncate(false).open(partial);
    let output = output.map_err(|error| about(partial, error))?;
    // It draws on stderr, and only if that is a terminal.
    let bar = match client.settings.shows_progress {
        true => ProgressBar::new(file.size),
        false => ProgressBar::hidden(),
    };
    bar.set_style(ProgressStyle::with_template(BAR).map_err(Error::msg)?);
    let bar = bar.with_message(plain(file.path));
    let outcome = Transfer { client, commit, file, output, bar }.run();
    if outcome.is_err() && has_size(partial, 0) {
        let _ = fs::remove_file(partial);
    }
    outcome.map_err(|failure| Error::msg(failure.message))
}

struct Transfer<'a> {
    client: &'a Client<'a>,
    commit: &'a Commit,
    file: &'a ListedFile<'a>,
    output: File,
    bar: ProgressBar,
}

impl Transfer<'_> {
    fn run(&mut self) -> Outcome<()> {
        let (client, mut furthest) = (self.client, self.len()?);
        loop {
            match client.retry(ATTEMPTS, || self.attempt()) {
                // A large file on a poor connection gets new attempts for as long as it advances.
                Err(Failure { kind: Kind::Passing(_), .. }) if self.len()? > furthest => {
                    furthest = self.len()?;
                }
                outcome => return outcome,
            }
        }
    }

    fn attempt(&mut self) -> Outcome<()> {
        let start = self.len()?;
        if start < self.file.size {
            self.receive(start)?;
        }
        let hash = self.hash()?;
        if hash == self.file.hash {
            // Or a power cut could leave the blob's name without its bytes.
            return Ok(sync(&self.output)?);
        }
        self.output.set_len(0)?;
        let message = format!("its hash is {hash}, expected {}", self.file.hash);
        // The fault may lie in the bytes of an earlier attempt.
        Err(if start > 0 { Failure::passing(message) } else { Failure::lasting(message) })
    }

    fn receive(&mut self, start: u64) -> Outcome<()> {
        let size = self.file.size;
        let response = self.client.file(self.commit, self.file.path, start)?;
        let mut position = if response.status() == 206 { start } else { 0 };
        let length = header(&response, "content-length").and_then(|text| text.parse::<u64>().ok());
        if let Some(length) = length.filter(|&length| length != size - position) {
            if position > 0 {
                // The server may only be bad at ranges.
                self.output.set_len(0)?;
            }
            let message = format!("the server sends {length} bytes, expected {}", size - position);
            return Err(Failure::passing(message));
        }
        // Not appended: where locks do not work, two processes then write the same bytes to one place.
        self.output.seek(SeekFrom::Start(position))?;
        self.bar.set_position(position);
        self.bar.reset_eta();
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; BUFFER_BYTES]);
        while position < size {
            let wanted = (size - position).min(BUFFER_BYTES as u64) as usize;
            let count = body.read(&mut buffer[..wanted]);
            let count = count.map_err(|error| Failure::of_transport(error.into(), Wanted::File))?;
            if count == 0 {
                return Err(Failure::passing(format!(
                    "it ends after {position} bytes, expected {size}"
                )));
            }
            self.output.write_all(&buffer[..count])?;
            position += count as u64;
            self.bar.set_position(position);
        }
        Ok(())
    }

    /// Of what is on disk, whoever wrote it.
    fn hash(&mut self) -> Outcome<String> {
        let mut hash =
            Context::new(if self.file.is_in_lfs { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY });
        if !self.file.is_in_lfs {
            hash.update(format!("blob {}\0", self.file.size).as_bytes());
        }
        self.output.rewind()?;
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = self.output.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }

    fn len(&self) -> Outcome<u64> {
        Ok(self.output.metadata()?.len())
    }
}
