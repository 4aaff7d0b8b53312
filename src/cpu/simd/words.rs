//! Vectors whose lanes are not f32, but the bits of two bf16, of four 8-bit integers, or of a 32-bit one.

use fearless_simd::prelude::*;
use fearless_simd::{i32x16, u16x32};
use half::bf16;
use half::slice::HalfFloatSliceExt;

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

        /// Integer sums, which wrap around.
        pub fn add_integers(self, other: Self) -> Self { Self((self.bits() + other.bits()).bitcast()) }
        pub fn integer_total(self) -> i32 { self.bits().reduce_sum() }

        /// Two neighbours in each lane.
        pub fn of_halves(simd: S, values: &[bf16; 32]) -> Self {
            Self(u16x32::from_slice(simd, values.reinterpret_cast()).bitcast())
        }

        /// A value of `low` and one of `high` in each lane, for the first 32 of them.
        pub fn of_halves_in_turn(simd: S, low: &[bf16], high: &[bf16]) -> [Self; 2] {
            let low = u16x32::from_slice(simd, low[..32].reinterpret_cast());
            let (first, second) = low.interleave(u16x32::from_slice(simd, high[..32].reinterpret_cast()));
            [Self(first.bitcast()), Self(second.bitcast())]
        }

        /// The even lanes of both, and the odd ones.
        pub fn deinterleave(self, other: Self) -> [Self; 2] {
            let (even, odd) = self.0.deinterleave(other.0);
            [Self(even), Self(odd)]
        }

        fn bits(self) -> i32x16<S> { self.0.bitcast() }
    }
}
