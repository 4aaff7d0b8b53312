//! The vector loop under every CPU kernel, and the macros that kernels call it through.
//!
//! In each macro the closure's parameters name slices of equal length that are in scope, and
//! inside the closure they stand for one vector of each. The ragged end is loaded with zeros past
//! it, and whatever the closure makes of those lanes is neither stored nor summed.

use fearless_simd::Simd;

use super::slices::Slices;
use crate::cpu::buffer::Writer;
use crate::cpu::simd::intrinsics::{AHEAD_BYTES, load_prefix, prefetch};
use crate::cpu::simd::{Mask, Real, Stored, Vector, is_sse2};

/// `sum!(simd, |x, y| [x * y])`: the sums of the terms, lane by lane.
macro_rules! sum {
    ($simd:expr, |$($input:ident),+| $terms:expr) => {
        $crate::cpu::sweep::update_slices(
            $simd, [], ($(&$input[..],)+), #[inline(always)] |[], [$($input),+]| ([], $terms))
    };
}

/// `map!(simd, [writer], |x, y| [x * y])`: appends one result to each writer. Given one writer
/// without brackets, it appends each result in turn to that.
macro_rules! map {
    ($simd:expr, $writer:ident, |$($input:ident),+| $results:expr) => {
        $crate::cpu::sweep::map_in_turn(
            $simd, &mut *$writer, ($(&$input[..],)+), #[inline(always)] |[$($input),+]| $results)
    };
    ($simd:expr, [$($writer:expr),+], |$($input:ident),+| $results:expr) => {
        $crate::cpu::sweep::map_slices(
            $simd, [$(&mut *$writer),+], ($(&$input[..],)+), #[inline(always)] |[$($input),+]| $results)
    };
}

/// `update!(simd, [total], |x| ([total + x], [x]))`: replaces the values of the slices in
/// brackets, and returns the sums of the second list.
macro_rules! update {
    ($simd:expr, [$($target:ident),+], || $results:expr) => {
        $crate::cpu::update!($simd, [$($target),+], | | $results)
    };
    ($simd:expr, [$($target:ident),+], |$($input:ident),*| $results:expr) => {
        $crate::cpu::sweep::update_slices(
            $simd, [$(&mut $target[..]),+], ($(&$input[..],)*),
            #[inline(always)] |#[allow(unused_variables)] [$($target),+], [$($input),*]| $results)
    };
}

/// `let (y, [total]) = stage!(simd, writer, |x| ([x * x], [x]))`: like `update!` into new values,
/// which are [`Staged`] for the writer.
macro_rules! stage {
    ($simd:expr, $writer:expr, |$($input:ident),+| $results:expr) => {
        $crate::cpu::sweep::Staged::new(
            $simd, &mut *$writer, ($(&$input[..],)+), #[inline(always)] |_, [$($input),+]| $results)
    };
}

/// `finish!(simd, |staged, x| [staged * x])`: appends the result in place of the staged values.
macro_rules! finish {
    ($simd:expr, |$staged:ident $(, $input:ident)*| $result:expr) => {
        $staged.finish(
            $simd, ($(&$input[..],)*), #[inline(always)] |[$staged], [$($input),*]| ($result, []))
    };
}

pub(crate) use {finish, map, stage, sum, update};

#[inline(always)]
pub(crate) fn map_slices<S: Simd, A: Real, T: Stored<Real = A>, const I: usize, const O: usize>(
    simd: S,
    mut writers: [&mut Writer<'_, T>; O],
    inputs: impl Slices<A, I>,
    f: impl Fn([Vector<S, A>; I]) -> [Vector<S, A>; O],
) {
    let len = inputs.lens()[0];
    let mut outputs = [std::ptr::null_mut(); O];
    for (output, writer) in outputs.iter_mut().zip(&mut writers) {
        *output = writer.reserve(len);
    }
    // SAFETY: each pointer has room for `len` values, which are written and never read.
    unsafe {
        sweep(
            simd,
            len,
            None,
            outputs,
            inputs,
            #[inline(always)]
            |_, inputs| (f(inputs), []),
        );
        for writer in writers {
            writer.commit(len);
        }
    }
}

#[inline(always)]
pub(crate) fn map_in_turn<S: Simd, A: Real, T: Stored<Real = A>, const I: usize, const O: usize>(
    simd: S,
    writer: &mut Writer<'_, T>,
    inputs: impl Slices<A, I>,
    f: impl Fn([Vector<S, A>; I]) -> [Vector<S, A>; O],
) {
    let len = inputs.lens()[0];
    let room = writer.reserve(O * len);
    let outputs = std::array::from_fn(|part| room.wrapping_add(part * len));
    // SAFETY: each pointer has room for `len` values, which are written and never read.
    unsafe {
        sweep(
            simd,
            len,
            None,
            outputs,
            inputs,
            #[inline(always)]
            |_, inputs| (f(inputs), []),
        );
        writer.commit(O * len);
    }
}

#[inline(always)]
pub(crate) fn update_slices<S: Simd, A: Real, const I: usize, const O: usize, const K: usize>(
    simd: S,
    targets: [&mut [A]; O],
    inputs: impl Slices<A, I>,
    f: impl Fn([Vector<S, A>; O], [Vector<S, A>; I]) -> ([Vector<S, A>; O], [Vector<S, A>; K]),
) -> [Vector<S, A>; K] {
    let len = targets.first().map_or_else(|| inputs.lens()[0], |target| target.len());
    let mut outputs = [std::ptr::null_mut(); O];
    for (output, target) in outputs.iter_mut().zip(targets) {
        assert_eq!(target.len(), len);
        *output = target.as_mut_ptr();
    }
    // SAFETY: each target is an exclusive, initialised slice of `len` values.
    unsafe { sweep(simd, len, Some(outputs), outputs, inputs, f) }
}

/// Values of the compute type that await a second pass. They lie in the output if that has their type,
/// so that the first pass, which has the arithmetic, also waits for that memory.
#[must_use]
pub(crate) struct Staged<'w, 'a, T: Stored> {
    writer: &'w mut Writer<'a, T>,
    room: *mut T,
    values: *mut T::Real,
    len: usize,
}

impl<'w, 'a, A: Real, T: Stored<Real = A>> Staged<'w, 'a, T> {
    #[inline(always)]
    pub fn new<S: Simd, const I: usize, const K: usize>(
        simd: S,
        writer: &'w mut Writer<'a, T>,
        inputs: impl Slices<A, I>,
        f: impl Fn([Vector<S, A>; 1], [Vector<S, A>; I]) -> ([Vector<S, A>; 1], [Vector<S, A>; K]),
    ) -> (Self, [Vector<S, A>; K]) {
        let len = inputs.lens()[0];
        let room = writer.reserve(len);
        let values = if T::DTYPE == A::DTYPE { room.cast() } else { writer.unrounded(len) };
        // SAFETY: there is room for `len` values.
        let sums = unsafe { sweep(simd, len, None, [values], inputs, f) };
        (Self { writer, room, values, len }, sums)
    }

    #[inline(always)]
    pub fn finish<S: Simd, const I: usize>(
        self,
        simd: S,
        inputs: impl Slices<A, I>,
        f: impl Fn([Vector<S, A>; 1], [Vector<S, A>; I]) -> ([Vector<S, A>; 1], [Vector<S, A>; 0]),
    ) {
        // SAFETY: `new` has written the values, and this sweep fills the room that it reserved.
        unsafe {
            sweep(simd, self.len, Some([self.values]), [self.room], inputs, f);
            self.writer.commit(self.len);
        }
    }
}

impl<A: Real> Staged<'_, '_, A> {
    /// Appends the values after `change` has seen them.
    #[inline(always)]
    pub fn finish_with(self, change: impl FnOnce(&mut [A])) {
        // SAFETY: `new` has written the values into the room that it reserved.
        unsafe {
            change(std::slice::from_raw_parts_mut(self.room, self.len));
            self.writer.commit(self.len);
        }
    }
}

/// The largest value in each lane. NaN may or may not win.
#[inline(always)]
pub(crate) fn lane_max<S: Simd, T: Stored>(simd: S, values: &[T]) -> Vector<S, T::Real> {
    let whole = values.chunks_exact(T::LANES);
    let mut largest = Vector::splat(simd, f64::NEG_INFINITY);
    if let rest @ [_, ..] = whole.remainder() {
        largest = Mask::prefix(simd, rest.len()).select(T::load_prefix(simd, rest), largest);
    }
    for chunk in whole {
        largest = largest.max(T::load(simd, chunk));
    }
    largest
}

/// Vectors summed apart before they join the total, which keeps long sums accurate.
const RUN: usize = 32;

/// # Safety
/// Each output is valid for `len` writes, and each of `olds`, which may be the same, for as many reads.
#[inline(always)]
#[expect(
    clippy::needless_range_loop,
    reason = "iterator closures would not inherit the target features"
)]
unsafe fn sweep<
    S: Simd,
    A: Real,
    T: Stored<Real = A>,
    Inputs: Slices<A, I>,
    const I: usize,
    const O: usize,
    const K: usize,
>(
    simd: S,
    len: usize,
    olds: Option<[*mut A; O]>,
    outputs: [*mut T; O],
    inputs: Inputs,
    f: impl Fn([Vector<S, A>; O], [Vector<S, A>; I]) -> ([Vector<S, A>; O], [Vector<S, A>; K]),
) -> [Vector<S, A>; K] {
    if const { is_sse2::<S>() && (Inputs::HAS_HALVES || size_of::<T>() == 2) } {
        unreachable!("`with_stored!` has SSE2 widen its blocks");
    }
    for input_len in inputs.lens() {
        assert!(input_len == len);
    }
    let zero = Vector::splat(simd, 0.0);
    let (mut at, mut totals, mut sums) = (0, [zero; K], [zero; K]);
    // Handles the `count` values from `at` on, where `ragged` says that they are fewer than a vector.
    macro_rules! step {
        ($count:expr, $ragged:expr) => {{
            let (count, ragged, mut old) = ($count, $ragged, [zero; O]);
            // SAFETY: `at + count` is at most `len`.
            let loaded = unsafe { inputs.load(simd, at, count, ragged) };
            if let Some(olds) = olds {
                for o in 0..O {
                    // SAFETY: as above, and the caller allows reads.
                    let values = unsafe { std::slice::from_raw_parts(olds[o].add(at), count) };
                    old[o] = if ragged { load_prefix(simd, values) } else { A::load(simd, values) };
                }
            }
            let (results, terms) = f(old, loaded);
            for o in 0..O {
                // SAFETY: as above, for writes.
                unsafe {
                    match ragged {
                        true => T::write_prefix(results[o], outputs[o].add(at), count),
                        false => T::write(results[o], outputs[o].add(at)),
                    }
                }
            }
            for k in 0..K {
                sums[k] = sums[k]
                    + if ragged {
                        Mask::prefix(simd, count).select(terms[k], 0.0)
                    } else {
                        terms[k]
                    };
            }
            at += count;
        }};
    }
    while at < len {
        let end = if K == 0 { len } else { len.min(at + RUN * A::LANES) };
        // A second copy of the kernel keeps the ragged end out of the main loop, at a price in
        // build time that f64 and the baseline x86 instructions do not repay.
        if const { A::IS_DOUBLE || is_sse2::<S>() } {
            while at < end {
                step!(A::LANES.min(end - at), end - at < A::LANES);
            }
        } else {
            while at + A::LANES <= end {
                inputs.prefetch(at, AHEAD_BYTES);
                for o in 0..O {
                    prefetch(outputs[o].wrapping_add(at).wrapping_byte_add(AHEAD_BYTES));
                }
                step!(A::LANES, false);
            }
            if at < end {
                step!(end - at, true);
            }
        }
        for k in 0..K {
            (totals[k], sums[k]) = (totals[k] + sums[k], zero);
        }
    }
    totals
}
