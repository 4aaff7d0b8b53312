//! Vectors whose lanes are the bits of integers: four 8-bit ones, or a 32-bit sum of their products.

use fearless_simd::i32x16;
use fearless_simd::prelude::*;

use super::vector::{Vector, inlined};

/// Adding this rounds a small f32 to a whole number, whose two's complement is then the low bits.
pub(crate) const ROUNDING_SHIFT: f64 = 12_582_912.0;

impl<S: Simd> Vector<S, f32> {
    inlined! {
        /// The lowest byte of each of four vectors, in turn.
        pub fn of_low_bytes([a, b, c, d]: [Self; 4]) -> Self {
            let low = (a.bits() & 0xff) | (b.bits() << 8u32);
            let high = (c.bits() & 0xff) | (d.bits() << 8u32);
            Self(((low & 0xffff) | (high << 16u32)).bitcast())
        }

        /// The values of the 32-bit integers whose bits these are.
        pub fn integers_to_floats(self) -> Self { Self(self.bits().to_float()) }

        fn bits(self) -> i32x16<S> { self.0.bitcast() }
    }
}
