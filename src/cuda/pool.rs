//! The driver's pool of device memory.

use candle_core::cuda::cudarc::driver::{DriverError, result, sys};

/// By default, each wait for a device gives all of its free memory back to the system.
pub(crate) fn keep_freed_memory() -> Result<(), DriverError> {
    result::init()?;
    for ordinal in 0..result::device::get_count()? {
        let (device, mut pool, mut all) =
            (result::device::get(ordinal)?, std::ptr::null_mut(), u64::MAX);
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pointers are to locals, and this attribute is a u64.
        unsafe {
            sys::cuDeviceGetDefaultMemPool(&mut pool, device).result()?;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut all).cast()).result()?;
        }
    }
    Ok(())
}
