//! The one device and its context.

use super::{Failure, HANDLE, INVALID_DEVICE, NOT_SUPPORTED, fail};
use crate::exec::{MAX_BLOCK, MAX_GRID, MAX_OPT_IN_BYTES, MAX_SHARED_BYTES, MAX_THREADS};
use crate::memory::heap;
use crate::{Result, WARP_SIZE};
use std::ffi::c_char;
use std::sync::LazyLock;

// Of a multiprocessor, as on an A100.
pub(super) const RESIDENT_BLOCKS: usize = 32;
pub(super) const RESIDENT_THREADS: usize = 2048;
pub(super) const REGISTERS: usize = 64 << 10;
pub(super) const SHARED_BYTES: usize = 164 << 10;

fn setting(variable: &str, default: usize) -> usize {
    std::env::var(variable).ok().and_then(|text| text.parse().ok()).unwrap_or(default)
}

/// As in `sm_80`. The device is the one that Candle was told to compile for.
pub(super) static CAPABILITY: LazyLock<usize> = LazyLock::new(|| setting("CUDA_COMPUTE_CAP", 80));
static MULTIPROCESSORS: LazyLock<usize> = LazyLock::new(|| setting("PTXSIM_MULTIPROCESSORS", 132));

/// Each process has a GPU of its own, unless all are told to share one.
pub(super) fn uuid() -> [u8; 16] {
    (setting("PTXSIM_GPU_ID", std::process::id() as usize) as u128).to_le_bytes()
}

/// `attribute` is a `CUdevice_attribute`.
fn attribute_value(attribute: usize) -> Result<usize, Failure> {
    Ok(match attribute {
        1 => MAX_THREADS,
        2..=4 => MAX_BLOCK[attribute - 2] as usize,
        5..=7 => MAX_GRID[attribute - 5] as usize,
        8 => MAX_SHARED_BYTES,
        10 => WARP_SIZE,
        12 | 82 => REGISTERS,
        16 => *MULTIPROCESSORS,
        38 => 4 << 20, // Bytes of L2 cache.
        39 => RESIDENT_THREADS,
        75 => *CAPABILITY / 10,
        76 => *CAPABILITY % 10,
        81 => SHARED_BYTES,
        97 => MAX_OPT_IN_BYTES,
        106 => RESIDENT_BLOCKS,
        115 => 1, // Memory pools, which make cudarc allocate asynchronously.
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
    fn cuDeviceGetUuid(id: *mut [u8; 16]) { *id = uuid() }
    fn cuDeviceGetUuid_v2(id: *mut [u8; 16]) { *id = uuid() }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32) {
        *value = attribute_value(attribute as usize)? as i32;
    }
    fn cuDeviceTotalMem_v2(bytes: *mut usize) { *bytes = heap::CAPACITY }

    fn cuDevicePrimaryCtxRetain(context: *mut usize) { *context = HANDLE }
    fn cuDevicePrimaryCtxRelease_v2() {}
    fn cuCtxGetCurrent(context: *mut usize) { *context = HANDLE }
    fn cuCtxSetCurrent() {}
    fn cuCtxSetFlags() {}
    fn cuCtxDestroy_v2() {}
}
