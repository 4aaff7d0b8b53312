//! Each thread's count of the calls that cost a GPU's host its time.

use std::cell::Cell;

#[derive(Clone, Copy)]
pub enum Call {
    /// A kernel, or a product of cuBLAS.
    Launch,
    /// A memset, or a copy within the device.
    Fill,
    /// A download, or a synchronisation.
    Wait,
    Upload,
    Allocation,
}

thread_local! {
    static COUNTS: Cell<[u64; 5]> = const { Cell::new([0; 5]) };
    /// Calls are then counted and not carried out, so that a step of any size is quick. Downloads give zeros.
    pub static ONLY_COUNTING: Cell<bool> = const { Cell::new(false) };
}

/// Returns whether the call is to be carried out too.
pub fn record(call: Call) -> bool {
    let mut counts = COUNTS.get();
    counts[call as usize] += 1;
    COUNTS.set(counts);
    !ONLY_COUNTING.get()
}

/// The counts since the last time, in the order of [`Call`].
pub fn take() -> [u64; 5] {
    COUNTS.take()
}
