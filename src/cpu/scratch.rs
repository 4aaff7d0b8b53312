//! Working memory that a thread keeps between jobs, so that it is neither zeroed nor faulted in again.

use std::any::Any;
use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use super::Real;

/// Larger buffers are freed.
const MAX_KEPT_BYTES: usize = 1 << 20;

thread_local! {
    static SPARE: RefCell<Vec<Box<dyn Any>>> = RefCell::default();
}

/// Values left by an earlier job, starting on a cache line.
pub(super) struct Scratch<A: Real> {
    values: Vec<A>,
    start: usize,
    len: usize,
}

impl<A: Real> Scratch<A> {
    pub fn new(len: usize) -> Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
        let mut values: Vec<A> =
            spare.and_then(|any| Some(*any.downcast().ok()?)).unwrap_or_default();
        if values.len() < len + A::LANES {
            values = vec![A::default(); len + A::LANES];
        }
        Self { start: values.as_ptr().align_offset(64).min(A::LANES), values, len }
    }
}

impl<A: Real> Drop for Scratch<A> {
    fn drop(&mut self) {
        let values = std::mem::take(&mut self.values);
        if size_of_val(&values[..]) <= MAX_KEPT_BYTES {
            // This fails only while the thread ends.
            let _ = SPARE.try_with(|spare| spare.borrow_mut().push(Box::new(values)));
        }
    }
}

impl<A: Real> Deref for Scratch<A> {
    type Target = [A];

    fn deref(&self) -> &[A] {
        &self.values[self.start..][..self.len]
    }
}

impl<A: Real> DerefMut for Scratch<A> {
    fn deref_mut(&mut self) -> &mut [A] {
        &mut self.values[self.start..][..self.len]
    }
}
