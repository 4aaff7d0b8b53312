//! What a kernel sees of a [`Walk`](super::Walk).
//!
//! Along the last dimension a strip is one row, reduced across the lanes of a vector. Along another
//! it is a vector's worth of neighbouring fibers, copied so that each has a lane to itself, or one
//! fiber copied into a row if it has few neighbours. The methods of [`Strip`] serve both kinds.

use super::{Real, Simd, Stored, Vector};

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
