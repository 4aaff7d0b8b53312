//! Keeps a second run out of a folder.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

const LOCK_FILE: &str = ".candle-finetune.lock";

/// The system releases it when the process ends, however that is.
pub(super) struct Lock {
    /// `None` only while it is dropped.
    file: Option<File>,
    folder: PathBuf,
    has_made_folder: bool,
}

impl Lock {
    pub fn take(folder: &Path) -> Result<Self> {
        let has_made_folder = !folder.exists();
        let open = || {
            fs::create_dir_all(folder)?;
            // Windows cannot lock a file that is open only for appending.
            File::options().read(true).append(true).create(true).open(folder.join(LOCK_FILE))
        };
        let file = open().with_context(|| format!("cannot write to {}", folder.display()))?;
        // Some network file systems have no locks, and a run must still be possible there.
        let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        // A file with something in it was removed by its last holder after this process had opened it.
        if is_held || file.metadata()?.len() > 0 {
            bail!(
                "another run is writing to {}; wait for it, or pick another folder",
                folder.display()
            );
        }
        Ok(Self { file: Some(file), folder: folder.to_owned(), has_made_folder })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // It is closed before the folder is removed, since Windows may keep the name of an open file.
        if let Some(mut file) = self.file.take()
            && fs::remove_file(self.folder.join(LOCK_FILE)).is_ok()
        {
            drop(file.write_all(b"released"));
        }
        if self.has_made_folder {
            // This fails unless the run has left nothing.
            drop(fs::remove_dir(&self.folder));
        }
    }
}
