//! Brings a model into the cache.
//!
//! The Hub's listing of a commit gives each file's size and hash. Nothing gets its name in the cache
//! until it has both.

mod cache;
mod choice;
mod failure;
mod http;
mod settings;
mod transfer;
mod tree;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};
use serde_json::Value;

use super::name::Name;
use crate::pretrained::companions::Listing;
use crate::pretrained::files::{self, MAX_JSON_BYTES, read_json};
use crate::pretrained::saving::CONFIG_FILE;
use cache::Cache;
use choice::{ADAPTER_CONFIG_FILE, Layout};
use failure::{Failure, Kind, Outcome, plain};
use http::Client;
pub use settings::HubSettings;
use tree::{Commit, Tree};

impl HubSettings {
    /// What [`find_if`](super::find_if) does with a name, under these settings.
    pub fn download_if(
        &self,
        model: &str,
        accept: impl FnOnce(&Value) -> Result<()>,
    ) -> Result<PathBuf> {
        snapshot(self, &Name::parse(model)?, accept)
    }
}

/// The folder in the cache that has the model's files.
pub(super) fn snapshot(
    settings: &HubSettings,
    name: &Name,
    accept: impl FnOnce(&Value) -> Result<()>,
) -> Result<PathBuf> {
    let cache = Cache::new(&settings.cache, name.repository);
    let why_not_online = if settings.is_offline {
        "offline mode is on (HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE)".to_owned()
    } else {
        let client = Client::new(settings, name.repository)?;
        match list(&client, &cache, name.revision) {
            Ok((commit, tree)) => {
                let snapshot =
                    Snapshot { cache: &cache, commit: &commit, tree: &tree, client: Some(&client) };
                // Without weights that we read, even the config is not worth downloading.
                let layout = Layout::of(&snapshot).map_err(|error| failed(name, error))?;
                if tree.has(CONFIG_FILE) {
                    let config = snapshot.get_small(CONFIG_FILE).and_then(read_json);
                    accept(&config.map_err(|error| failed(name, error))?)?;
                }
                snapshot.get_all(layout).map_err(|error| failed(name, error))?;
                // Last, so that an update that fails leaves the earlier commit in use.
                cache.remember(name.revision, &commit, &tree);
                return Ok(cache.snapshot(&commit));
            }
            Err(Failure { kind: Kind::NoRevision, message }) => return Err(failed(name, message)),
            Err(failure) => failure.message,
        }
    };
    let folder = cached(&cache, name.revision)
        .map_err(|error| failed(name, format!("{why_not_online}; and {error}")))?;
    tracing::info!("{name} comes from the cache: {why_not_online}");
    if folder.join(CONFIG_FILE).is_file() {
        accept(&read_json(folder.join(CONFIG_FILE))?)?;
    }
    Ok(folder)
}

fn failed(name: &Name, problem: impl Display) -> Error {
    Error::msg(format!("{name} is no folder, and could not be downloaded: {problem}"))
}

/// The commit that `revision` stands for on the Hub, and its files.
fn list(client: &Client, cache: &Cache, revision: &str) -> Outcome<(Commit, Tree)> {
    // With a copy to fall back on, nobody should wait through retries.
    let attempts = if cached(cache, revision).is_ok() { 1 } else { http::ATTEMPTS };
    let commit = match Commit::parse(revision) {
        Some(commit) => commit,
        None => client.commit(revision, attempts)?,
    };
    let tree = match cache.tree(&commit) {
        Some(tree) => tree,
        None => client.tree(&commit, attempts)?,
    };
    Ok((commit, tree))
}

/// The snapshot of `revision`, if the cache has all that we need of it.
fn cached(cache: &Cache, revision: &str) -> Result<PathBuf> {
    let commit = Commit::parse(revision).or_else(|| cache.commit(revision));
    let Some(commit) = commit.filter(|commit| cache.snapshot(commit).is_dir()) else {
        bail!("{} has no copy of the revision {revision}", cache.folder().display())
    };
    let folder = cache.snapshot(&commit);
    let completeness = match cache.tree(&commit) {
        Some(tree) => {
            let snapshot = Snapshot { cache, commit: &commit, tree: &tree, client: None };
            Layout::of(&snapshot).and_then(|layout| snapshot.get_all(layout))
        }
        None => check_unlisted(&folder),
    };
    match completeness {
        Ok(()) => Ok(folder),
        Err(error) => bail!("the copy in {} is incomplete: {}", folder.display(), plain(error)),
    }
}

/// Other programs leave no listing, so the config and the weights have to speak for themselves.
fn check_unlisted(folder: &Path) -> Result<()> {
    let layout = Layout::of(&folder)?;
    let config = if layout == Layout::Adapter { ADAPTER_CONFIG_FILE } else { CONFIG_FILE };
    read_json(folder.join(config))?;
    let weights: Vec<_> = layout.weights(&folder)?.iter().map(|path| folder.join(path)).collect();
    files::open(&weights).map(drop)
}

/// A commit's files. Those that the cache lacks are downloaded if there is a client.
struct Snapshot<'a> {
    cache: &'a Cache,
    commit: &'a Commit,
    tree: &'a Tree,
    client: Option<&'a Client<'a>>,
}

impl Snapshot<'_> {
    fn get_all(&self, layout: Layout) -> Result<()> {
        layout.files(self)?.iter().try_for_each(|path| self.get(path).map(drop))
    }

    fn get_small(&self, path: &str) -> Result<PathBuf> {
        match self.tree.file(path)?.size {
            ..=MAX_JSON_BYTES => self.get(path),
            size => {
                bail!("{path} has {size} bytes, expected a config or an index of at most 32 MiB")
            }
        }
    }

    /// Where the file is on disk.
    fn get(&self, path: &str) -> Result<PathBuf> {
        let file = self.tree.file(path)?;
        let link = self.cache.snapshot(self.commit).join(path);
        if cache::has_size(&link, file.size) {
            return Ok(link);
        }
        let Some(client) = self.client else {
            bail!("{} is missing or damaged, expected {} bytes", plain(path), file.size)
        };
        let download = |partial: &Path| transfer::download(client, self.commit, &file, partial);
        match self.cache.store(self.commit, &file, download) {
            Ok(()) => Ok(link),
            Err(error) => bail!("{}: {error}", plain(path)),
        }
    }
}

impl Listing for Snapshot<'_> {
    fn files(&self, folder: &str, is_deep: bool) -> Result<Vec<String>> {
        let is_wanted = |path: &&str| match Path::new(path).strip_prefix(folder) {
            Ok(rest) => is_deep || rest.components().count() == 1,
            Err(_) => false,
        };
        Ok(self.tree.paths().filter(is_wanted).map(str::to_owned).collect())
    }

    fn read(&self, path: &str) -> Result<Vec<u8>> {
        files::read_small(&self.get_small(path)?)
    }
}
