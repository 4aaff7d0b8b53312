//! The one place that decides which threads run a kernel.
//!
//! Candle's elementwise ops run on its barrier pool, whose workers spin between calls. A second
//! pool would fight them for the cores, so kernels use that pool too. A caller inside a rayon pool
//! has chosen its threads, and gets those.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;

use crate::base::{lock, modes};

/// Below this many elements, waking a worker costs more than it saves.
const MIN_PARALLEL_WORK: usize = 96 * 1024;

/// A bound on the bytes that a job takes while it waits, with its writers.
pub(crate) const BYTES_PER_JOB: usize = 2048;

/// The barrier pool serves one caller at a time, and deadlocks if that caller nests.
static BARRIER_POOL_BUSY: AtomicBool = AtomicBool::new(false);

/// Runs `task` on each job. `work` is the total element count.
///
/// Tasks are trait objects so that this is not compiled again for every kernel.
pub(crate) fn run<J: Send>(work: usize, jobs: Vec<J>, task: &(dyn Fn(usize, J) + Sync)) {
    if jobs.len() < 2 || !is_worth_threads(work) {
        return jobs.into_iter().enumerate().for_each(|(index, job)| task(index, job));
    }
    let slots: Vec<_> = jobs.into_iter().map(|job| Mutex::new(Some(job))).collect();
    for_each_index(slots.len(), &|index| {
        lock(&slots[index]).take().map_or((), |job| task(index, job))
    });
}

/// Like [`run`], and returns the results in job order.
pub(crate) fn map<J: Send, R: Send>(
    work: usize,
    jobs: Vec<J>,
    task: &(dyn Fn(usize, J) -> R + Sync),
) -> Vec<R> {
    let mut results: Vec<Option<R>> = jobs.iter().map(|_| None).collect();
    run(work, jobs.into_iter().zip(&mut results).collect(), &|index, (job, result)| {
        *result = Some(task(index, job))
    });
    results.into_iter().flatten().collect()
}

fn is_worth_threads(work: usize) -> bool {
    work >= MIN_PARALLEL_WORK
}

/// How many threads would share so many jobs.
pub(crate) fn threads_for(jobs: usize, work: usize) -> usize {
    if is_worth_threads(work) { threads().min(jobs) } else { 1 }
}

/// How many threads [`run`] would use now.
fn threads() -> usize {
    match rayon::current_thread_index() {
        Some(_) => rayon::current_num_threads(),
        None if BARRIER_POOL_BUSY.load(Ordering::Relaxed) => 1,
        None => candle_core::utils::barrier_pool().n_workers() + 1,
    }
}

fn for_each_index(count: usize, task: &(dyn Fn(usize) + Sync)) {
    if rayon::current_thread_index().is_some() {
        return modes::hidden(|| (0..count).into_par_iter().for_each(task));
    }
    if BARRIER_POOL_BUSY.swap(true, Ordering::Acquire) {
        return (0..count).for_each(task);
    }
    // A panic that crossed the pool would poison it for all of Candle.
    let panic = Mutex::new(None);
    candle_core::utils::barrier_pool().execute_chunked(count, |indices| {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| indices.for_each(task))) {
            *lock(&panic) = Some(payload);
        }
    });
    BARRIER_POOL_BUSY.store(false, Ordering::Release);
    if let Some(payload) = lock(&panic).take() {
        resume_unwind(payload);
    }
}
