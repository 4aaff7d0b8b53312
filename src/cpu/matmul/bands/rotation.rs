//! The Hadamard rotation of each 64 terms of a sum, which spreads an outlier over them all.
//!
//! Rotating both operands makes their product 64 times as large, and changes nothing else.

use super::word::Line;
use crate::cpu::simd::{Simd, Stored, Vector};

pub(super) const ROTATED: usize = 64;

/// Rotates 64 neighbouring values.
#[inline(always)]
pub(super) fn rotate_along<S: Simd, T: Stored<Real = f32>>(
    simd: S,
    values: &[T; ROTATED],
) -> [Vector<S, f32>; 4] {
    let mut parts = [Vector::splat(simd, 0.0); 4];
    for at in 0..2 {
        let (a, b) = (T::load(simd, &values[16 * at..]), T::load(simd, &values[32 + 16 * at..]));
        (parts[at], parts[at + 2]) = (a + b, a - b);
    }
    // Each round takes the highest bit of an index, and the shuffle brings up the next.
    for _ in 0..5 {
        for at in [0, 2] {
            let (a, b) = (parts[at], parts[at + 1]);
            [parts[at], parts[at + 1]] = (a + b).interleave(a - b);
        }
    }
    parts
}

/// Three of the six rounds, for values that lie in the same lane of eight vectors.
#[inline(always)]
pub(super) fn rotate_across<S: Simd>(mut parts: [Vector<S, f32>; 8]) -> [Vector<S, f32>; 8] {
    for distance in [1, 2, 4] {
        for at in 0..8 {
            if at & distance == 0 {
                let (a, b) = (parts[at], parts[at + distance]);
                (parts[at], parts[at + distance]) = (a + b, a - b);
            }
        }
    }
    parts
}

/// The largest size of the rotated values in each lane, which the integers must reach.
pub(super) struct Extent<S: Simd> {
    pub largest: Vector<S, f32>,
    /// NaN if a value was not finite, and otherwise zero. As part of a scale, it reaches the product.
    pub poison: Vector<S, f32>,
}

/// As [`Extent::store`] writes that of no values. Its size keeps the inverse of a scale finite.
pub(super) const NO_EXTENT: [Line; 2] = [[1e-35; 16], [0.0; 16]];

impl<S: Simd> Extent<S> {
    #[inline(always)]
    pub fn load(simd: S, [largest, poison]: &[Line; 2]) -> Self {
        Self { largest: f32::load(simd, largest), poison: f32::load(simd, poison) }
    }

    #[inline(always)]
    pub fn store(self, [largest, poison]: &mut [Line; 2]) {
        self.largest.store(largest);
        self.poison.store(poison);
    }

    /// A value that was not finite has spread to all of these.
    #[inline(always)]
    pub fn include(&mut self, [a, b, c, d]: [Vector<S, f32>; 4]) {
        let largest = a.abs().max(b.abs()).max(c.abs().max(d.abs()));
        self.largest = self.largest.max(largest);
        self.poison = (a + largest).mul_add(0.0, self.poison);
    }
}
