//! When a thread was inside `no_grad`.
//!
//! Candle's own ops know nothing of that mode, and track a variable all the same. So each thread keeps
//! the spans of time in which it had paused recording, and what it made in one counts as a constant.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::{Moment, lock};

/// A thread remembers this many pauses, in 1.5 MB.
pub(crate) const REMEMBERED: usize = 1 << 16;

/// When any thread last recorded one of the crate's ops.
static LAST_RECORDED: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn note_recorded(moment: Moment) {
    LAST_RECORDED.fetch_max(moment.0, Ordering::Relaxed);
}

/// What a thread was doing at some moment.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Activity {
    Recording,
    Paused,
    /// It had paused for this span, while another thread went on recording. A tensor of that time may
    /// come from either.
    PausedBesideOthers(Range<Moment>),
    /// More than [`REMEMBERED`] pauses have followed.
    Forgotten,
}

struct Pause {
    span: Range<Moment>,
    is_beside_others: bool,
}

impl Pause {
    fn until_now(start: Moment) -> Self {
        let is_beside_others = LAST_RECORDED.load(Ordering::Relaxed) > start.0;
        Self { span: start..Moment::now(), is_beside_others }
    }

    fn activity(&self) -> Activity {
        match self.is_beside_others {
            true => Activity::PausedBesideOthers(self.span.clone()),
            false => Activity::Paused,
        }
    }
}

#[derive(Default)]
struct Log {
    paused_since: Option<Moment>,
    /// The oldest first.
    ended: VecDeque<Pause>,
    forgotten: Option<Range<Moment>>,
}

/// The pauses of one thread.
#[derive(Clone, Default)]
pub(crate) struct Pauses(Arc<Mutex<Log>>);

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
        lock(&self.0).paused_since = Some(Moment::now());
    }

    pub(super) fn end(&self) {
        let mut log = lock(&self.0);
        let Some(pause) = log.paused_since.take().map(Pause::until_now) else { return };
        // No tensor was made in between two moments that follow each other.
        let adjoin = |earlier: Moment, later: Moment| earlier.0 + 1 == later.0;
        match log.ended.back_mut() {
            Some(last) if adjoin(last.span.end, pause.span.start) => {
                last.span.end = pause.span.end;
                last.is_beside_others |= pause.is_beside_others;
            }
            _ if adjoin(pause.span.start, pause.span.end) => {}
            _ => log.remember(pause),
        }
    }

    pub fn activity_at(&self, moment: Moment) -> Activity {
        let log = lock(&self.0);
        if let Some(start) = log.paused_since.filter(|&start| start < moment) {
            return Pause::until_now(start).activity();
        }
        if log.forgotten.as_ref().is_some_and(|span| span.contains(&moment)) {
            return Activity::Forgotten;
        }
        match log.ended.get(log.ended.partition_point(|pause| pause.span.end < moment)) {
            Some(pause) if pause.span.contains(&moment) => pause.activity(),
            _ => Activity::Recording,
        }
    }
}

impl Log {
    fn remember(&mut self, pause: Pause) {
        if self.ended.len() == REMEMBERED
            && let Some(Pause { span: oldest, .. }) = self.ended.pop_front()
        {
            self.forgotten.get_or_insert(oldest.clone()).end = oldest.end;
        }
        self.ended.push_back(pause);
    }
}
