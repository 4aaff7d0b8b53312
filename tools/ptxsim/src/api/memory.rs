//! Allocating, filling and copying device memory.

use super::{Failure, HANDLE, INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, OrStatus, fail};
use crate::Result;
use crate::counts::{self, Call};
use crate::memory::{heap, order};
use crate::traffic::{self, Traffic};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

fn allocate(size: usize) -> Result<u64, Failure> {
    if size == 0 {
        return Ok(0);
    }
    heap::allocate(if counts::record(Call::Allocation) { size } else { 1 }).or_status(OUT_OF_MEMORY)
}

/// The bytes that a call of this length is to move. An empty one does not count.
fn counted(call: Call, length: usize) -> usize {
    if length > 0 && counts::record(call) { length } else { 0 }
}

fn free(address: u64) -> Result<(), Failure> {
    if address == 0 { Ok(()) } else { heap::free(address).or_status(INVALID_VALUE) }
}

fn fill<const SIZE: usize>(address: u64, value: [u8; SIZE], count: usize) -> Result<(), Failure> {
    let length = counted(Call::Fill, count.saturating_mul(SIZE));
    heap::write(address, length, |bytes| bytes.as_chunks_mut().0.fill(value))
        .or_status(INVALID_VALUE)
}

unsafe fn upload(to: u64, from: *const u8, length: usize) -> Result<(), Failure> {
    let length = counted(Call::Upload, length);
    // SAFETY: the caller vouches for `length` bytes at `from`.
    heap::write(to, length, |bytes| unsafe { from.copy_to(bytes.as_mut_ptr(), length) })
        .or_status(INVALID_VALUE)
}

unsafe fn download(to: *mut u8, from: u64, length: usize) -> Result<(), Failure> {
    // SAFETY: the caller vouches for `length` bytes at `to`.
    unsafe { to.write_bytes(0, length) };
    let length = counted(Call::Wait, length);
    order::flush();
    // SAFETY: likewise.
    heap::read(from, length, |bytes| unsafe { to.copy_from(bytes.as_ptr(), length) })
        .or_status(INVALID_VALUE)?;
    traffic::record("memcpy_dtoh", Traffic { loaded: length as u64, ..Traffic::default() });
    Ok(())
}

fn copy(to: u64, from: u64, length: usize) -> Result<(), Failure> {
    let (mut staged, length) = (vec![], counted(Call::Fill, length));
    heap::read(from, length, |bytes| staged.extend(bytes)).or_status(INVALID_VALUE)?;
    heap::write(to, length, |bytes| bytes.copy_from_slice(&staged)).or_status(INVALID_VALUE)
}

/// The one attribute of the memory pool that is modelled, though nothing follows from it.
static RELEASE_THRESHOLD: AtomicU64 = AtomicU64::new(0);

fn pool_attribute(attribute: u32) -> Result<&'static AtomicU64, Failure> {
    match attribute {
        4 => Ok(&RELEASE_THRESHOLD),
        _ => fail(NOT_SUPPORTED, format!("pool attribute {attribute} is not modelled")),
    }
}

export! {
    fn cuDeviceGetDefaultMemPool(pool: *mut usize) { *pool = HANDLE }
    fn cuMemPoolSetAttribute(_pool: usize, attribute: u32, value: *const u64) {
        pool_attribute(attribute)?.store(*value, Relaxed);
    }
    fn cuMemPoolGetAttribute(_pool: usize, attribute: u32, value: *mut u64) {
        *value = pool_attribute(attribute)?.load(Relaxed);
    }

    fn cuMemAlloc_v2(address: *mut u64, size: usize) { *address = allocate(size)? }
    fn cuMemAllocAsync(address: *mut u64, size: usize) { *address = allocate(size)? }
    fn cuMemFree_v2(address: u64) { free(address)? }
    fn cuMemFreeAsync(address: u64) { free(address)? }
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        (*free, *total) = (heap::bytes_free(), heap::CAPACITY);
    }

    fn cuMemsetD8_v2(to: u64, value: u8, count: usize) { fill(to, [value], count)? }
    fn cuMemsetD8Async(to: u64, value: u8, count: usize) { fill(to, [value], count)? }
    fn cuMemsetD32_v2(to: u64, value: u32, count: usize) { fill(to, value.to_le_bytes(), count)? }
    fn cuMemsetD32Async(to: u64, value: u32, count: usize) { fill(to, value.to_le_bytes(), count)? }

    fn cuMemcpyHtoD_v2(to: u64, from: *const u8, length: usize) { upload(to, from, length)? }
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, length: usize) { upload(to, from, length)? }
    fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, length: usize) { download(to, from, length)? }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, length: usize) { download(to, from, length)? }
    fn cuMemcpyDtoD_v2(to: u64, from: u64, length: usize) { copy(to, from, length)? }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, length: usize) { copy(to, from, length)? }
    fn cuMemcpyPeerAsync() { fail(NOT_SUPPORTED, "there is only one device")? }
}
