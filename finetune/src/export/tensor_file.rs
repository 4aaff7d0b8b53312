//! Writes a safetensors file in parts. The safetensors crate's own writer cannot pass on an error from a tensor
//! that is made as it is written.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use safetensors::View;
use safetensors::tensor::{Metadata, TensorInfo};

pub(super) struct TensorFile {
    file: File,
    /// For each tensor, the bytes of the file that it has yet to fill.
    unwritten: HashMap<String, Range<u64>>,
}

impl TensorFile {
    /// Writes the header for tensors of these names, dtypes and shapes.
    pub fn create(path: &Path, mut tensors: Vec<(&str, DType, &[usize])>) -> Result<Self> {
        // Readers map the file, and need each tensor aligned for its dtype.
        tensors.sort_by_key(|(name, dtype, _)| (Reverse(dtype.size_in_bytes()), *name));
        let (mut infos, mut end) = (Vec::new(), 0usize);
        for (name, dtype, shape) in tensors {
            let bytes =
                shape.iter().try_fold(dtype.size_in_bytes(), |bytes, &n| bytes.checked_mul(n));
            let start = end;
            end = bytes.and_then(|bytes| start.checked_add(bytes)).context("it is too large")?;
            let (dtype, shape) = (dtype.into(), shape.to_vec());
            infos.push((name.to_owned(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
        }
        let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let mut header = serde_json::to_vec(&Metadata::new(Some(format), infos.clone())?)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = File::create(path)?;
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;

        let data = file.stream_position()?;
        let place = |(name, TensorInfo { data_offsets: (start, end), .. })| {
            (name, data + start as u64..data + end as u64)
        };
        Ok(Self { file, unwritten: infos.into_iter().map(place).collect() })
    }

    /// Writes the next values of the tensor `name`.
    pub fn append(&mut self, name: &str, values: &Tensor) -> Result<()> {
        let (place, bytes) =
            (self.unwritten.get_mut(name).context("it was not planned")?, View::data(values));
        self.file.seek(SeekFrom::Start(place.start))?;
        place.start += bytes.len() as u64;
        ensure!(place.start <= place.end, "it has more values than its shape");
        Ok(self.file.write_all(&bytes)?)
    }

    /// Returns the file's size.
    pub fn finish(self) -> Result<u64> {
        ensure!(self.unwritten.values().all(Range::is_empty), "a tensor has not been written");
        Ok(self.file.metadata()?.len())
    }
}
