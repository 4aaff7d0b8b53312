//! Streams and events. Work is done by the time its call returns, so a wait only counts, and orders streams.

use super::{INVALID_VALUE, fail};
use crate::counts::{self, Call};
use crate::lock;
use crate::memory::order;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

/// When the event was last recorded.
pub type Event = Mutex<Option<Instant>>;

/// cudarc tells streams apart by handle. The driver reserves 0 to 2 for its default streams.
fn new_stream() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(3);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn wait() {
    counts::record(Call::Wait);
    order::flush();
}

export! {
    fn cuCtxSynchronize() { wait() }
    fn cuStreamCreate(stream: *mut usize) { *stream = new_stream() }
    fn cuStreamCreateWithPriority(stream: *mut usize) { *stream = new_stream() }
    fn cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) {
        (*least, *greatest) = (0, 0);
    }
    fn cuStreamQuery() {}
    fn cuStreamSynchronize() { wait() }
    fn cuStreamWaitEvent() {}
    fn cuStreamIsCapturing(_stream: usize, status: *mut u32) { *status = 0 }
    fn cuStreamDestroy_v2() {}

    fn cuEventCreate(event: *mut *mut Event) { *event = Box::into_raw(Box::default()) }
    fn cuEventRecord(event: *const Event) {
        *lock(&*event) = Some(Instant::now());
        order::flush();
    }
    fn cuEventQuery() {}
    fn cuEventSynchronize() { wait() }
    /// Gives the time that the host took, which says nothing about a GPU.
    fn cuEventElapsedTime(milliseconds: *mut f32, start: *const Event, end: *const Event) {
        let [Some(start), Some(end)] = [start, end].map(|event| *lock(&*event)) else {
            return fail(INVALID_VALUE, "an event was never recorded");
        };
        *milliseconds = (end - start).as_secs_f32() * 1e3;
    }
    fn cuEventDestroy_v2(event: *mut Event) { drop(Box::from_raw(event)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuEventElapsedTime_v2(
    milliseconds: *mut f32,
    start: *const Event,
    end: *const Event,
) -> u32 {
    // SAFETY: the contract is the same.
    unsafe { cuEventElapsedTime(milliseconds, start, end) }
}
