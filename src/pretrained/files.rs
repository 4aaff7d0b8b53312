//! Safetensors files, read a tensor at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use candle_core::safetensors::Load;
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use serde_json::Value;

use crate::base::lock;
use crate::cpu::{allocate, require_room};
use crate::primitives::converted;

pub(super) const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An error about the file at `path`.
pub(super) fn about(path: &Path, problem: impl Display) -> Error {
    Error::msg(format!("{}: {problem}", path.display()))
}

pub(super) fn read_json(path: &Path) -> Result<Value> {
    let text = std::fs::read_to_string(path).map_err(|error| about(path, error))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| about(path, format!("not valid JSON: {error}")))
}

/// The files of weights that a folder has, or that an index names. Any other path is such a file.
pub(super) fn weight_files(path: &Path) -> Result<Vec<PathBuf>> {
    if path.is_dir() {
        let mut known = [WEIGHTS_FILE, INDEX_FILE].map(|name| path.join(name)).into_iter();
        return match known.find(|file| file.is_file()) {
            Some(file) => weight_files(&file),
            None => {
                Err(about(path, format!("expected a folder with {WEIGHTS_FILE} or {INDEX_FILE}")))
            }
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

/// A tensor in a file. The file stays open, so on Unix it may be replaced meanwhile.
pub(super) struct Stored {
    file: Arc<(PathBuf, Mutex<File>)>,
    data_start: u64,
    pub info: TensorInfo,
}

/// The tensors of all these files, by name.
pub(super) fn open(paths: &[PathBuf]) -> Result<BTreeMap<String, Stored>> {
    let mut tensors = BTreeMap::new();
    for path in paths {
        let mut file = File::open(path).map_err(|error| about(path, error))?;
        let (data_start, header) = read_header(&mut file).map_err(|error| {
            about(path, format!("damaged, not fully downloaded, or not safetensors: {error}"))
        })?;
        let file = Arc::new((path.clone(), Mutex::new(file)));
        for (name, info) in header.tensors() {
            let stored = Stored { file: Arc::clone(&file), data_start, info: info.clone() };
            if let Some(first) = tensors.insert(name.clone(), stored) {
                return Err(about(path, format!("{name} is also in {}", first.file.0.display())));
            }
        }
    }
    Ok(tensors)
}

/// Where the data starts, and what it holds. The safetensors crate would want the whole file for this.
fn read_header(file: &mut File) -> Result<(u64, Metadata)> {
    let (size, mut prefix) = (file.metadata()?.len(), [0; 8]);
    file.read_exact(&mut prefix)?;
    let len = u64::from_le_bytes(prefix);
    if len > size.min(MAX_HEADER_BYTES) {
        bail!("it does not start with the length of a header")
    }
    let mut text = vec![0; len as usize];
    file.read_exact(&mut text)?;
    let header: Metadata = serde_json::from_slice(&text).map_err(Error::msg)?;
    let expected = (8 + len).saturating_add(header.data_len() as u64);
    if size != expected {
        bail!("it has {size} bytes, expected {expected}")
    }
    Ok((8 + len, header))
}

impl Stored {
    pub fn is_float(&self) -> bool {
        DType::try_from(self.info.dtype).is_ok_and(|dtype| dtype.is_float())
    }

    pub fn bytes(&self) -> Result<Vec<u8>> {
        self.first_bytes(self.info.data_offsets.1 - self.info.data_offsets.0)
    }

    /// Whether this has these bytes, which are as many as its own. Most tensors differ at once.
    pub fn equals(&self, bytes: &[u8]) -> Result<bool> {
        Ok(bytes.starts_with(&self.first_bytes(bytes.len().min(4096))?) && self.bytes()? == bytes)
    }

    fn first_bytes(&self, len: usize) -> Result<Vec<u8>> {
        let (path, file) = &*self.file;
        let (mut bytes, mut file) = (allocate(len)?, lock(file));
        bytes.resize(len, 0);
        file.seek(SeekFrom::Start(self.data_start + self.info.data_offsets.0 as u64))
            .and_then(|_| file.read_exact(&mut bytes))
            .map_err(|error| about(path, error))?;
        Ok(bytes)
    }

    pub fn load(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        let bytes = self.bytes()?;
        require_room(bytes.len(), DType::U8)?;
        let view = TensorView::new(self.info.dtype, self.info.shape.clone(), &bytes)?;
        let tensor = view.load(&Device::Cpu).map_err(|error| about(&self.file.0, error))?;
        drop(bytes);
        converted(&tensor, dtype)?.to_device(device)
    }
}
