//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

use anyhow::Result;

/// The folder `model`, or the one to which these `files` of the model of that name were downloaded.
pub fn folder(model: &str, files: &[&str]) -> Result<PathBuf> {
    let mut folder = PathBuf::from(model);
    if !Path::new(model).is_dir() {
        for file in files {
            folder = download(model, file)?.with_file_name("");
        }
    }
    Ok(folder)
}

#[cfg(feature = "hub")]
fn download(model: &str, file: &str) -> Result<PathBuf> {
    use anyhow::Context;
    let (owner, name) = model
        .split_once('/')
        .with_context(|| format!("{model} is neither a folder nor a name like owner/model"))?;
    let fetch =
        || hf_hub::HFClientSync::new()?.model(owner, name).download_file().filename(file).send();
    fetch().with_context(|| format!("{model} is no folder, and its {file} could not be downloaded"))
}

#[cfg(not(feature = "hub"))]
fn download(model: &str, _: &str) -> Result<PathBuf> {
    anyhow::bail!("{model} is no folder; to download it, run cargo with `--features hub`")
}
