//! The element types that a vector loop reads and writes directly.

use candle_core::WithDType;
use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i16x16, i32x16, u16x16};
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::intrinsics;
use super::vector::{Real, Vector, inlined};

/// A compute type, or bf16, which is cheap enough to convert in registers.
pub(crate) trait Stored: WithDType {
    type Real: Real;
    /// The values in a vector.
    const LANES: usize = 64 / size_of::<Self::Real>();
    /// Whether half types are converted to and from this type.
    const IS_SINGLE: bool = size_of::<Self>() == 4;

    fn from_f32(value: f32) -> Self;
    fn to_f32(self) -> f32;

    /// The first `LANES` values, which must exist.
    fn load<S: Simd>(simd: S, values: &[Self]) -> Vector<S, Self::Real>;

    /// Fewer values than a vector holds; the other lanes are zero.
    fn load_prefix<S: Simd>(simd: S, values: &[Self]) -> Vector<S, Self::Real>;

    /// # Safety
    /// `to` is valid for `LANES` writes.
    unsafe fn write<S: Simd>(vector: Vector<S, Self::Real>, to: *mut Self);

    /// # Safety
    /// `count` is below `LANES`, and `to` is valid for that many writes.
    unsafe fn write_prefix<S: Simd>(vector: Vector<S, Self::Real>, to: *mut Self, count: usize);

    /// Overwrites the first `LANES` values, which must exist.
    #[inline(always)]
    fn store<S: Simd>(vector: Vector<S, Self::Real>, to: &mut [Self]) {
        // SAFETY: the slice has that many.
        unsafe { Self::write(vector, to[..Self::LANES].as_mut_ptr()) }
    }
}

/// `with_stored!(dtype, owner.call::<A, _>(..))`, or `module::call`, puts bf16 in place of `_` if
/// that is the dtype, and `A` otherwise.
macro_rules! with_stored {
    ($dtype:expr, $owner:tt $join:tt $callee:ident::<$real:ident, _ $(, $more:ty)*>($($argument:expr),*)) => {
        match $dtype {
            candle_core::DType::BF16 => $owner $join $callee::<$real, $real::Narrow $(, $more)*>($($argument),*),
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

inlined! {
    /// The bits of the nearest bf16 values, with ties to even.
    fn rounded<S: Simd>(vector: Vector<S, f32>) -> i16x16<S> {
        let (simd, values): (S, f32x16<S>) = (vector.simd(), vector.0);
        let bits: i32x16<S> = values.bitcast();
        let nearest = (bits + ((bits >> 16) & 1) + 0x7fff) >> 16;
        let (low, high) = simd.split_i32x16(nearest | values.is_nan().to_vector());
        simd.saturating_narrow_i32x8(low, high)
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

/// Slices of equal length, each of its own stored type, that a loop reads side by side.
pub(crate) trait Slices<A: Real, const N: usize>: Copy {
    fn lens(self) -> [usize; N];

    /// Starts to fetch what lies `bytes` past the values at `at`.
    fn prefetch(self, at: usize, bytes: usize);

    /// A vector of each from `at` on, or if `ragged`, of the `count` values there.
    ///
    /// # Safety
    /// Each slice has those values.
    unsafe fn load<S: Simd>(
        self,
        simd: S,
        at: usize,
        count: usize,
        ragged: bool,
    ) -> [Vector<S, A>; N];
}

macro_rules! slices {
    ($count:literal: $($slice:tt $stored:ident),*) => {
        #[allow(unused_variables, unused_unsafe, reason = "there may be no slices")]
        impl<A: Real, $($stored: Stored<Real = A>),*> Slices<A, $count> for ($(&[$stored],)*) {
            inlined! {
                fn lens(self) -> [usize; $count] { [$(self.$slice.len()),*] }

                fn prefetch(self, at: usize, bytes: usize) {
                    $(intrinsics::prefetch(self.$slice.as_ptr().wrapping_add(at).wrapping_byte_add(bytes));)*
                }

                unsafe fn load<S: Simd>(self, simd: S, at: usize, count: usize, ragged: bool) -> [Vector<S, A>; $count] {
                    // SAFETY: the caller's promise.
                    unsafe {
                        match ragged {
                            true => [$($stored::load_prefix(simd, self.$slice.get_unchecked(at..at + count))),*],
                            false => [$($stored::load(simd, self.$slice.get_unchecked(at..at + A::LANES))),*],
                        }
                    }
                }
            }
        }
    };
}
slices!(0:);
slices!(1: 0 T0);
slices!(2: 0 T0, 1 T1);
slices!(3: 0 T0, 1 T1, 2 T2);
slices!(4: 0 T0, 1 T1, 2 T2, 3 T3);
slices!(5: 0 T0, 1 T1, 2 T2, 3 T3, 4 T4);
slices!(6: 0 T0, 1 T1, 2 T2, 3 T3, 4 T4, 5 T5);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::sweep::on_every_level;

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
}
