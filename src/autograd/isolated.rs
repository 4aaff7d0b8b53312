//! Runs a checkpoint's segment where no other task can see its modes.
//!
//! While one of Candle's ops waits for rayon, a worker runs other tasks of its pool, on the same thread
//! and so in the same state. So a worker hands its segment to a pool that has no other work, and blocks.
//! A plain thread would not do: Candle would send its work to the global pool, whose workers may all be
//! blocked here.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{Error, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::base::lock;
use crate::base::modes::ThreadState;
use crate::base::pauses::Pauses;

static IDLE: Mutex<Vec<ThreadPool>> = Mutex::new(Vec::new());
static BUSY: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static SERVES_A_SEGMENT: Cell<bool> = const { Cell::new(false) };
}

/// Runs `segment` in `state`. CUDA work must stay with this thread's stream, and never waits for rayon.
pub(super) fn isolated<T: Send>(
    state: ThreadState,
    may_use_cuda: bool,
    segment: impl FnOnce() -> T + Send,
) -> Result<T> {
    let shares_its_thread =
        rayon::current_thread_index().is_some() && rayon::current_num_threads() > 1;
    if !shares_its_thread || may_use_cuda || SERVES_A_SEGMENT.get() {
        return Ok(state.enter(segment));
    }
    // The segments that run at once share out the threads that the caller chose.
    let threads =
        (rayon::current_num_threads() / (BUSY.fetch_add(1, Ordering::Relaxed) + 1)).max(1);
    let pauses = Pauses::of_this_thread();
    let outcome = pool_of(threads).and_then(|pool| {
        // `install` from this thread would go on taking other tasks, each of which would come here too.
        let outcome = std::thread::scope(|scope| {
            let waiter = std::thread::Builder::new()
                .spawn_scoped(scope, || pool.install(|| pauses.lend(|| state.enter(segment))));
            Ok(waiter?.join())
        });
        lock(&IDLE).push(pool);
        outcome
    });
    BUSY.fetch_sub(1, Ordering::Relaxed);
    Ok(outcome?.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}

fn pool_of(threads: usize) -> Result<ThreadPool> {
    let mut idle = lock(&IDLE);
    if let Some(at) = idle.iter().position(|pool| pool.current_num_threads() == threads) {
        return Ok(idle.swap_remove(at));
    }
    let builder = ThreadPoolBuilder::new().num_threads(threads).stack_size(8 << 20);
    builder.start_handler(|_| SERVES_A_SEGMENT.set(true)).build().map_err(Error::wrap)
}
