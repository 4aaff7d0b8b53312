//! A run of bytes that knows its bounds and which of its bytes have been written.

use super::order::LastWrite;
use crate::Result;
use std::ops::Range;

pub struct Region {
    bytes: Vec<u8>,
    written: Vec<bool>,
    /// Most regions are soon written in full, and from then on skip `written`.
    unwritten_count: usize,
    pub last_write: LastWrite,
}

impl Region {
    pub fn unwritten(size: usize) -> Self {
        Self { written: vec![false; size], unwritten_count: size, ..Self::holding(vec![0; size]) }
    }

    pub fn holding(bytes: Vec<u8>) -> Self {
        Self { bytes, written: vec![], unwritten_count: 0, last_write: LastWrite::default() }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Marks every byte as never written.
    pub fn forget(&mut self) {
        self.written.clear();
        self.written.resize(self.size(), false);
        self.unwritten_count = self.size();
    }

    pub fn forget_part(&mut self, offset: u64, length: usize) -> Result<()> {
        let range = Self::check_bounds(offset, length, self.size())?;
        for written in &mut self.written[range] {
            self.unwritten_count += usize::from(std::mem::take(written));
        }
        Ok(())
    }

    /// An offset before the start of the region is a wrapped negative number.
    #[inline(always)]
    pub fn check_bounds(offset: u64, length: usize, size: usize) -> Result<Range<usize>> {
        match (offset as usize).checked_add(length) {
            Some(end) if end <= size => Ok(offset as usize..end),
            _ => Err(out_of_bounds(offset as i64, length, size)),
        }
    }

    #[inline(always)]
    pub fn read(&self, offset: u64, length: usize) -> Result<&[u8]> {
        let range = Self::check_bounds(offset, length, self.size())?;
        if self.unwritten_count != 0
            && let Some(index) = self.written[range.clone()].iter().position(|written| !written)
        {
            return Err(unwritten_read(range.start + index, self.size()));
        }
        Ok(&self.bytes[range])
    }

    /// The bytes count as written from here on, so the caller must fill them all.
    #[inline(always)]
    pub fn overwrite(&mut self, offset: u64, length: usize) -> Result<&mut [u8]> {
        let range = Self::check_bounds(offset, length, self.size())?;
        if self.unwritten_count != 0 {
            for written in &mut self.written[range.clone()] {
                self.unwritten_count -= usize::from(!*written);
                *written = true;
            }
        }
        Ok(&mut self.bytes[range])
    }
}

#[cold]
fn out_of_bounds(offset: i64, length: usize, size: usize) -> String {
    format!("out of bounds: {length} bytes at offset {offset} of {size}")
}

#[cold]
fn unwritten_read(offset: usize, size: usize) -> String {
    format!("read of unwritten memory at offset {offset} of {size}")
}
