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
use crate::pretrained::files::{self, ADAPTER_CONFIG_FILE, CONFIG_FILE, MAX_JSON_BYTES, read_json};
use cache::Cache;
use choice::Layout;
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
                return Snapshot { cache, client, commit, tree }.download(name, accept);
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
    Error::msg(format!("{name} is not a folder, and could not be downloaded: {problem}"))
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

/// The snapshot of `revision`, if the cache has its config and all its weights.
fn cached(cache: &Cache, revision: &str) -> Result<PathBuf> {
    let commit = Commit::parse(revision).or_else(|| cache.commit(revision));
    let Some(commit) = commit.filter(|commit| cache.snapshot(commit).is_dir()) else {
        bail!("{} has no copy of the revision {revision}", cache.folder().display())
    };
    let folder = cache.snapshot(&commit);
    match check_usable(&folder) {
        Ok(()) => Ok(folder),
        Err(error) => bail!("the copy in {} is incomplete: {}", folder.display(), plain(error)),
    }
}

/// Asks for no companion, since transformers downloads only those that it reads.
fn check_usable(folder: &Path) -> Result<()> {
    let layout = Layout::of(&folder)?;
    let config = if layout == Layout::Adapter { ADAPTER_CONFIG_FILE } else { CONFIG_FILE };
    read_json(folder.join(config))?;
    let weights: Vec<_> = layout.weights(&folder)?.iter().map(|path| folder.join(path)).collect();
    files::open(&weights).map(drop)
}

/// A commit's files. Those that the cache lacks are downloaded.
struct Snapshot<'a> {
    cache: Cache,
    client: Client<'a>,
    commit: Commit,
    tree: Tree,
}

impl Snapshot<'_> {
    fn download(&self, name: &Name, accept: impl FnOnce(&Value) -> Result<()>) -> Result<PathBuf> {
        let failed = |error| failed(name, error);
        // Without weights that we read, even the config is not worth downloading.
        let layout = Layout::of(self).map_err(failed)?;
        if self.tree.has(CONFIG_FILE) {
            accept(&self.get_small(CONFIG_FILE).and_then(read_json).map_err(failed)?)?;
        }
        for path in layout.files(self).map_err(failed)? {
            self.get(&path).map_err(failed)?;
        }
        // Last, so that an update that fails leaves the earlier commit in use.
        self.cache.remember(name.revision, &self.commit, &self.tree);
        Ok(self.cache.snapshot(&self.commit))
    }

    fn get_small(&self, path: &str) -> Result<PathBuf> {
        let size = self.tree.size(path)?;
        if size > MAX_JSON_BYTES {
            bail!("{path} has {size} bytes, expected a config or an index of at most 32 MiB")
        }
        self.get(path)
    }

    /// Where the file is on disk.
    fn get(&self, path: &str) -> Result<PathBuf> {
        let link = self.cache.snapshot(&self.commit).join(path);
        if !cache::has_size(&link, self.tree.size(path)?) {
            let file = self.tree.file(path)?;
            let download =
                |partial: &Path| transfer::download(&self.client, &self.commit, &file, partial);
            if let Err(error) = self.cache.store(&self.commit, &file, download) {
                bail!("{}: {error}", plain(path))
            }
        }
        Ok(link)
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
