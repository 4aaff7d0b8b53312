//! Asks the allocator for memory, and gets an error instead of an abort if there is none.

use candle_core::{DType, Result, bail};

/// An empty vector with room for `len` values, or an error if memory cannot hold them.
pub(crate) fn allocate<T>(len: usize) -> Result<Vec<T>> {
    let mut data = Vec::<T>::new();
    if data.try_reserve_exact(len).is_err() {
        bail!("cannot allocate {len} elements of {} bytes", size_of::<T>())
    }
    #[cfg(target_os = "linux")]
    advise_huge_pages(data.as_ptr().addr(), len * size_of::<T>());
    Ok(data)
}

/// Faulting in fresh 4 KiB pages costs several times more than a kernel's own work.
#[cfg(target_os = "linux")]
fn advise_huge_pages(address: usize, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let (start, end) =
        (address.next_multiple_of(HUGE_PAGE), (address + bytes) / HUGE_PAGE * HUGE_PAGE);
    if start < end {
        // SAFETY: the range lies in one allocation, and this advice changes no contents.
        unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_HUGEPAGE) };
    }
}

/// A process that cannot get this many bytes will abort soon in any case.
pub(crate) const WORTH_ASKING: usize = 8 << 20;

/// Fails unless `len` values of `dtype` could be allocated now.
pub(crate) fn require_room(len: usize, dtype: DType) -> Result<()> {
    let size = dtype.size_in_bytes();
    let (mut room, bytes) = (Vec::<u8>::new(), len.saturating_mul(size));
    if bytes >= WORTH_ASKING && room.try_reserve_exact(bytes).is_err() {
        bail!("cannot allocate {len} elements of {size} bytes")
    }
    // The optimiser may remove an allocation that nothing uses.
    std::hint::black_box(room);
    Ok(())
}

/// Whether glibc now keeps what is freed.
pub(crate) fn keep_freed_memory() -> bool {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // No block gets a mapping of its own, the heap never shrinks, and the heaps of other
        // threads, of 64 MiB each, are not unmapped when they fall empty.
        let settings =
            [(libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, -1), (libc::M_TOP_PAD, 64 << 20)];
        // SAFETY: `mallopt` takes the allocator's lock, and these settings change no live block.
        settings.into_iter().all(|(setting, value)| unsafe { libc::mallopt(setting, value) } == 1)
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    false
}
