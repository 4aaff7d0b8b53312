//! The listing of a commit's files.

use std::collections::BTreeMap;
use std::fmt;

use candle_core::{Result, bail};
use serde_json::{Map, Value, json};

use super::failure::{GATED, plain};
use crate::pretrained::hub::name::is_plain_path;

const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;
/// Of huggingface_hub's files in `trees/`.
const FORMAT_VERSION: u64 = 1;

/// A commit's hash, which is safe as the name of a folder.
#[derive(PartialEq)]
pub(super) struct Commit(String);

impl Commit {
    pub fn parse(text: &str) -> Option<Self> {
        is_hash(text, SHA1_DIGITS).then(|| Self(text.to_owned()))
    }
}

impl fmt::Display for Commit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A file whose path and hash are safe to join to a folder.
pub(super) struct ListedFile<'a> {
    pub path: &'a str,
    pub size: u64,
    /// The name of its blob: the SHA-256 of a file in Git LFS, and Git's own hash of any other.
    pub hash: &'a str,
    pub is_in_lfs: bool,
}

#[derive(Default)]
pub(super) struct Tree(BTreeMap<String, Entry>);

/// As the server gave it. An odd entry is an error only if we want its file.
struct Entry {
    size: u64,
    git_hash: String,
    lfs_hash: Option<String>,
    /// Only kept for Python, which downloads by it.
    xet_hash: Option<String>,
}

impl Tree {
    /// Adds a page from the Hub's API, or returns `None` if it is not one.
    pub fn add_page(&mut self, page: &Value) -> Option<()> {
        for file in page.as_array()?.iter().filter(|entry| entry["type"] == "file") {
            let entry = Entry {
                size: file["size"].as_u64()?,
                git_hash: text(&file["oid"])?,
                lfs_hash: text(&file["lfs"]["oid"]),
                xet_hash: text(&file["xetHash"]),
            };
            self.0.insert(text(&file["path"])?, entry);
        }
        Some(())
    }

    /// Reads a file of the cache's `trees/`.
    pub fn from_cached(json: &Value) -> Option<Self> {
        let files =
            json["files"].as_object().filter(|_| json["format_version"] == FORMAT_VERSION)?;
        let entry = |(path, file): (&String, &Value)| {
            let entry = Entry {
                size: file["size"].as_u64()?,
                git_hash: text(&file["blob_id"])?,
                lfs_hash: text(&file["lfs_sha256"]),
                xet_hash: text(&file["xet_hash"]),
            };
            Some((path.clone(), entry))
        };
        files.iter().map(entry).collect::<Option<_>>().map(Self).filter(Self::is_sound)
    }

    /// The contents of such a file, unless the listing is unfit to keep.
    pub fn to_cached(&self) -> Option<Value> {
        let mut files = Map::new();
        for (path, entry) in &self.0 {
            let mut file = json!({"size": entry.size, "blob_id": entry.git_hash});
            if let Some(hash) = &entry.lfs_hash {
                (file["lfs_sha256"], file["lfs_size"]) = (json!(hash), json!(entry.size));
            }
            if let Some(hash) = &entry.xet_hash {
                file["xet_hash"] = json!(hash);
            }
            files.insert(path.clone(), file);
        }
        self.is_sound().then(|| json!({"format_version": FORMAT_VERSION, "files": files}))
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(path)
    }

    /// Is an error unless `path` is safe to join to a folder.
    pub fn size(&self, path: &str) -> Result<u64> {
        Ok(self.entry(path)?.size)
    }

    pub fn file<'a>(&'a self, path: &'a str) -> Result<ListedFile<'a>> {
        let entry = self.entry(path)?;
        let (hash, digits) = match &entry.lfs_hash {
            Some(hash) => (hash, SHA256_DIGITS),
            None => (&entry.git_hash, SHA1_DIGITS),
        };
        // The Hub lists a gated model for everyone, but masks the hashes.
        if hash.starts_with('*') {
            bail!("{GATED}")
        }
        if !is_hash(hash, digits) {
            bail!("the hash of {} is {}, expected {digits} hex digits", plain(path), plain(hash))
        }
        Ok(ListedFile { path, size: entry.size, hash, is_in_lfs: entry.lfs_hash.is_some() })
    }

    fn entry(&self, path: &str) -> Result<&Entry> {
        match self.0.get(path) {
            Some(entry) if is_plain_path(path) => Ok(entry),
            _ => bail!("a file is called {}, expected a path inside the repository", plain(path)),
        }
    }

    fn is_sound(&self) -> bool {
        self.paths().all(|path| self.file(path).is_ok())
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}
