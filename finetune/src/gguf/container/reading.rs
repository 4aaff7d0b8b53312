//! An open file, whose tensors are read on demand.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, ensure};
use candle_core::Device;
use candle_core::quantized::{GgmlDType, QStorage, QTensor};

use super::Metadata;
use super::header::{Header, Stored};

pub struct Container {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, Stored>,
    file: Mutex<File>,
}

impl Container {
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for its other end.
        ensure!(path.metadata()?.is_file(), "it is not a regular file, expected a GGUF file");
        let file = File::open(path)?;
        let Header { metadata, tensors } =
            Header::read(BufReader::new(&file), file.metadata()?.len())?;
        Ok(Self { metadata, tensors, file: Mutex::new(file) })
    }

    /// A part of a tensor's data.
    pub fn bytes(&self, stored: &Stored, part: Range<usize>) -> std::io::Result<Vec<u8>> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(stored.start + part.start as u64))?;
        let mut bytes = vec![0; part.len()];
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// The values of a short vector, if the file has one of this name.
    pub fn vector(&self, name: &str) -> Result<Option<Vec<f32>>> {
        const MAX_LENGTH: usize = 1 << 12;
        let Some(stored) = self.tensors.get(name) else { return Ok(None) };
        ensure!(
            matches!(stored.dims[..], [..=MAX_LENGTH]),
            "{name} has the shape {:?}, expected a short vector",
            stored.dims
        );
        let tensor = tensor_from(stored.kind, &stored.dims, &self.bytes(stored, 0..stored.bytes)?)?;
        Ok(Some(tensor.dequantize(&Device::Cpu)?.to_vec1()?))
    }
}

/// `bytes` must have the size of such a tensor.
pub fn tensor_from(kind: GgmlDType, dims: &[usize], bytes: &[u8]) -> candle_core::Result<QTensor> {
    QTensor::new(QStorage::from_data(bytes.into(), &Device::Cpu, kind)?, dims)
}
