//! Working memory that a thread keeps between jobs, so that it is neither zeroed nor faulted in again.

use std::any::Any;
use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use crate::cpu::simd::Stored;

/// Larger buffers are freed.
const MAX_KEPT_BYTES: usize = 3 << 19;

thread_local! {
    static SPARE: RefCell<Vec<Box<dyn Any>>> = RefCell::default();
}

/// How many values after `first` a cache line starts, but at most a vector's worth.
pub(crate) fn to_cache_line<T: Stored>(first: *const T) -> usize {
    first.align_offset(64).min(T::LANES)
}

/// Values left by an earlier job, starting on a cache line.
pub(crate) struct Scratch<A: Stored> {
    values: Vec<A>,
    start: usize,
    len: usize,
}

impl<A: Stored> Scratch<A> {
    pub fn new(len: usize) -> Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
        let mut values: Vec<A> =
            spare.and_then(|any| Some(*any.downcast().ok()?)).unwrap_or_default();
        if values.len() < len + A::LANES {
            values = vec![A::zero(); len + A::LANES];
        }
        Self { start: to_cache_line(values.as_ptr()), values, len }
    }
}

impl<A: Stored> Drop for Scratch<A> {
    fn drop(&mut self) {
        let values = std::mem::take(&mut self.values);
        if size_of_val(&values[..]) <= MAX_KEPT_BYTES {
            // This fails only while the thread ends.
            let _ = SPARE.try_with(|spare| spare.borrow_mut().push(Box::new(values)));
        }
    }
}

impl<A: Stored> Deref for Scratch<A> {
    type Target = [A];

    fn deref(&self) -> &[A] {
        &self.values[self.start..][..self.len]
    }
}

impl<A: Stored> DerefMut for Scratch<A> {
    fn deref_mut(&mut self) -> &mut [A] {
        &mut self.values[self.start..][..self.len]
    }
}
