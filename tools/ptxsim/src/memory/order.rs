//! Finds races between streams, under `PTXSIM_STREAM_RACES=1`.
//!
//! Each thread has a stream of its own, as under Candle's `new_cuda`. What it
//! writes is on its way until it waits for the device or records an event.

use crate::Result;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

thread_local! {
    static FLUSHES: Arc<AtomicU64> = Arc::default();
}

/// Makes this thread's writes so far safe for the others to use.
pub fn flush() {
    let _ = FLUSHES.try_with(|flushes| flushes.fetch_add(1, SeqCst));
}

/// The writer's count of flushes, and its value at the write.
#[derive(Default)]
pub struct LastWrite(Option<(Arc<AtomicU64>, u64)>);

impl LastWrite {
    pub fn now() -> Self {
        Self(FLUSHES.try_with(|flushes| (Arc::clone(flushes), flushes.load(SeqCst))).ok())
    }

    pub fn require_visible(&self) -> Result<()> {
        let Some((writer, flushes)) = &self.0 else { return Ok(()) };
        let is_visible =
            writer.load(SeqCst) > *flushes || FLUSHES.with(|own| Arc::ptr_eq(own, writer));
        if is_visible || std::env::var_os("PTXSIM_STREAM_RACES").is_none_or(|value| value == "0") {
            return Ok(());
        }
        Err("race between streams: another thread wrote this buffer, and has not waited for the device since".into())
    }
}
