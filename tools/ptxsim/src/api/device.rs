//! The one device and its context.

use super::{Failure, HANDLE, INVALID_DEVICE, NOT_SUPPORTED, fail};
use crate::exec::{MAX_BLOCK, MAX_GRID, MAX_SHARED_BYTES, MAX_THREADS};
use crate::memory::heap;
use crate::{Result, WARP_SIZE};
use std::ffi::c_char;

/// `attribute` is a `CUdevice_attribute`.
fn attribute_value(attribute: usize) -> Result<usize, Failure> {
    Ok(match attribute {
        1 => MAX_THREADS,
        2..=4 => MAX_BLOCK[attribute - 2] as usize,
        5..=7 => MAX_GRID[attribute - 5] as usize,
        8 | 81 | 97 => MAX_SHARED_BYTES, // Per block, per multiprocessor and by opting in.
        10 => WARP_SIZE,
        12 | 82 => 64 << 10, // Registers per block and per multiprocessor.
        16 => 4,             // Multiprocessors: few, so that small tensors fill the device.
        38 => 4 << 20,       // Bytes of L2 cache.
        39 => 2048,          // Threads per multiprocessor.
        75 => 8,             // Compute capability, major.
        76 => 0,             // Compute capability, minor.
        106 => 32,           // Blocks per multiprocessor.
        115 => 1,            // Memory pools, which make cudarc allocate asynchronously.
        _ => return fail(NOT_SUPPORTED, format!("device attribute {attribute} is not modelled")),
    })
}

export! {
    fn cuInit() {}
    fn cuDriverGetVersion(version: *mut i32) { *version = 13000 }
    fn cuDeviceGetCount(count: *mut i32) { *count = 1 }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) {
        if ordinal != 0 {
            return fail(INVALID_DEVICE, "there is only device 0");
        }
        *device = 0;
    }
    fn cuDeviceGetName(buffer: *mut c_char, capacity: i32) {
        let name = c"ptxsim";
        if let Ok(room) = usize::try_from(capacity.saturating_sub(1)) {
            let length = name.count_bytes().min(room);
            buffer.copy_from(name.as_ptr(), length);
            *buffer.add(length) = 0;
        }
    }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32) {
        *value = attribute_value(attribute as usize)? as i32;
    }
    fn cuDeviceTotalMem_v2(bytes: *mut usize) { *bytes = heap::CAPACITY }

    fn cuDevicePrimaryCtxRetain(context: *mut usize) { *context = HANDLE }
    fn cuDevicePrimaryCtxRelease_v2() {}
    fn cuCtxGetCurrent(context: *mut usize) { *context = HANDLE }
    fn cuCtxSetCurrent() {}
    fn cuCtxSetFlags() {}
    fn cuCtxSynchronize() {}
    fn cuCtxDestroy_v2() {}
}
