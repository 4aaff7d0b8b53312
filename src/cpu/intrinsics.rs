//! The instructions that portable SIMD lacks: prefetching, masked loads and stores, and half conversion.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::MaybeUninit;

#[cfg(target_arch = "x86_64")]
use fearless_simd::Level;
use fearless_simd::{Simd, SimdBase};
use half::{bf16, f16};

use super::vector::{Real, Vector, inlined};
use super::vectorized;

/// Starts to bring the line at `address` into the L2 cache.
#[inline(always)]
pub(super) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: x86-64 includes SSE, and a prefetch of any address is harmless.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(address.cast())
    };
    let _ = address;
}

inlined! {
    /// Loads fewer values than a vector holds; the other lanes are zero.
    pub(super) fn load_prefix<S: Simd, A: Real>(simd: S, values: &[A]) -> Vector<S, A> {
        let mut vector = Vector::<S, A>::splat(simd, 0.0);
        let values = &values[..values.len().min(A::LANES)];
        let lanes = vector.0.as_mut_slice();
        #[cfg(target_arch = "x86_64")]
        {
            let (from, to) = (values.as_ptr().cast::<f32>(), lanes.as_mut_ptr().cast::<f32>());
            let words = size_of_val(values) / 4;
            match simd.level() {
                // SAFETY: the token proves the instructions exist, the mask reads only `values`,
                // and `lanes` is 64 bytes long.
                Level::Avx512(_) => unsafe {
                    _mm512_storeu_ps(to, _mm512_maskz_loadu_ps(((1u32 << words) - 1) as u16, from));
                    return vector;
                },
                // SAFETY: as above.
                Level::Avx2(_) => unsafe {
                    for half in [0, 8] {
                        let loaded = _mm256_maskload_ps(from.wrapping_add(half), avx_mask(words, half));
                        _mm256_storeu_ps(to.add(half), loaded);
                    }
                    return vector;
                },
                _ => {}
            }
        }
        lanes[..values.len()].copy_from_slice(values);
        vector
    }

    /// Stores the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most `A::LANES`, and `to` is valid for that many writes.
    pub(super) unsafe fn store_prefix<S: Simd, A: Real>(vector: Vector<S, A>, to: *mut A, count: usize) {
        let lanes = vector.lanes();
        #[cfg(target_arch = "x86_64")]
        {
            let (from, to) = (lanes.as_ptr().cast::<f32>(), to.cast::<f32>());
            let words = count * size_of::<A>() / 4;
            match vector.simd().level() {
                // SAFETY: the token proves the instructions exist; the mask writes `count` values.
                Level::Avx512(_) => unsafe {
                    return _mm512_mask_storeu_ps(to, ((1u32 << words) - 1) as u16, _mm512_loadu_ps(from));
                },
                // SAFETY: as above.
                Level::Avx2(_) => unsafe {
                    for half in [0, 8] {
                        let values = _mm256_loadu_ps(from.add(half));
                        _mm256_maskstore_ps(to.wrapping_add(half), avx_mask(words, half), values);
                    }
                    return;
                },
                _ => {}
            }
        }
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(lanes.as_ptr(), count) }
    }
}

/// Selects those of the eight 32-bit words from `first` on that lie below `words`.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
fn avx_mask(words: usize, first: usize) -> __m256i {
    let limit = _mm256_set1_epi32(words as i32 - first as i32);
    _mm256_cmpgt_epi32(limit, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

/// A 16-bit storage type, converted a slice at a time. Both methods fill all of `to`.
pub(super) trait Half: Copy {
    fn widen<A: Real>(from: &[Self], to: &mut [A]);
    fn narrow<A: Real>(from: &[A], to: &mut [MaybeUninit<Self>]);
}

impl Half for bf16 {
    fn widen<A: Real>(from: &[Self], to: &mut [A]) {
        assert_eq!(from.len(), to.len());
        vectorized!(|_simd| for (to, from) in to.iter_mut().zip(from) {
            *to = A::from_f32(f32::from_bits(u32::from(from.to_bits()) << 16));
        })
    }

    fn narrow<A: Real>(from: &[A], to: &mut [MaybeUninit<Self>]) {
        assert_eq!(from.len(), to.len());
        // Rounds to nearest even like `bf16::from_f32`, whose branches do not vectorise.
        vectorized!(|_simd| for (to, from) in to.iter_mut().zip(from) {
            let bits = from.to_f32().to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            let bits = if from.to_f32().is_nan() { bits | 0x40_0000 } else { rounded };
            to.write(bf16::from_bits((bits >> 16) as u16));
        })
    }
}

impl Half for f16 {
    fn widen<A: Real>(from: &[Self], to: &mut [A]) {
        assert_eq!(from.len(), to.len());
        let done = f16c::widen(from, to);
        for (to, from) in to[done..].iter_mut().zip(&from[done..]) {
            *to = A::from_f32(from.to_f32());
        }
    }

    fn narrow<A: Real>(from: &[A], to: &mut [MaybeUninit<Self>]) {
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
    use super::*;

    pub fn widen<A: Real>(from: &[f16], to: &mut [A]) -> usize {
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

    pub fn narrow<A: Real>(from: &[A], to: &mut [MaybeUninit<f16>]) -> usize {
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
    use crate::cpu::sweep::on_every_level;

    fn prefixes_round_trip<S: Simd, A: Real>(simd: S) {
        let values: Vec<A> = (1..=A::LANES).map(|value| A::from_f64(value as f64)).collect();
        for count in 0..=A::LANES {
            let mut expected = values[..count].to_vec();
            expected.resize(A::LANES, A::default());
            assert!(load_prefix(simd, &values[..count]).lanes() == expected);
            let mut stored = vec![A::default(); A::LANES];
            // SAFETY: `stored` holds a whole vector.
            unsafe { store_prefix(Vector::load(simd, &values), stored.as_mut_ptr(), count) };
            assert!(stored == expected);
        }
    }

    #[test]
    fn masked_loads_and_stores_touch_only_the_prefix() {
        on_every_level!(|simd| {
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
