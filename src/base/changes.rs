//! When the crate last changed each storage in place, so that a backward can refuse values that are
//! no longer those of its forward.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::{Result, Tensor, bail};

use super::lock;

/// How many changes there have been.
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// By the address of a storage. An entry that outlives its storage does no harm: whatever is made at
/// that address is saved at a later time.
static CHANGED_AT: Mutex<BTreeMap<usize, u64>> = Mutex::new(BTreeMap::new());

/// The same for a tensor and all its views, while one of them lives.
pub(crate) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

/// Call this before changing a tensor that users can hold.
pub(crate) fn note_change(tensor: &Tensor) {
    let address = storage_address(tensor);
    lock(&CHANGED_AT).insert(address, CLOCK.fetch_add(1, Ordering::SeqCst) + 1);
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Moment(u64);

impl Moment {
    pub fn now() -> Self {
        Self(CLOCK.load(Ordering::SeqCst))
    }

    /// Fails if one of the tensors that `op` has held since this moment has changed.
    pub fn require_unchanged<'a>(
        self,
        op: &str,
        saved: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<()> {
        if self == Self::now() {
            return Ok(());
        }
        for tensor in saved {
            let address = storage_address(tensor);
            if lock(&CHANGED_AT).get(&address).is_some_and(|&time| time > self.0) {
                bail!(
                    "{op}: a tensor of shape {:?} that backward needs was changed in place after forward, by an optimizer's step or as a running statistic; expected every backward before the step, or a new forward after it",
                    tensor.dims()
                )
            }
        }
        Ok(())
    }
}
