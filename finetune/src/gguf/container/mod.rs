//! The file format, which knows nothing of models: a header with metadata and a list of tensors, then their data.

mod header;
mod metadata;
mod reading;
mod types;
mod writing;

pub(crate) use header::{Stored, quoted};
pub(crate) use metadata::{FromValue, Metadata, Value};
pub(crate) use reading::{Container, tensor_from};
pub(crate) use types::file_type_of;
pub use types::{name_of, type_named};
pub(crate) use writing::{Planned, Writer};

const MAGIC: &[u8; 4] = b"GGUF";
/// Of each tensor's data, unless the metadata names another.
const ALIGNMENT: u64 = 32;

/// The codes of the types of metadata.
mod code {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}
