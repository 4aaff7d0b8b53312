//! How vector loops read and write each element type: directly, or widened a slice at a time.

use std::mem::MaybeUninit;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x16, i32x16, u16x16};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::intrinsics::{self, AHEAD_BYTES, f16c, prefetch};
use super::vector::{Real, Stored, Vector, inlined};
use super::{is_sse2, vectorized};

/// False for SSE2. It would gain little, and its loops for bf16 take the longest of all to compile.
pub(crate) fn converts_in_registers() -> bool {
    fn does<S: Simd>(_: S) -> bool {
        !is_sse2::<S>()
    }
    vectorized!(|simd| does(simd))
}

/// `with_stored!(dtype, owner.call::<A, _>(..))`, or `module::call`, puts bf16 in place of `_` if
/// that is the dtype and this CPU converts it in registers, and `A` otherwise.
macro_rules! with_stored {
    ($dtype:expr, $owner:tt $join:tt $callee:ident::<$real:ident, _ $(, $more:ty)*>($($argument:expr),*)) => {
        match $dtype {
            candle_core::DType::BF16 if $crate::cpu::converts_in_registers() => $owner $join $callee::<$real, $real::Narrow $(, $more)*>($($argument),*),
            _ => $owner $join $callee::<$real, $real $(, $more)*>($($argument),*),
        }
    };
}
pub(crate) use with_stored;

macro_rules! stored_as_computed {
    ($($real:ty),*) => { $(
        impl Stored for $real {
            type Real = Self;
            inlined! {
                fn from_f32(value: f32) -> Self { value as Self }
                fn to_f32(self) -> f32 { self as f32 }
                fn load<S: Simd>(simd: S, values: &[Self]) -> Vector<S, Self> { Vector::load_whole(simd, values) }
                fn load_prefix<S: Simd>(simd: S, values: &[Self]) -> Vector<S, Self> { intrinsics::load_prefix(simd, values) }

                unsafe fn write<S: Simd>(vector: Vector<S, Self>, to: *mut Self) {
                    // SAFETY: the caller's promise.
                    unsafe { to.copy_from_nonoverlapping(vector.lanes().as_ptr(), Self::LANES) }
                }

                unsafe fn write_prefix<S: Simd>(vector: Vector<S, Self>, to: *mut Self, count: usize) {
                    // SAFETY: the caller's promise.
                    unsafe { intrinsics::store_prefix(vector, to, count) }
                }
            }
        }
    )* };
}
stored_as_computed!(f32, f64);

impl Stored for bf16 {
    type Real = f32;
    inlined! {
        fn from_f32(value: f32) -> Self { Self::from_f32(value) }
        fn to_f32(self) -> f32 { f32::from_bits(u32::from(self.to_bits()) << 16) }

        fn load<S: Simd>(simd: S, values: &[Self]) -> Vector<S, f32> {
            let (low, high) = simd.widen_u16x16(u16x16::from_slice(simd, values[..Self::LANES].reinterpret_cast()));
            Vector((simd.combine_u32x8(low, high) << 16u32).bitcast())
        }

        fn load_prefix<S: Simd>(simd: S, values: &[Self]) -> Vector<S, f32> {
            let mut padded = [Self::ZERO; Self::LANES];
            // SAFETY: `padded` is longer than what is copied.
            unsafe { copy_short(&values[..values.len().min(Self::LANES - 1)], padded.as_mut_ptr()) };
            Self::load(simd, &padded)
        }

        unsafe fn write<S: Simd>(vector: Vector<S, f32>, to: *mut Self) {
            // SAFETY: the caller's promise, and any bits are a bf16.
            unsafe { to.copy_from_nonoverlapping(rounded(vector).as_slice().as_ptr().cast(), Self::LANES) }
        }

        unsafe fn write_prefix<S: Simd>(vector: Vector<S, f32>, to: *mut Self, count: usize) {
            // SAFETY: likewise.
            unsafe { copy_short(&rounded(vector).as_slice()[..count], to.cast()) }
        }
    }
}

impl<S: Simd, A: Real> Vector<S, A> {
    inlined! {
        /// For f32: each lane rounded to bf16, with that of `high` in the upper half of its bits.
        pub fn bf16_pairs(self, high: Self) -> Self {
            let simd = self.simd();
            let low = nearest_bf16(f32x16::from_slice(simd, &self.singles()));
            let high = nearest_bf16(f32x16::from_slice(simd, &high.singles()));
            let words: f32x16<S> = ((high << 16u32) | (low & 0xffff)).bitcast();
            let mut lanes = [A::default(); 16];
            for (lane, &word) in lanes.iter_mut().zip(words.as_slice()) {
                *lane = A::from_f32(word);
            }
            Self::load_whole(simd, &lanes)
        }

        fn singles(self) -> [f32; 16] {
            let mut singles = [0.0; 16];
            for (single, lane) in singles.iter_mut().zip(self.lanes()) {
                *single = lane.to_f32();
            }
            singles
        }
    }
}

