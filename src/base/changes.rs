//! When the crate last changed each storage in place, so that a backward can refuse values that are
//! no longer those of its forward.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::Tensor;

use super::{Moment, lock};

/// The moment of the latest change of all.
static LATEST: AtomicUsize = AtomicUsize::new(0);

/// By the address of a storage. An entry that outlives its storage does no harm: whatever is made at
/// that address is saved at a later time.
static CHANGED_AT: Mutex<BTreeMap<usize, Moment>> = Mutex::new(BTreeMap::new());

/// The same for a tensor and all its views, while one of them lives.
pub(crate) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

/// Call this before changing a tensor that users can hold.
pub(crate) fn note_change(tensor: &Tensor) {
    let (address, now) = (storage_address(tensor), Moment::now());
    lock(&CHANGED_AT).insert(address, now);
    LATEST.fetch_max(now.0, Ordering::SeqCst);
}

pub(crate) fn has_changed_since(moment: Moment, tensor: &Tensor) -> bool {
    if LATEST.load(Ordering::SeqCst) < moment.0 {
        return false;
    }
    let address = storage_address(tensor);
    lock(&CHANGED_AT).get(&address).is_some_and(|&changed| changed > moment)
}
