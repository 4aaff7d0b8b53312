//! A folder that is filled under another name, and renamed once it is whole.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// It is removed when it is dropped unfinished.
pub(super) struct Staging {
    draft: TempDir,
    target: PathBuf,
}

impl Staging {
    /// `target` must be new or empty, so it is never a run or a model.
    pub fn new(target: &Path) -> Result<Self> {
        let target = match target.symlink_metadata() {
            Ok(_) => {
                ensure!(
                    target.is_dir(),
                    "it is not a folder, expected a new name or an empty folder"
                );
                ensure!(
                    target.read_dir()?.next().is_none(),
                    "it is not empty, expected a new name or an empty folder"
                );
                target.canonicalize()?
            }
            Err(_) => std::path::absolute(target)?,
        };
        // The user's shell would be left in the folder that has been replaced.
        ensure!(
            !Path::new(".").canonicalize().is_ok_and(|current| current == target),
            "it is the current folder, expected the name of a new one"
        );
        let parent = target.parent().context("it has no parent folder")?;
        ensure!(parent.is_dir(), "there is no folder {}", parent.display());
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o777));
        // Beside the target, since a rename cannot cross file systems.
        let draft = builder.prefix(".export-").suffix(".partial").tempdir_in(parent)?;
        Ok(Self { draft, target })
    }

    pub fn path(&self) -> &Path {
        self.draft.path()
    }

    /// It fails if something has been put into the target meanwhile.
    pub fn finish(mut self) -> Result<()> {
        flush(self.draft.path())?;
        // On Windows, not every file system lets a rename replace an empty folder.
        if self.target.is_dir() {
            fs::remove_dir(&self.target)?;
        }
        fs::rename(self.draft.path(), &self.target)?;
        self.draft.disable_cleanup(true);
        Ok(())
    }
}

fn flush(path: &Path) -> Result<()> {
    if path.is_dir() {
        return path.read_dir()?.try_for_each(|entry| flush(&entry?.path()));
    }
    Ok(File::options().write(true).open(path)?.sync_all()?)
}
