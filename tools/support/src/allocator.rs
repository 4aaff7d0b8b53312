//! An allocator that counts, and that can run out.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::Result;

/// A test that calls the functions below makes this its `#[global_allocator]`.
pub struct Counting;

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static EVER: AtomicUsize = AtomicUsize::new(0);
static CAP: AtomicUsize = AtomicUsize::new(usize::MAX / 2);

/// The crate does not ask ahead for less than this, so such blocks may go a little past the cap.
const SMALL: usize = 8 << 20;
const SLACK: usize = 2 * SMALL;

// SAFETY: every call goes to the system's allocator unchanged, or fails.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = layout.size();
        if LIVE.load(Relaxed) + size > CAP.load(Relaxed) + if size < SMALL { SLACK } else { 0 } {
            return std::ptr::null_mut();
        }
        EVER.fetch_add(size, Relaxed);
        PEAK.fetch_max(LIVE.fetch_add(size, Relaxed) + size, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The most bytes that `work` holds at once, and the bytes that its result still holds.
pub fn bytes<T>(work: impl FnOnce() -> Result<T>) -> Result<(usize, usize)> {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    let _result = work()?;
    Ok((PEAK.load(Relaxed) - before, LIVE.load(Relaxed).saturating_sub(before)))
}

/// The bytes that `work` allocates in all.
pub fn all_bytes<T>(work: impl FnOnce() -> Result<T>) -> Result<usize> {
    let before = EVER.load(Relaxed);
    work()?;
    Ok(EVER.load(Relaxed) - before)
}

/// Runs `work` with so many bytes left.
pub fn with_only<T>(left: usize, work: impl FnOnce() -> T) -> T {
    let unlimited = CAP.swap(LIVE.load(Relaxed) + left, Relaxed);
    let result = work();
    CAP.store(unlimited, Relaxed);
    result
}
