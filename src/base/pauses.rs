//! When a thread was inside `no_grad`.
//!
//! Candle's own ops know nothing of that mode, and track a variable all the same. So each thread keeps
//! the spans of time in which it had paused recording, and what it made in one counts as a constant.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use super::{Moment, lock};

/// A thread remembers this many pauses, in 1 MiB.
pub(crate) const REMEMBERED: usize = 1 << 16;

/// What a thread was doing at some moment.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Activity {
    Recording,
    /// For this whole span.
    Paused(Range<Moment>),
    /// More than [`REMEMBERED`] pauses have followed.
    Forgotten,
}

#[derive(Default)]
struct Log {
    paused_since: Option<Moment>,
    /// The oldest first.
    ended: VecDeque<Range<Moment>>,
    forgotten: Option<Range<Moment>>,
}

/// The pauses of one thread.
#[derive(Clone)]
pub(crate) struct Pauses {
    pub owner: ThreadId,
    log: Arc<Mutex<Log>>,
}

impl Default for Pauses {
    fn default() -> Self {
        Self { owner: std::thread::current().id(), log: Arc::default() }
    }
}

thread_local! {
    static OF_THIS_THREAD: RefCell<Pauses> = RefCell::default();
}

impl Pauses {
    pub fn of_this_thread() -> Self {
        OF_THIS_THREAD.try_with(|pauses| pauses.borrow().clone()).unwrap_or_default()
    }

    /// Makes these the pauses of this thread while it does `work` for their owner, who waits.
    pub fn lend<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Pauses);

        impl Drop for Restore {
            fn drop(&mut self) {
                OF_THIS_THREAD.set(self.0.clone());
            }
        }

        let _restore = Restore(OF_THIS_THREAD.replace(self));
        work()
    }

    pub(super) fn begin(&self) {
        lock(&self.log).paused_since = Some(Moment::now());
    }

    pub(super) fn end(&self) {
        let mut log = lock(&self.log);
        let Some(start) = log.paused_since.take() else { return };
        let end = Moment::now();
        // No tensor was made in between two moments that follow each other.
        let adjoin = |earlier: Moment, later: Moment| earlier.0 + 1 == later.0;
        match log.ended.back_mut() {
            Some(last) if adjoin(last.end, start) => last.end = end,
            _ if adjoin(start, end) => {}
            _ => log.remember(start..end),
        }
    }

    pub fn activity_at(&self, moment: Moment) -> Activity {
        let log = lock(&self.log);
        if let Some(start) = log.paused_since.filter(|&start| start < moment) {
            return Activity::Paused(start..Moment::now());
        }
        if log.forgotten.as_ref().is_some_and(|span| span.contains(&moment)) {
            return Activity::Forgotten;
        }
        match log.ended.get(log.ended.partition_point(|pause| pause.end < moment)) {
            Some(pause) if pause.contains(&moment) => Activity::Paused(pause.clone()),
            _ => Activity::Recording,
        }
    }
}

impl Log {
    fn remember(&mut self, pause: Range<Moment>) {
        if self.ended.len() == REMEMBERED
            && let Some(oldest) = self.ended.pop_front()
        {
            self.forgotten.get_or_insert(oldest.clone()).end = oldest.end;
        }
        self.ended.push_back(pause);
    }
}
