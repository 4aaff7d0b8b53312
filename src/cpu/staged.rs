//! Output that takes two passes, such as a softmax, which must sum its values before it scales them.

use super::stored::Slices;
use super::sweep::sweep;
use super::{Real, Simd, Stored, Vector, Writer};

/// `let (y, [total]) = stage!(simd, writer, |x| ([x * x], [x]))`: like `update!` into new values,
/// which are [`Staged`] for the writer.
macro_rules! stage {
    ($simd:expr, $writer:expr, |$($input:ident),+| $results:expr) => {
        $crate::cpu::Staged::new(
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
pub(crate) use {finish, stage};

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
