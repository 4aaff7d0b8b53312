//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

use candle_core::{Result, bail};

/// The folder `model`, or else the one to which the model of that name is downloaded: its config, its
/// tokenizer and its safetensors files. Downloading takes the feature `hub`.
pub fn find(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.contains('/');
    match model.split_once('/').filter(|(owner, name)| is_part(owner) && is_part(name)) {
        Some((owner, name)) => download(owner, name),
        None => bail!("{model} is neither a folder nor a name like owner/model"),
    }
}

#[cfg(feature = "hub")]
fn download(owner: &str, name: &str) -> Result<PathBuf> {
    use super::saving::{COMPANION_FILES, CONFIG_FILE};

    let wanted = [CONFIG_FILE, "model.safetensors*", "model-*.safetensors"]
        .into_iter()
        .chain(COMPANION_FILES);
    let fetch = |is_offline: bool| {
        let repository = hf_hub::HFClientSync::new()?.model(owner, name);
        let request = repository.snapshot_download().local_files_only(is_offline);
        request.allow_patterns(wanted.clone().map(str::to_owned).collect()).send()
    };
    // A machine with no network may have it from an earlier run.
    fetch(false).or_else(|error| {
        fetch(true)
            .or_else(|_| bail!("{owner}/{name} is no folder, and could not be downloaded: {error}"))
    })
}

#[cfg(not(feature = "hub"))]
fn download(owner: &str, name: &str) -> Result<PathBuf> {
    bail!("{owner}/{name} is no folder; to download it, run cargo with `--features hub`")
}
