//! The dot products of x86-64. Each lane of an operand has two bf16 or four 8-bit integers, and their products
//! join the 32-bit sum in that lane. No integer may be -128.

use std::arch::x86_64::*;

use fearless_simd::{Avx2, Avx512, Level, Simd, SimdBase};

use super::intrinsics::is_amd_with_avx512;
use super::vector::{Real, Vector, inlined};

/// Proof that the CPU has AVX512-BF16.
#[derive(Clone, Copy)]
pub(crate) struct Bf16Instructions(Avx512);

impl Bf16Instructions {
    pub fn new() -> Option<Self> {
        Level::new().as_avx512().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    /// On Intel's CPUs they are slower than f32.
    pub fn if_fast() -> Option<Self> {
        Self::new().filter(|_| is_amd_with_avx512())
    }

    /// Compiles `work` with these instructions, and all those of the token that it gets.
    #[inline(always)]
    pub fn vectorize(self, work: impl FnOnce(Avx512)) {
        #[target_feature(
            enable = "adx,aes,avx512bf16,avx512bitalg,avx512bw,avx512cd,avx512dq,avx512f,avx512ifma,avx512vbmi,avx512vbmi2,avx512vl,avx512vnni,avx512vpopcntdq,bmi1,bmi2,cmpxchg16b,fma,fxsr,gfni,lzcnt,movbe,pclmulqdq,popcnt,rdrand,rdseed,sha,vaes,vpclmulqdq,xsave,xsavec,xsaveopt,xsaves"
        )]
        fn enabled(simd: Avx512, work: impl FnOnce(Avx512)) {
            work(simd)
        }
        // SAFETY: `new` has found avx512bf16, and the token proves the rest.
        unsafe { enabled(self.0, work) }
    }

    inlined! {
        /// VDPBF16PS: each lane of `a` and `b` holds two bf16, and both products join the f32 of `sums`.
        pub fn add_pairs<S: Simd, A: Real>(self, mut sums: Vector<S, A>, [a, b]: [Vector<S, A>; 2]) -> Vector<S, A> {
            let to = sums.0.as_mut_slice().as_mut_ptr().cast::<__m512>();
            let (a, b) = (a.lanes().as_ptr().cast::<__m512bh>(), b.lanes().as_ptr().cast::<__m512bh>());
            // SAFETY: `self` proves that the instruction exists, and each vector is 64 bytes long.
            unsafe { to.write_unaligned(_mm512_dpbf16_ps(to.read_unaligned(), a.read_unaligned(), b.read_unaligned())) };
            sums
        }
    }
}

/// Proof that the CPU has AVX-512 VNNI, which that level includes.
#[derive(Clone, Copy)]
pub(crate) struct Vnni(pub Avx512);

#[derive(Clone, Copy)]
pub(crate) struct Avx2Bytes(pub Avx2);

impl Vnni {
    pub fn new() -> Option<Self> {
        Level::new().as_avx512().map(Self)
    }

    inlined! {
        /// VPDPBUSD, whose first operand has no sign. So this adds `(a + 128) b`.
        pub fn add_shifted_quads<S: Simd, A: Real>(self, mut sums: Vector<S, A>, [a, b]: [Vector<S, A>; 2]) -> Vector<S, A> {
            let to = sums.0.as_mut_slice().as_mut_ptr().cast::<__m512i>();
            let (a, b) = (a.lanes().as_ptr().cast::<__m512i>(), b.lanes().as_ptr().cast::<__m512i>());
            // SAFETY: `self` proves that the instructions exist, and each vector is 64 bytes long.
            unsafe {
                let shifted = _mm512_xor_si512(a.read_unaligned(), _mm512_set1_epi8(-128));
                to.write_unaligned(_mm512_dpbusd_epi32(to.read_unaligned(), shifted, b.read_unaligned()));
            }
            sums
        }
    }
}

impl Avx2Bytes {
    pub fn new() -> Option<Self> {
        Level::new().as_avx2().map(Self)
    }

    inlined! {
        /// Adds `a b`, as `|a|` times `b` with the sign of `a`. Two such products cannot saturate 16 bits.
        pub fn add_quads<S: Simd, A: Real>(self, mut sums: Vector<S, A>, [a, b]: [Vector<S, A>; 2]) -> Vector<S, A> {
            let to = sums.0.as_mut_slice().as_mut_ptr().cast::<__m256i>();
            let (a, b) = (a.lanes().as_ptr().cast::<__m256i>(), b.lanes().as_ptr().cast::<__m256i>());
            for half in 0..2 {
                // SAFETY: `self` proves that the instructions exist, and each vector is 64 bytes long.
                unsafe {
                    let (a, b, to) = (a.add(half).read_unaligned(), b.add(half).read_unaligned(), to.add(half));
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
                    let quads = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
                    to.write_unaligned(_mm256_add_epi32(to.read_unaligned(), quads));
                }
            }
            sums
        }
    }
}
