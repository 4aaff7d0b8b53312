//! Parses a header. No length in it is trusted: each is checked against the bytes that are left.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::GgmlDType;

use super::types::{bytes_of, type_with_code};
use super::{ALIGNMENT, MAGIC, Metadata, Value, code};

/// Four times the largest published header, nearly all of which is its vocabulary.
const MAX_BYTES: u64 = 64 << 20;
/// Of keys, and of tensors.
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_LIST_LENGTH: u64 = 1 << 21;
const MAX_RANK: u32 = 4;

pub struct Header {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, Stored>,
}

/// A tensor whose data lies within the file.
#[derive(Clone)]
pub struct Stored {
    /// In Candle's order, which is the reverse of the file's.
    pub dims: Vec<usize>,
    pub kind: GgmlDType,
    pub start: u64,
    pub bytes: usize,
}

impl Header {
    pub fn read(file: impl Read, file_bytes: u64) -> Result<Self> {
        let mut parser = Parser { file, at: 0, file_bytes };
        ensure!(
            file_bytes >= 4 && parser.array()? == *MAGIC,
            "it does not start with the letters GGUF, expected a GGUF file"
        );
        let version = parser.u32()?;
        ensure!(
            matches!(version, 2 | 3),
            "it has version {version} of the format, expected 2 or 3 in little-endian order"
        );
        let tensor_count = parser.count("tensors", MAX_ENTRIES)?;
        let mut metadata = Metadata::default();
        for _ in 0..parser.count("keys", MAX_ENTRIES)? {
            let key = parser.text()?;
            let value = parser.value().with_context(|| format!("the key {}", quoted(&key)))?;
            ensure!(!metadata.0.contains_key(&key), "it has the key {} twice", quoted(&key));
            metadata.set(key, value);
        }
        let mut tensors = BTreeMap::new();
        for _ in 0..tensor_count {
            let name = parser.text()?;
            let stored =
                parser.tensor().with_context(|| format!("the tensor {}", quoted(&name)))?;
            ensure!(!tensors.contains_key(&name), "it has the tensor {} twice", quoted(&name));
            tensors.insert(name, stored);
        }
        let mut header = Self { metadata, tensors };
        header.place_tensors(parser.at, file_bytes)?;
        Ok(header)
    }

    /// Turns offsets into places in the file. Tensors that shared their data could claim any amount of memory.
    fn place_tensors(&mut self, header_bytes: u64, file_bytes: u64) -> Result<()> {
        let alignment = self.metadata.optional::<usize>("general.alignment")?;
        let alignment = alignment.map_or(ALIGNMENT, |alignment| alignment as u64);
        ensure!(
            alignment.is_power_of_two(),
            "general.alignment is {alignment}, expected a power of 2"
        );
        let data = header_bytes.next_multiple_of(alignment);
        let mut in_order = Vec::from_iter(&mut self.tensors);
        in_order.sort_by_key(|(_, stored)| stored.start);
        let mut end = data;
        for (name, stored) in in_order {
            stored.start = stored.start.saturating_add(data);
            ensure!(
                stored.start >= end && stored.start.is_multiple_of(alignment),
                "the tensor {} overlaps another or is not aligned, so the file is damaged",
                quoted(name)
            );
            end = stored.start.saturating_add(stored.bytes as u64);
            ensure!(
                end <= file_bytes,
                "the tensor {} ends after the file's {file_bytes} bytes, so the file is damaged or not fully downloaded",
                quoted(name)
            );
        }
        Ok(())
    }
}

/// Text from the file, fit for a message.
pub fn quoted(text: &str) -> String {
    format!("{:?}", &text[..text.floor_char_boundary(100)])
}

struct Parser<R> {
    file: R,
    at: u64,
    file_bytes: u64,
}

impl<R: Read> Parser<R> {
    /// Comes before anything is allocated for so many bytes.
    fn advance(&mut self, bytes: u64) -> Result<()> {
        self.at = self.at.saturating_add(bytes);
        ensure!(
            self.at <= self.file_bytes,
            "the file ends inside its header, so it is damaged or not fully downloaded"
        );
        ensure!(self.at <= MAX_BYTES, "the header has more than 64 MiB, expected less");
        Ok(())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        let count = self.u64()?;
        ensure!(count <= most, "it claims {count} {what}, expected at most {most}");
        Ok(count)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.u64()?;
        self.advance(length)?;
        let mut bytes = vec![0; length as usize];
        self.file.read_exact(&mut bytes)?;
        String::from_utf8(bytes).ok().context("a text is not UTF-8, so the file is damaged")
    }

    fn value(&mut self) -> Result<Value> {
        match self.u32()? {
            code::ARRAY => self.list(),
            kind => self.scalar(kind),
        }
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            code::U8 => Value::Integer(u8::from_le_bytes(self.array()?).into()),
            code::I8 => Value::Integer(i8::from_le_bytes(self.array()?).into()),
            code::U16 => Value::Integer(u16::from_le_bytes(self.array()?).into()),
            code::I16 => Value::Integer(i16::from_le_bytes(self.array()?).into()),
            code::U32 => Value::Integer(self.u32()?.into()),
            code::I32 => Value::Integer(i32::from_le_bytes(self.array()?).into()),
            code::U64 => Value::Integer(self.u64()?.into()),
            code::I64 => Value::Integer(i64::from_le_bytes(self.array()?).into()),
            code::F32 => Value::Number(f32::from_le_bytes(self.array()?)),
            code::F64 => f64::from_le_bytes(self.array()?).into(),
            code::BOOL => Value::Flag(self.array()? != [0]),
            code::STRING => Value::Text(self.text()?),
            _ => bail!("its type has the code {kind}, expected a number, a flag or a text"),
        })
    }

    fn list(&mut self) -> Result<Value> {
        let kind = self.u32()?;
        let mut entries = 0..self.count("entries", MAX_LIST_LENGTH)?;
        Ok(match kind {
            code::STRING => Value::Texts(entries.map(|_| self.text()).collect::<Result<_>>()?),
            code::I32 | code::U32 => Value::Integers(
                entries.map(|_| self.array().map(i32::from_le_bytes)).collect::<Result<_>>()?,
            ),
            code::F32 => Value::Numbers(
                entries.map(|_| self.array().map(f32::from_le_bytes)).collect::<Result<_>>()?,
            ),
            _ => {
                entries.try_for_each(|_| self.scalar(kind).map(drop))?;
                Value::OtherList
            }
        })
    }

    fn tensor(&mut self) -> Result<Stored> {
        let rank = self.u32()?;
        ensure!(rank <= MAX_RANK, "it has {rank} dimensions, expected at most {MAX_RANK}");
        let mut dims = Vec::new();
        for _ in 0..rank {
            dims.insert(0, usize::try_from(self.u64()?)?);
        }
        let kind = type_with_code(self.u32()?)?;
        let bytes = bytes_of(kind, &dims).with_context(|| {
            format!("its shape is {dims:?}, expected a possible one with rows of whole blocks")
        })?;
        Ok(Stored { dims, kind, start: self.u64()?, bytes })
    }
}
