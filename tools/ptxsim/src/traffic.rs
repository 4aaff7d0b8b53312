//! Each thread's log of the global-memory traffic that its launches and downloads caused.

use std::cell::RefCell;
use std::fmt::{self, Write};

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub loaded: u64,
    pub stored: u64,
    pub distinct_loaded: u64,
    /// 32-byte sectors, summed over warp-level requests.
    pub sectors: u64,
    pub warps_per_block: u64,
    pub blocks: u64,
}

impl fmt::Display for Traffic {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { loaded, stored, distinct_loaded, sectors, warps_per_block, blocks } = self;
        write!(
            formatter,
            "{loaded} {stored} {distinct_loaded} {sectors} {warps_per_block} {blocks}"
        )
    }
}

thread_local! {
    /// `None` until the thread first asks, so that a log nobody reads does not grow.
    static LOG: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub fn record(name: &str, traffic: Traffic) {
    // This fails only while the thread is exiting, when nobody can read the log any more.
    let _ =
        LOG.try_with(|log| log.borrow_mut().as_mut().map(|log| writeln!(log, "{name} {traffic}")));
}

/// Hands the log to `consume` and clears it, if it fits in `capacity`. Returns its length.
pub fn take(capacity: usize, consume: impl FnOnce(&[u8])) -> usize {
    LOG.with_borrow_mut(|log| {
        let log = log.get_or_insert_default();
        let length = log.len();
        if (1..=capacity).contains(&length) {
            consume(log.as_bytes());
            log.clear();
        }
        length
    })
}
