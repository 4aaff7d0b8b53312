//! Reading parts of an input, and widening them if they are of a half type.

use half::{bf16, f16};

use super::scratch::to_cache_line;
use crate::cpu::simd::intrinsics::prefetch;
use crate::cpu::simd::{Half, Stored};

/// One thread's view of an [`Input`](super::Input).
pub(crate) struct Reader<'a, T> {
    pub(super) elements: Elements<'a, T>,
    staging: Vec<T>,
}

#[derive(Clone, Copy)]
pub(in crate::cpu) enum Elements<'a, T> {
    Same(&'a [T]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
    Absent,
}

impl<'a, T: Stored> Reader<'a, T> {
    pub(in crate::cpu) fn new(elements: Elements<'a, T>) -> Self {
        Self { elements, staging: Vec::new() }
    }

    /// `len` elements from `start` on.
    #[inline(always)]
    pub fn read(&mut self, start: usize, len: usize) -> &[T] {
        match self.elements {
            Elements::Same(values) => &values[start..][..len],
            Elements::F16(halves) => self.widened(&halves[start..][..len]),
            Elements::BF16(halves) => self.widened(&halves[start..][..len]),
            Elements::Absent => &[],
        }
    }

    #[inline(never)]
    fn widened<H: Half>(&mut self, halves: &[H]) -> &[T] {
        if self.staging.len() < halves.len() + T::LANES {
            self.staging.resize(halves.len() + T::LANES, T::zero());
        }
        let start = to_cache_line(self.staging.as_ptr());
        let aligned = &mut self.staging[start..][..halves.len()];
        H::widen(halves, aligned);
        aligned
    }

    /// Starts to fetch `len` elements from `start` on, which need not exist.
    #[inline]
    pub fn prefetch(&self, start: usize, len: usize) {
        fn lines<E>(values: &[E], start: usize, len: usize) {
            let from = values.as_ptr().wrapping_add(start);
            (0..len).step_by(64 / size_of::<E>()).for_each(|at| prefetch(from.wrapping_add(at)));
        }
        match self.elements {
            Elements::Same(values) => lines(values, start, len),
            Elements::F16(halves) => lines(halves, start, len),
            Elements::BF16(halves) => lines(halves, start, len),
            Elements::Absent => {}
        }
    }
}
