//! Replaces files in a folder, and none of them until all have been written.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Seek;
use std::path::Path;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use safetensors::{Dtype, View};
use serde_json::Value;

use super::files::about;

pub(super) enum Content {
    Json(Value),
    CopyOf(Arc<File>),
    Tensors(HashMap<String, Saved>),
}

pub(super) fn pretty(json: &Value) -> Vec<u8> {
    format!("{json:#}\n").into_bytes()
}

/// Writes each file under another name first, and then renames them all.
pub(super) fn write_folder(folder: &Path, files: Vec<(String, Content)>) -> Result<()> {
    if is_in_hub_cache(folder) {
        return Err(about(
            folder,
            "cannot save here, since the Hub's cache holds only what was published",
        ));
    }
    let names: Vec<String> = files.iter().map(|(name, _)| name.clone()).collect();
    let staged = |name: &str| {
        let path = folder.join(name);
        path.with_file_name(format!(".{}.partial", path.file_name().unwrap_or_default().display()))
    };
    let write = || -> Result<()> {
        for (name, content) in files {
            if folder.join(&name).is_dir() {
                candle_core::bail!("{name} is a folder")
            }
            fs::create_dir_all(staged(&name).with_file_name(""))?;
            content.write(&staged(&name))?;
        }
        Ok(names.iter().try_for_each(|name| fs::rename(staged(name), folder.join(name)))?)
    };
    write().map_err(|error| {
        // Some of them were never made.
        names.iter().for_each(|name| drop(fs::remove_file(staged(name))));
        about(folder, format!("cannot save here: {error}"))
    })
}

/// Whether it is `models--OWNER--NAME/snapshots/COMMIT`.
fn is_in_hub_cache(folder: &Path) -> bool {
    let Ok(folder) = folder.canonicalize() else { return false };
    let mut above = folder.iter().rev().skip(1).map(|part| part.to_string_lossy());
    above.next().is_some_and(|part| part == "snapshots")
        && above.next().is_some_and(|part| part.starts_with("models--"))
}

impl Content {
    fn write(self, path: &Path) -> Result<()> {
        match self {
            Self::Json(json) => fs::write(path, pretty(&json))?,
            Self::CopyOf(mut source) => {
                source.rewind()?;
                std::io::copy(&mut source, &mut File::create(path)?)?;
            }
            Self::Tensors(tensors) => {
                // The safetensors crate would leave a file that only its owner can read.
                let usual = File::create(path)?.metadata()?.permissions();
                let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
                safetensors::serialize_to_file(tensors, Some(metadata), path)?;
                fs::set_permissions(path, usual)?;
            }
        }
        Ok(())
    }
}

pub(super) enum Saved {
    Tensor(Tensor),
    /// Candle lacks some of the format's dtypes.
    Bytes(Dtype, Vec<usize>, Vec<u8>),
}

impl View for Saved {
    fn dtype(&self) -> Dtype {
        match self {
            Self::Tensor(tensor) => View::dtype(tensor),
            Self::Bytes(dtype, ..) => *dtype,
        }
    }

    fn shape(&self) -> &[usize] {
        match self {
            Self::Tensor(tensor) => tensor.dims(),
            Self::Bytes(_, shape, _) => shape,
        }
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Tensor(tensor) => View::data(tensor),
            Self::Bytes(.., bytes) => bytes.into(),
        }
    }

    fn data_len(&self) -> usize {
        match self {
            Self::Tensor(tensor) => View::data_len(tensor),
            Self::Bytes(.., bytes) => bytes.len(),
        }
    }
}
