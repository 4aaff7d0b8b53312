//! A repository's part of huggingface_hub's cache.
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH              a file's bytes
//!                     snapshots/COMMIT/PATH   a relative link to its blob
//!                     refs/REVISION           the commit
//!                     trees/COMMIT.json       the commit's listing
//! .locks/models--OWNER--NAME/HASH.lock        held by whoever writes the blob
//! ```

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use candle_core::Result;

use super::tree::{Commit, ListedFile, Tree};
use crate::pretrained::files::{about, read_json, read_small};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.folder.join("snapshots").join(commit.to_string())
    }

    /// The commit that a branch or a tag stood for when it was last downloaded.
    pub fn commit(&self, revision: &str) -> Option<Commit> {
        Commit::parse(str::from_utf8(&read_small(&self.ref_path(revision)).ok()?).ok()?.trim())
    }

    pub fn tree(&self, commit: &Commit) -> Option<Tree> {
        Tree::from_cached(&read_json(self.tree_path(commit)).ok()?)
    }

    /// Writes down what it takes to open the snapshot offline. A read-only cache is usable without.
    pub fn remember(&self, revision: &str, commit: &Commit, tree: &Tree) {
        let write = |path: PathBuf, text: String| {
            if let Err(error) = self.replace(&path, |new| fs::write(new, text)) {
                tracing::warn!("{error}");
            }
        };
        if self.tree(commit).is_none()
            && let Some(json) = tree.to_cached()
        {
            write(self.tree_path(commit), json.to_string());
        }
        if Commit::parse(revision).or_else(|| self.commit(revision)).as_ref() != Some(commit) {
            write(self.ref_path(revision), commit.to_string());
        }
    }

    /// Puts a file into a snapshot. Unless its blob is there, `download` completes and checks the
    /// partial file that it is given.
    pub fn store(
        &self,
        commit: &Commit,
        file: &ListedFile,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let _lock = self.lock(file.hash)?;
        let link = self.snapshot(commit).join(file.path);
        let blob = self.folder.join("blobs").join(file.hash);
        if !has_size(&blob, file.size) {
            // Whatever is there is damaged, and Python would take it on trust.
            let _ = (fs::remove_file(&link), fs::remove_file(&blob));
            // Not `HASH.incomplete`, which older versions of huggingface_hub resume unchecked.
            let partial = blob.with_extension("candle-fused.incomplete");
            create_parent(&partial)?;
            let outcome = download(&partial)
                .and_then(|()| fs::rename(&partial, &blob).map_err(|error| about(&blob, error)));
            // Where locks do not work, another process may have finished the same partial file.
            if !has_size(&blob, file.size) {
                outcome?;
            }
        }
        let to_folder = "../".repeat(file.path.split('/').count() + 1);
        let target = Path::new(&to_folder).join("blobs").join(file.hash);
        self.replace(&link, |new| {
            symlink(&target, new)
                .or_else(|_| fs::hard_link(&blob, new))
                .or_else(|_| fs::copy(&blob, new).map(drop))
        })
    }

    /// Waits for the blob's lock, which lasts until the file is dropped or the process ends.
    fn lock(&self, hash: &str) -> Result<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        create_parent(&path)?;
        // Windows cannot lock a file that is open only for appending.
        let file = File::options().read(true).append(true).create(true).open(&path);
        // Another user's lock file may be read-only for us, which is enough on a local disk.
        let file = file.or_else(|error| File::open(&path).map_err(|_| about(&path, error)))?;
        match file.lock() {
            Err(error) if error.kind() != ErrorKind::Unsupported => Err(about(&path, error)),
            _ => Ok(file),
        }
    }

    /// Has `create` make a file that then takes the place of `path` at once, since readers take no lock.
    fn replace(&self, path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        create_parent(path)?;
        // Not beside `path`, where a leftover would pass for a ref or for one of the model's files.
        let new = self.folder.join(format!("{:x}.tmp", RandomState::new().hash_one(path)));
        let outcome = create(&new).and_then(|()| fs::rename(&new, path));
        let _ = fs::remove_file(&new);
        outcome.map_err(|error| about(path, error))
    }

    fn ref_path(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    fn tree_path(&self, commit: &Commit) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }
}

/// Whether `path` is, or links to, a file of this size.
pub(super) fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).is_ok_and(|metadata| metadata.is_file() && metadata.len() == size)
}

fn create_parent(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(|error| about(folder, error))
}

#[cfg(unix)]
fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

/// On Windows, a symbolic link takes a privilege that few users have.
#[cfg(not(unix))]
fn symlink(_: &Path, _: &Path) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}
