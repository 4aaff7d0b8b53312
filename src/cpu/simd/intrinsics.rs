//! The instructions that portable SIMD lacks: prefetching, masked loads and stores, and F16C.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(target_arch = "x86_64")]
use fearless_simd::Level;
use fearless_simd::{Simd, SimdBase};

use super::vector::{Real, Vector, inlined};

/// How far ahead a loop prefetches. The hardware stops at each page, and idles during later passes
/// over a row; this has the next row arrive meanwhile.
pub(crate) const AHEAD_BYTES: usize = 4096;

/// Starts to bring the line at `address` into the L2 cache.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: x86-64 includes SSE, and a prefetch of any address is harmless.
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(address.cast())
    };
    let _ = address;
}

/// A copy that prefetches its destination. `memcpy` is half as fast for rows that miss the cache.
///
/// # Safety
/// `to` is valid for writes of as many bytes as `values` has, and apart from them.
pub(crate) unsafe fn copy<T>(values: &[T], to: *mut u8) {
    let (from, bytes) = (values.as_ptr().cast::<u8>(), size_of_val(values));
    let whole = bytes / 64 * 64;
    // SAFETY: every offset and length lies within `bytes`.
    unsafe {
        super::vectorized!(|_simd| for at in (0..whole).step_by(64) {
            prefetch(to.wrapping_add(at + AHEAD_BYTES));
            to.add(at).copy_from_nonoverlapping(from.add(at), 64);
        });
        to.add(whole).copy_from_nonoverlapping(from.add(whole), bytes - whole);
    }
}

impl<S: Simd, A: Real> Vector<S, A> {
    inlined! {
        /// The first `A::LANES` values, or all of them followed by zeros.
        pub fn load(simd: S, values: &[A]) -> Self {
            match values.get(..A::LANES) {
                Some(whole) => Self::load_whole(simd, whole),
                None => load_prefix(simd, values),
            }
        }
    }
}

inlined! {
    /// Loads fewer values than a vector holds; the other lanes are zero.
    pub(crate) fn load_prefix<S: Simd, A: Real>(simd: S, values: &[A]) -> Vector<S, A> {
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
    pub(crate) unsafe fn store_prefix<S: Simd, A: Real>(vector: Vector<S, A>, to: *mut A, count: usize) {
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

/// Whether this is a Zen 4 or later.
#[cfg(any(target_arch = "x86_64", feature = "mkl", feature = "accelerate"))]
pub(crate) fn is_amd_with_avx512() -> bool {
    // Under a hypervisor, CPUID takes microseconds.
    #[cfg(target_arch = "x86_64")]
    static IS_AMD: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
    #[cfg(target_arch = "x86_64")]
    return Level::new().as_avx512().is_some() && *IS_AMD;
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Converts f16 without the call for every eight values that the `half` crate makes. Each function
/// converts whole groups of eight in hardware, if there is any, and returns how many values.
#[cfg(target_arch = "x86_64")]
pub(super) mod f16c {
    use std::mem::MaybeUninit;

    use half::f16;

    use super::*;
    use crate::cpu::simd::vector::Stored;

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
pub(super) mod f16c {
    pub fn widen<T, U>(_: &[T], _: &mut [U]) -> usize {
        0
    }
    pub use widen as narrow;
}
