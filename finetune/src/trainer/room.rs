//! Holds the disk space that a run's checkpoints will need, so that nothing else takes it meanwhile.

use std::fs::File;
use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use fs4::FileExt;
use indicatif::DecimalBytes;

pub(super) struct Room {
    folder: PathBuf,
    /// The bytes of a checkpoint's model, and of its optimizer.
    sizes: [u64; 2],
    /// They have no names, so they vanish with the process.
    files: Vec<File>,
}

impl Room {
    pub fn new(folder: &Path, sizes: [u64; 2]) -> Self {
        Self { folder: folder.to_owned(), sizes, files: Vec::new() }
    }

    /// Takes the space of so many checkpoints. After an error it holds what it could get.
    pub fn hold(&mut self, checkpoints: usize) -> Result<()> {
        self.release();
        let (each, free) = (self.sizes.iter().sum::<u64>(), fs4::available_space(&self.folder)?);
        let mut problem = (free < each * checkpoints as u64)
            .then(|| format!("only {} are free", DecimalBytes(free)));
        for size in self.sizes.repeat(checkpoints) {
            let file = tempfile::tempfile_in(&self.folder)?;
            match file.allocate(size) {
                Err(error)
                    if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) =>
                {
                    problem.get_or_insert(error.to_string());
                    break;
                }
                // Not every file system can set space aside.
                _ => self.files.push(file),
            }
        }
        let Some(problem) = problem else { return Ok(()) };
        bail!(
            "{} needs disk space for {checkpoints} checkpoints of {} at once (the last, the best and the next), but {problem}",
            self.folder.display(),
            DecimalBytes(each)
        )
    }

    pub fn release(&mut self) {
        self.files.clear();
    }
}
