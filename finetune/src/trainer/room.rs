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
    /// The system removes them when the process ends, however that is.
    files: Vec<[File; 2]>,
}

impl Room {
    pub fn new(folder: &Path, sizes: [u64; 2]) -> Self {
        Self { folder: folder.to_owned(), sizes, files: Vec::new() }
    }

    /// Takes space until it has that of so many checkpoints. After an error it holds what it could get.
    pub fn hold(&mut self, checkpoints: usize) -> Result<()> {
        let (each, held) = (self.sizes.iter().sum::<u64>(), self.files.len());
        let free = fs4::available_space(&self.folder)?;
        let is_enough = free >= each * checkpoints.saturating_sub(held) as u64;
        let mut problem = (!is_enough).then(|| format!("only {} is free", DecimalBytes(free)));
        for _ in held..checkpoints {
            let files =
                [tempfile::tempfile_in(&self.folder)?, tempfile::tempfile_in(&self.folder)?];
            match files.iter().zip(self.sizes).try_for_each(|(file, size)| file.allocate(size)) {
                Err(error)
                    if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) =>
                {
                    problem.get_or_insert(error.to_string());
                    break;
                }
                // Not every file system can set space aside.
                _ => self.files.push(files),
            }
        }
        let Some(problem) = problem else { return Ok(()) };
        bail!(
            "{} needs disk space for {checkpoints} × {}, since a new checkpoint is written before an older one is removed: {problem}; free some space, or pick another folder",
            self.folder.display(),
            DecimalBytes(each)
        )
    }

    pub fn release_one(&mut self) {
        self.files.pop();
    }
}
