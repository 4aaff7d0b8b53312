//! A tensor's memory as kernels see it: inputs to read, outputs to fill, and working room.

mod compact;
#[allow(unsafe_code)]
mod in_place;
mod input;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod output;
mod reader;
mod scratch;
mod slices;
#[allow(unsafe_code)]
mod strided;
#[allow(unsafe_code)]
mod writer;

pub(crate) use compact::{Bytes, GROUP};
pub(crate) use in_place::{Values, modify};
pub(crate) use input::{Input, cast, copy_of, values};
pub(crate) use memory::{WORTH_ASKING, allocate, keep_freed_memory, require_room};
pub(crate) use output::{Output, Scattered, filled, gradient_from, storage_from};
pub(super) use reader::Elements;
pub(crate) use reader::Reader;
pub(crate) use scratch::{Scratch, to_cache_line};
pub(crate) use slices::wide;
pub(crate) use strided::{Elementwise, Strided};
pub(crate) use writer::Writer;
