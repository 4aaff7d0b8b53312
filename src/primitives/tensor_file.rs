//! Stored tensors, read one at a time: from safetensors files, or by a function of the caller's.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use candle_core::quantized::QTensor;
use candle_core::safetensors::Load;
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, View};

use super::{are_equal, converted};
use crate::base::lock;
use crate::cpu::{allocate, require_room};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An error about the file at `path`.
pub(crate) fn about(path: &Path, problem: impl Display) -> Error {
    Error::msg(format!("{}: {problem}", path.display()))
}

pub(crate) struct TensorFile {
    pub metadata: HashMap<String, String>,
    pub tensors: HashMap<String, Stored>,
}

pub(crate) struct Stored {
    origin: Origin,
    pub info: TensorInfo,
}

enum Origin {
    /// With where its data starts. The file stays open, so it may be replaced meanwhile. On Windows that
    /// takes NTFS, and `std::fs::rename`: the safetensors crate renames in a way that fails there.
    File(Arc<(PathBuf, Mutex<File>)>, u64),
    /// Such a tensor counts as f32.
    Lazy(Reading),
}

type Reading = Box<dyn Fn() -> Result<QTensor> + Send + Sync>;

impl TensorFile {
    /// Reads the header of `file`, which was opened at `path`.
    pub fn new(mut file: File, path: &Path) -> Result<Self> {
        let (data_start, header) = read_header(&mut file)?;
        let file = Arc::new((path.to_owned(), Mutex::new(file)));
        let stored = |(name, info): (String, &TensorInfo)| {
            (
                name,
                Stored { origin: Origin::File(Arc::clone(&file), data_start), info: info.clone() },
            )
        };
        Ok(Self {
            metadata: header.metadata().clone().unwrap_or_default(),
            tensors: header.tensors().into_iter().map(stored).collect(),
        })
    }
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
    pub fn lazy(shape: &[usize], read: Reading) -> Self {
        let info = TensorInfo { dtype: Dtype::F32, shape: shape.to_vec(), data_offsets: (0, 0) };
        Self { origin: Origin::Lazy(read), info }
    }

    pub fn path(&self) -> &Path {
        match &self.origin {
            Origin::File(file, _) => &file.0,
            Origin::Lazy(_) => Path::new(""),
        }
    }

    /// `None` for a tensor of a safetensors file.
    pub fn read_lazily(&self) -> Result<Option<QTensor>> {
        let Origin::Lazy(read) = &self.origin else { return Ok(None) };
        let tensor = read()?;
        if tensor.shape().dims() != self.info.shape {
            bail!(
                "a lazy tensor has shape {:?}, expected the {:?} that it was given",
                tensor.shape().dims(),
                self.info.shape
            )
        }
        Ok(Some(tensor))
    }

    pub fn is_float(&self) -> bool {
        DType::try_from(self.info.dtype).is_ok_and(|dtype| dtype.is_float())
    }

    /// As its file has them.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        self.first_bytes(usize::MAX)
    }

    /// As a safetensors file would have them under [`info`](Self::info).
    pub fn plain_bytes(&self) -> Result<Vec<u8>> {
        match self.origin {
            Origin::File(..) => self.bytes(),
            Origin::Lazy(_) => Ok(View::data(&self.load(DType::F32, &Device::Cpu)?).into_owned()),
        }
    }

    /// Whether this has these bytes, which are as many as its own. Most tensors differ at once.
    pub fn equals(&self, bytes: &[u8]) -> Result<bool> {
        Ok(bytes.starts_with(&self.first_bytes(bytes.len().min(4096))?) && self.bytes()? == bytes)
    }

    /// Whether the two have one shape and the same values, in whatever dtypes.
    pub fn has_values_of(&self, other: &Self) -> Result<bool> {
        if self.info.shape != other.info.shape {
            return Ok(false);
        }
        if self.info.dtype == other.info.dtype {
            return self.equals(&other.bytes()?);
        }
        let [own, others] = [self, other].map(|stored| stored.load(DType::F32, &Device::Cpu));
        are_equal(&own?, &others?)
    }

    fn first_bytes(&self, most: usize) -> Result<Vec<u8>> {
        let ((path, file), data_start) = match &self.origin {
            Origin::File(file, data_start) => (&**file, data_start),
            Origin::Lazy(read) => {
                let tensor = read()?;
                return tensor.data().map(|bytes| bytes[..most.min(bytes.len())].to_vec());
            }
        };
        let len = most.min(self.info.data_offsets.1 - self.info.data_offsets.0);
        let (mut bytes, mut file) = (allocate(len)?, lock(file));
        bytes.resize(len, 0);
        file.seek(SeekFrom::Start(data_start + self.info.data_offsets.0 as u64))
            .and_then(|_| file.read_exact(&mut bytes))
            .map_err(|error| about(path, error))?;
        Ok(bytes)
    }

    pub fn load(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        if let Some(tensor) = self.read_lazily()? {
            require_room(tensor.shape().elem_count(), DType::F32)?;
            return converted(&tensor.dequantize(&Device::Cpu)?, dtype)?.to_device(device);
        }
        let bytes = self.bytes()?;
        require_room(bytes.len(), DType::U8)?;
        let view = TensorView::new(self.info.dtype, self.info.shape.clone(), &bytes)?;
        let tensor = view.load(&Device::Cpu).map_err(|error| about(self.path(), error))?;
        drop(bytes);
        converted(&tensor, dtype)?.to_device(device)
    }
}