inlined! {
    /// The bits of the nearest bf16 values, with ties to even, and their signs extended.
    fn nearest_bf16<S: Simd>(values: f32x16<S>) -> i32x16<S> {
        let bits: i32x16<S> = values.bitcast();
        ((bits + ((bits >> 16) & 1) + 0x7fff) >> 16) | values.is_nan().to_vector()
    }

    fn rounded<S: Simd>(vector: Vector<S, f32>) -> i16x16<S> {
        let (low, high) = vector.simd().split_i32x16(nearest_bf16(vector.0));
        vector.simd().saturating_narrow_i32x8(low, high)
    }

    /// Copies fewer than 16 values as two overlapping pieces, which is quicker than a call to `memcpy`.
    ///
    /// # Safety
    /// `to` is valid for that many writes, and apart from them.
    unsafe fn copy_short<T>(values: &[T], to: *mut T) {
        let (from, len) = (values.as_ptr(), values.len());
        macro_rules! in_pieces_of {
            ($($piece:literal),*) => { $(
                if len >= $piece {
                    // SAFETY: both pieces lie within `len`.
                    return unsafe {
                        to.copy_from_nonoverlapping(from, $piece);
                        to.add(len - $piece).copy_from_nonoverlapping(from.add(len - $piece), $piece);
                    };
                }
            )* };
        }
        in_pieces_of!(8, 4, 2, 1);
    }
}

/// A 16-bit storage type, converted a slice at a time. Both methods fill all of `to`.
pub(crate) trait Half: Copy {
    fn widen<A: Stored>(from: &[Self], to: &mut [A]);
    fn narrow<A: Stored>(from: &[A], to: &mut [MaybeUninit<Self>]);
}

impl Half for bf16 {
    fn widen<A: Stored>(from: &[Self], to: &mut [A]) {
        assert_eq!(from.len(), to.len());
        let ((from, from_rest), (to, to_rest)) = (from.as_chunks::<16>(), to.as_chunks_mut::<16>());
        vectorized!(|simd| for (from, to) in from.iter().zip(&mut *to) {
            prefetch(from.as_ptr().wrapping_byte_add(AHEAD_BYTES));
            for (to, &lane) in to.iter_mut().zip(Self::load(simd, from).lanes()) {
                *to = A::from_f32(lane);
            }
        });
        for (from, to) in from_rest.iter().zip(to_rest) {
            *to = A::from_f32(Stored::to_f32(*from));
        }
    }

    fn narrow<A: Stored>(from: &[A], to: &mut [MaybeUninit<Self>]) {
        assert_eq!(from.len(), to.len());
        let ((from, from_rest), (to, to_rest)) = (from.as_chunks::<16>(), to.as_chunks_mut::<16>());
        vectorized!(|simd| for (from, to) in from.iter().zip(&mut *to) {
            prefetch(to.as_ptr().wrapping_byte_add(AHEAD_BYTES));
            // SAFETY: `to` has room for a vector.
            unsafe {
                Self::write(Vector::load_whole(simd, &from.map(A::to_f32)), to.as_mut_ptr().cast())
            };
        });
        for (from, to) in from_rest.iter().zip(to_rest) {
            to.write(bf16::from_f32(from.to_f32()));
        }
    }
}

impl Half for f16 {
    fn widen<A: Stored>(from: &[Self], to: &mut [A]) {
        assert_eq!(from.len(), to.len());
        let done = f16c::widen(from, to);
        for (to, from) in to[done..].iter_mut().zip(&from[done..]) {
            *to = A::from_f32(from.to_f32());
        }
    }

    fn narrow<A: Stored>(from: &[A], to: &mut [MaybeUninit<Self>]) {
        assert_eq!(from.len(), to.len());
        let done = f16c::narrow(from, to);
        for (to, from) in to[done..].iter_mut().zip(&from[done..]) {
            to.write(f16::from_f32(from.to_f32()));
        }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::WithDType;

    use super::*;
    use crate::cpu::simd::on_every_level;

    fn prefixes_round_trip<S: Simd, T: Stored>(simd: S) {
        let values: Vec<T> = (1..=T::LANES).map(|value| T::from_f64(value as f64)).collect();
        for count in 0..T::LANES {
            let mut expected = values[..count].to_vec();
            expected.resize(T::LANES, T::zero());
            let loaded = T::load_prefix(simd, &values[..count]);
            assert!(
                loaded.lanes().iter().map(|lane| T::from_f64(lane.to_f64())).eq(expected.clone())
            );
            let mut stored = vec![T::zero(); T::LANES];
            // SAFETY: `stored` holds a whole vector.
            unsafe { T::write_prefix(T::load(simd, &values), stored.as_mut_ptr(), count) };
            assert!(stored == expected);
        }
    }

    #[test]
    fn ragged_loads_and_stores_touch_only_the_prefix() {
        on_every_level!(|simd| {
            prefixes_round_trip::<_, bf16>(simd);
            prefixes_round_trip::<_, f32>(simd);
            prefixes_round_trip::<_, f64>(simd);
        });
    }

    fn agrees_with_scalar<H: Half>(round: fn(f32) -> H, widen: fn(H) -> f32) {
        // Every bf16 value with low bits at and around the ties of both half types.
        let low_bits = [0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
        let bits = (0..=0xffffu32).flat_map(|high| low_bits.map(|low| high << 16 | low));
        let values: Vec<f32> = bits.skip(3).map(f32::from_bits).collect();
        let mut halves = vec![MaybeUninit::uninit(); values.len()];
        H::narrow(&values, &mut halves);
        // SAFETY: `narrow` fills all of its output.
        let halves: Vec<H> = halves.iter().map(|half| unsafe { half.assume_init() }).collect();
        let mut actual = vec![0f32; values.len()];
        H::widen(&halves, &mut actual);
        for (value, actual) in values.iter().zip(actual) {
            let expected = widen(round(*value));
            assert!(actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan());
        }
    }

    #[test]
    fn half_conversion_rounds_like_the_half_crate() {
        agrees_with_scalar(f16::from_f32, f16::to_f32);
        agrees_with_scalar(bf16::from_f32, bf16::to_f32);
    }
}
