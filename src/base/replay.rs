//! Lets a checkpointed segment run twice: the second run reuses the random draws of the first, and
//! skips its side effects.

use std::cell::RefCell;
use std::collections::VecDeque;

use candle_core::{Result, Tensor, bail};

/// A segment's random tensors, in the order of their use.
pub(crate) type Draws = VecDeque<Tensor>;

struct Run {
    replays: bool,
    draws: Draws,
}

thread_local! {
    /// The segments that are running, outermost first.
    static RUNS: RefCell<Vec<Run>> = RefCell::default();
}

/// Ends a run, also after a panic.
struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        RUNS.with_borrow_mut(Vec::pop);
    }
}

fn run<T>(run: Run, segment: impl FnOnce() -> T) -> (T, Draws) {
    RUNS.with_borrow_mut(|runs| runs.push(run));
    let _running = Running;
    let result = segment();
    (
        result,
        RUNS.with_borrow_mut(|runs| runs.last_mut().map(|run| std::mem::take(&mut run.draws)))
            .unwrap_or_default(),
    )
}

pub(crate) fn record<T>(segment: impl FnOnce() -> T) -> (T, Draws) {
    run(Run { replays: false, draws: Draws::new() }, segment)
}

pub(crate) fn replay<T>(draws: Draws, segment: impl FnOnce() -> T) -> T {
    run(Run { replays: true, draws }, segment).0
}

pub(crate) fn is_replaying() -> bool {
    RUNS.with_borrow(|runs| runs.iter().any(|run| run.replays))
}

/// The result of `draw`, or in a replay what it gave the first time.
pub(crate) fn remembered(draw: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let earlier = RUNS.with_borrow_mut(|runs| {
        runs.iter_mut().rfind(|run| run.replays).map(|run| run.draws.pop_front())
    });
    let drawn = match earlier {
        None => draw()?,
        Some(Some(drawn)) => drawn,
        Some(None) => bail!(
            "checkpoint: the segment used dropout more often when it ran again, expected the same calls"
        ),
    };
    RUNS.with_borrow_mut(|runs| {
        runs.iter_mut()
            .rev()
            .take_while(|run| !run.replays)
            .for_each(|run| run.draws.push_back(drawn.clone()));
    });
    Ok(drawn)
}

/// Hides this thread's segments from the unrelated tasks that rayon may run on it during `wait`.
pub(crate) fn suspended(wait: impl FnOnce()) {
    let runs = RUNS.take();
    wait();
    RUNS.set(runs);
}
