//! Writes a file under another name, a tensor at a time, and renames it once it is whole.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{D, DType, Tensor};
use candle_fused::quantized::to_qtensor;
use tempfile::NamedTempFile;

use super::types::{bytes_of, code_of};
use super::{ALIGNMENT, MAGIC, Metadata, Value, code};
use crate::precision::require_in_range;

const VERSION: u32 = 3;

/// What the header says of a tensor.
pub struct Planned {
    pub name: String,
    pub dims: Vec<usize>,
    pub kind: GgmlDType,
}

pub struct Writer {
    file: BufWriter<NamedTempFile>,
    path: PathBuf,
    written: u64,
    /// The tensors to come, the next one last, each with the bytes that it still lacks.
    pending: Vec<(Planned, usize)>,
}

impl Writer {
    pub fn create(path: &Path, metadata: &Metadata, tensors: Vec<Planned>) -> Result<Self> {
        let mut header = Bytes(MAGIC.to_vec());
        header.u32(VERSION).length(tensors.len()).length(metadata.0.len());
        for (key, value) in &metadata.0 {
            header.text(key).value(value).with_context(|| key.clone())?;
        }
        let (mut pending, mut offset) = (Vec::new(), 0);
        for tensor in tensors {
            let bytes = bytes_of(tensor.kind, &tensor.dims)
                .with_context(|| format!("{} does not fit its type", tensor.name))?;
            header.text(&tensor.name).u32(tensor.dims.len() as u32);
            for &size in tensor.dims.iter().rev() {
                header.length(size);
            }
            header.u32(code_of(tensor.kind)?).length(offset);
            offset += bytes.next_multiple_of(ALIGNMENT as usize);
            pending.push((tensor, bytes));
        }
        pending.reverse();
        let file = BufWriter::new(temporary_beside(path)?);
        let mut writer = Self { file, path: path.to_owned(), written: 0, pending };
        writer.write(&header.0)?;
        writer.pad()?;
        Ok(writer)
    }

    /// Rounds and writes the next tensor, or its next rows.
    pub fn append(&mut self, values: &Tensor) -> Result<()> {
        let (tensor, lacking) = self.pending.pop().context("there is a tensor too many")?;
        let rounded = rounded(values, tensor.kind).with_context(|| tensor.name.clone())?;
        let bytes = rounded.data()?;
        self.write(&bytes)?;
        match lacking.checked_sub(bytes.len()) {
            Some(0) => self.pad()?,
            Some(lacking) => self.pending.push((tensor, lacking)),
            None => bail!("{} has more values than its shape {:?}", tensor.name, tensor.dims),
        }
        Ok(())
    }

    /// Returns the file's size.
    pub fn finish(self) -> Result<u64> {
        ensure!(self.pending.is_empty(), "{} tensors have not been written", self.pending.len());
        let file = self.file.into_inner().map_err(|error| error.into_error())?;
        file.as_file().sync_all()?;
        file.persist(&self.path).map_err(|error| error.error)?;
        Ok(self.written)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        Ok(self.file.write_all(bytes)?)
    }

    fn pad(&mut self) -> Result<()> {
        self.write(&vec![0; (self.written.next_multiple_of(ALIGNMENT) - self.written) as usize])
    }
}

/// In the same folder, since a rename cannot cross file systems.
fn temporary_beside(path: &Path) -> Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    // The default would leave a file that only its owner can read.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let folder = std::path::absolute(path)?.with_file_name("");
    Ok(builder.prefix(".gguf-").suffix(".partial").tempfile_in(folder)?)
}

fn rounded(matrix: &Tensor, kind: GgmlDType) -> Result<QTensor> {
    if kind.block_size() > 1 {
        // It checks the range itself.
        return Ok(to_qtensor(&matrix.reshape(((), matrix.dim(D::Minus1)?))?, kind)?);
    }
    // A copy, since Candle's quantizer reads from the start of the storage, whatever the view.
    let values: Vec<f32> = matrix.flatten_all()?.to_vec1()?;
    require_in_range(&values, if kind == GgmlDType::F16 { DType::F16 } else { DType::F32 })?;
    Ok(QTensor::quantize(&Tensor::from_vec(values, matrix.shape(), matrix.device())?, kind)?)
}

struct Bytes(Vec<u8>);

impl Bytes {
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn u32(&mut self, number: u32) -> &mut Self {
        self.raw(&number.to_le_bytes())
    }

    fn length(&mut self, length: usize) -> &mut Self {
        self.raw(&(length as u64).to_le_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.length(text.len()).raw(text.as_bytes())
    }

    fn list<T>(
        &mut self,
        kind: u32,
        entries: &[T],
        write: impl for<'a> Fn(&'a mut Self, &T) -> &'a mut Self,
    ) -> &mut Self {
        entries.iter().fold(self.u32(code::ARRAY).u32(kind).length(entries.len()), write)
    }

    fn value(&mut self, value: &Value) -> Result<&mut Self> {
        Ok(match value {
            Value::Integer(count) => self.u32(code::U32).u32(u32::try_from(*count)?),
            Value::Number(number) => self.u32(code::F32).u32(number.to_bits()),
            Value::Flag(flag) => self.u32(code::BOOL).raw(&[u8::from(*flag)]),
            Value::Text(text) => self.u32(code::STRING).text(text),
            Value::Integers(all) => self.list(code::I32, all, |to, x| to.raw(&x.to_le_bytes())),
            Value::Numbers(all) => self.list(code::F32, all, |to, x| to.u32(x.to_bits())),
            Value::Texts(all) => self.list(code::STRING, all, |to, text| to.text(text)),
            Value::OtherList => bail!("its values were not kept"),
        })
    }
}
