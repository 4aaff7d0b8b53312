//! The files of a model's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use candle_core::Result;
use serde_json::Value;

use crate::primitives::tensor_file::TensorFile;
pub(super) use crate::primitives::tensor_file::{Stored, about};

pub(super) const CONFIG_FILE: &str = "config.json";
pub(super) const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
pub(super) const ADAPTER_TENSORS_FILE: &str = "adapter_model.safetensors";
pub(super) const WEIGHTS_FILE: &str = "model.safetensors";
pub(super) const INDEX_FILE: &str = "model.safetensors.index.json";
/// Above the largest published index of shards. Parsed JSON takes many times its size.
pub(super) const MAX_JSON_BYTES: u64 = 32 << 20;
const MAX_JSON_VALUES: usize = 500_000;

/// Reads a JSON file of a model's folder, such as its `config.json`, of at most 32 MiB and half a million
/// values. An error names the file.
pub fn read_json(path: impl AsRef<Path>) -> Result<Value> {
    parse_json(&read_small(path.as_ref())?, path.as_ref())
}

pub(super) fn read_small(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| about(path, error))?;
    if bytes.len() as u64 > MAX_JSON_BYTES {
        return Err(about(path, "it has more than 32 MiB, expected a config or an index"));
    }
    Ok(bytes)
}

pub(super) fn parse_json(bytes: &[u8], path: &Path) -> Result<Value> {
    if bytes.iter().filter(|byte| b",[{".contains(byte)).count() > MAX_JSON_VALUES {
        return Err(about(
            path,
            "it has more than half a million values, expected a config or an index",
        ));
    }
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|error| about(path, format!("not valid JSON in UTF-8: {error}")))
}

/// Waits until an open file or folder is on disk, if its file system can. Some network drives cannot.
pub(super) fn sync(file: &File) -> io::Result<()> {
    /// Rust has no `ErrorKind` for this answer of macOS.
    const ENOTSUP: i32 = 45;
    file.sync_all().or_else(|error| match error.kind() {
        ErrorKind::Unsupported | ErrorKind::InvalidInput => Ok(()),
        _ if cfg!(target_os = "macos") && error.raw_os_error() == Some(ENOTSUP) => Ok(()),
        _ => Err(error),
    })
}

/// The files of weights that a folder has, or that an index names. Any other path is such a file.
pub(super) fn weight_files(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_dir() {
        let mut known = [WEIGHTS_FILE, INDEX_FILE].map(|name| path.join(name)).into_iter();
        return match known.find(|file| file.is_file()) {
            Some(file) if path.join(ADAPTER_CONFIG_FILE).exists() => Err(about(
                path,
                format!(
                    "it also has an adapter, which transformers would apply; expected {} as the base, with or without `Lora::load`",
                    file.display()
                ),
            )),
            Some(file) => weight_files(&file),
            None => Err(about(
                path,
                format!("expected a folder with {WEIGHTS_FILE} or {INDEX_FILE}{}", hint(path)),
            )),
        };
    }
    if path.extension().is_none_or(|extension| extension != "json") {
        return Ok(vec![path.to_owned()]);
    }
    let index = read_json(path)?;
    let shards: Option<BTreeSet<&str>> =
        index["weight_map"].as_object().and_then(|map| map.values().map(Value::as_str).collect());
    let shards = shards.ok_or_else(|| about(path, "expected an index with a weight_map"))?;
    Ok(shards.into_iter().map(|shard| path.with_file_name(shard)).collect())
}

/// What a folder has in place of a model's safetensors files.
fn hint(folder: &Path) -> &'static str {
    let has = |name: &str| folder.join(name).is_file();
    if has(ADAPTER_CONFIG_FILE) {
        "; it has an adapter, which `Lora::load` puts on its base"
    } else if has("pytorch_model.bin") || has("pytorch_model.bin.index.json") {
        "; it has PyTorch's pickled weights, which transformers' `save_pretrained` converts"
    } else {
        ""
    }
}

/// The tensors of all these files, by name.
pub(super) fn open(paths: &[PathBuf]) -> Result<BTreeMap<String, Stored>> {
    let mut tensors = BTreeMap::new();
    for path in paths {
        let file = File::open(path).map_err(|error| about(path, error))?;
        let file = TensorFile::new(file, path).map_err(|error| {
            about(path, format!("damaged, not fully downloaded, or not safetensors: {error}"))
        })?;
        for (name, stored) in file.tensors {
            if let Some(first) = tensors.insert(name.clone(), stored) {
                return Err(about(path, format!("{name} is also in {}", first.path().display())));
            }
        }
    }
    Ok(tensors)
}
