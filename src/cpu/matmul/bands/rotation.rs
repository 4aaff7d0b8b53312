//! The Hadamard rotation of each 64 terms of a sum, which spreads an outlier over them all.
//!
//! Rotating both operands makes their product 64 times as large, and changes nothing else.
#![expect(clippy::needless_range_loop, reason = "closures would not inherit the target features")]

use crate::cpu::simd::{Simd, Vector};

pub(super) const ROTATED: usize = 64;

/// Rotates 64 neighbouring values.
#[inline(always)]
pub(super) fn rotate_along<S: Simd>(simd: S, values: &[f32; ROTATED]) -> [Vector<S, f32>; 4] {
    let mut parts = [Vector::splat(simd, 0.0); 4];
    for at in 0..2 {
        let (a, b) = (
            Vector::load_whole(simd, &values[16 * at..]),
            Vector::load_whole(simd, &values[32 + 16 * at..]),
        );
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
