//! Conversion between the 16-bit storage types and the compute type.

use std::mem::MaybeUninit;

use half::{bf16, f16};

use super::intrinsics::{AHEAD_BYTES, prefetch};
use super::{Stored, Vector, vectorized};

/// A 16-bit storage type, converted a slice at a time. Both methods fill all of `to`.
pub(super) trait Half: Copy {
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

/// Converts whole groups of eight in hardware, if there is any, and returns how many values.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;

    use fearless_simd::{Level, Simd};

    use super::*;

    pub fn widen<A: Stored>(from: &[f16], to: &mut [A]) -> usize {
        let Some(avx2) = Level::new().as_avx2() else { return 0 };
        avx2.vectorize(
            #[inline(always)]
            || {
                for (to, from) in to.as_chunks_mut::<8>().0.iter_mut().zip(from.as_chunks::<8>().0)
                {
                    let mut wide = [0f32; 8];
                    // SAFETY: the AVX2 level includes F16C, and both arrays hold eight values.
                    unsafe {
                        let halves = _mm_loadu_si128(from.as_ptr().cast());
                        _mm256_storeu_ps(wide.as_mut_ptr(), _mm256_cvtph_ps(halves));
                    }
                    *to = wide.map(A::from_f32);
                }
            },
        );
        from.len() / 8 * 8
    }

    pub fn narrow<A: Stored>(from: &[A], to: &mut [MaybeUninit<f16>]) -> usize {
        let Some(avx2) = Level::new().as_avx2() else { return 0 };
        avx2.vectorize(
            #[inline(always)]
            || {
                for (to, from) in to.as_chunks_mut::<8>().0.iter_mut().zip(from.as_chunks::<8>().0)
                {
                    let wide = from.map(A::to_f32);
                    // SAFETY: the AVX2 level includes F16C, and both arrays hold eight values.
                    unsafe {
                        let wide = _mm256_loadu_ps(wide.as_ptr());
                        let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                        _mm_storeu_si128(to.as_mut_ptr().cast(), halves);
                    }
                }
            },
        );
        from.len() / 8 * 8
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod f16c {
    pub fn widen<T, U>(_: &[T], _: &mut [U]) -> usize {
        0
    }
    pub use widen as narrow;
}

#[cfg(test)]
mod tests {
    use super::*;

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
