//! What a kernel sees of a [`Walk`](super::Walk).
//!
//! Along the last dimension a strip is one row, reduced across the lanes of a vector. Along another
//! it is a vector's worth of neighbouring fibers, copied so that each has a lane to itself, or one
//! fiber copied into a row if it has few neighbours. The methods of [`Strip`] serve both kinds.

use crate::cpu::buffer::{Input, Writer};
use crate::cpu::simd::intrinsics::prefetch;
use crate::cpu::simd::{Real, Simd, Stored, Vector, vectorized};

#[derive(Clone, Copy)]
pub(crate) struct Strip {
    /// The index of the first fiber.
    pub first: usize,
    /// How many fibers the strip holds.
    pub count: usize,
    /// The distance between two elements of one fiber: 1 for a row, else the lane count.
    pub step: usize,
}

impl Strip {
    /// Turns sums by lane into each fiber's sum, in that fiber's lanes.
    #[inline(always)]
    pub fn sum<S: Simd, A: Real>(self, lanes: Vector<S, A>) -> Vector<S, A> {
        if self.step == 1 { Vector::splat(lanes.simd(), lanes.total()) } else { lanes }
    }

    #[inline(always)]
    pub fn max<S: Simd, T: Stored>(self, simd: S, values: &[T]) -> Vector<S, T::Real> {
        let lanes = super::sweep::lane_max(simd, values);
        if self.step == 1 { Vector::splat(simd, lanes.largest()) } else { lanes }
    }

    /// This strip's part of a list with one value per fiber.
    #[inline(always)]
    pub fn load<S: Simd, A: Real>(self, simd: S, per_fiber: &[A]) -> Vector<S, A> {
        match self.step {
            1 => Vector::splat(simd, per_fiber[self.first].to_f64()),
            _ => Vector::load(simd, &per_fiber[self.first..][..self.count]),
        }
    }

    /// Appends one value per fiber.
    #[inline(always)]
    pub fn push<S: Simd, A: Real>(self, values: Vector<S, A>, per_fiber: &mut Vec<A>) {
        match self.step {
            1 => per_fiber.push(values.lanes()[0]),
            _ => {
                // A copy of a fixed length needs no call.
                per_fiber.extend_from_slice(values.lanes());
                per_fiber.truncate(per_fiber.len() - A::LANES + self.count);
            }
        }
    }
}

/// Consecutive strips of each input. The kernel appends as many values to each writer.
pub(crate) struct Block<'a, A, const I: usize> {
    pub inputs: [&'a [A]; I],
    /// The index of the first fiber.
    pub first: usize,
    pub(super) fibers: usize,
    pub(super) len: usize,
    pub(super) step: usize,
}

impl<'a, A, const I: usize> Block<'a, A, I> {
    #[inline(always)]
    pub fn strips(&self) -> impl Iterator<Item = (Strip, [&'a [A]; I])> + use<'a, A, I> {
        let Self { inputs, first, fibers, len, step } = *self;
        (0..fibers).step_by(step).map(move |at| {
            let strip = Strip { first: first + at, count: step.min(fibers - at), step };
            (strip, inputs.map(|input| input.get(at * len..(at + step) * len).unwrap_or_default()))
        })
    }
}

/// How many rows ahead the copies prefetch.
const AHEAD: usize = 4;

/// `width` neighbouring fibers whose elements lie `inner` apart, to copy into strips and back.
pub(super) struct Neighbours {
    pub len: usize,
    pub inner: usize,
    pub width: usize,
}

impl Neighbours {
    pub fn gather<T: Stored, U: Stored<Real = T::Real>>(
        &self,
        input: &Input,
        start: usize,
        strips: &mut [T],
    ) {
        let mut input = input.reader::<U>();
        vectorized!(|simd| for at in 0..self.len {
            let row = input.read(start + at * self.inner, self.width);
            let (whole, mut to) = (row.chunks_exact(T::LANES), at * T::LANES);
            let rest = whole.remainder();
            for values in whole {
                prefetch(values.as_ptr().wrapping_add(AHEAD * self.inner));
                T::store(U::load(simd, values), &mut strips[to..]);
                to += self.len * T::LANES;
            }
            if !rest.is_empty() {
                T::store(U::load_prefix(simd, rest), &mut strips[to..]);
            }
        })
    }

    pub fn scatter<T: Stored, U: Stored<Real = T::Real>>(
        &self,
        strips: &[T],
        writer: &mut Writer<'_, U>,
    ) {
        vectorized!(|simd| for at in 0..self.len {
            let room = writer.reserve(self.width);
            for column in (0..self.width).step_by(T::LANES) {
                let vector = T::load(simd, &strips[column * self.len + at * T::LANES..]);
                prefetch(room.wrapping_add(AHEAD * self.inner + column));
                // SAFETY: there is room for `width` values.
                unsafe {
                    match self.width - column {
                        count if count < T::LANES => {
                            U::write_prefix(vector, room.add(column), count)
                        }
                        _ => U::write(vector, room.add(column)),
                    }
                }
            }
            // SAFETY: they have all been written.
            unsafe { writer.commit(self.width) };
        })
    }
}

/// Appends the columns of a matrix of `rows` rows to `writer`.
pub(super) fn transpose<T: Stored>(matrix: &[T], rows: usize, writer: &mut Writer<'_, T>) {
    let (room, columns) = (writer.reserve(matrix.len()), matrix.len() / rows);
    assert_eq!(rows * columns, matrix.len());
    for (row, values) in matrix.chunks_exact(columns).enumerate() {
        for (column, &value) in values.iter().enumerate() {
            // SAFETY: there is room for the whole matrix.
            unsafe { room.add(column * rows + row).write(value) };
        }
    }
    // SAFETY: all of it has been written.
    unsafe { writer.commit(matrix.len()) };
}
