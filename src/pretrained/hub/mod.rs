//! Finds a model's files, in a folder or on the Hugging Face Hub. See docs/downloads.md.

#[cfg(feature = "hub")]
mod download;
mod name;

use std::path::{Path, PathBuf};

use candle_core::Result;
use serde_json::Value;

#[cfg(feature = "hub")]
pub use download::HubSettings;
use name::Name;

/// The folder `model`, or else the one to which `owner/name` or `owner/name@revision` is downloaded: its
/// config, its tokenizer and its safetensors files. Downloading takes the feature `hub`, and shares its
/// cache and its environment variables with Python's huggingface_hub.
pub fn find(model: &str) -> Result<PathBuf> {
    find_if(model, |_| Ok(()))
}

/// Like [`find`], but shows `config.json` to `accept` before it downloads any weights, and stops at its
/// error. `accept` is not called for a folder, or for a repository with no `config.json`.
pub fn find_if(model: &str, accept: impl FnOnce(&Value) -> Result<()>) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    download(&Name::parse(model)?, accept)
}

#[cfg(feature = "hub")]
fn download(name: &Name, accept: impl FnOnce(&Value) -> Result<()>) -> Result<PathBuf> {
    download::snapshot(&HubSettings::from_env()?, name, accept)
}

#[cfg(not(feature = "hub"))]
fn download(name: &Name, _: impl FnOnce(&Value) -> Result<()>) -> Result<PathBuf> {
    candle_core::bail!("{name} is not a folder; to download it, run cargo with `--features hub`")
}
