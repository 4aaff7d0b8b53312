//! Vectors, the maths on them, and the choice of an instruction set at run time.

mod abreast;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod elsewhere;
mod functions;
#[allow(unsafe_code)]
pub(super) mod intrinsics;
mod math;
#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
pub(super) mod neon;
#[allow(unsafe_code)]
mod stored;
#[allow(unsafe_code)]
mod vector;
mod words;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
pub(super) mod x86;

pub(crate) use abreast::Abreast;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) use elsewhere::Bf16Instructions;
pub(crate) use fearless_simd::Simd;
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Bf16Instructions;
pub(super) use stored::Half;
pub(crate) use stored::{converts_in_registers, with_stored};
pub(super) use vector::inlined;
pub(crate) use vector::{Mask, Real, Stored, Vector};
pub(super) use words::ROUNDING_SHIFT;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86::Bf16Instructions;

/// SSE2 has few registers, and no fused multiply-add.
pub(super) const fn is_sse2<S: Simd>() -> bool {
    cfg!(target_arch = "x86_64") && size_of::<S::f32s>() == 16
}

/// Whether one register holds a whole vector, so that a tile of a matmul can be four vectors wide and not one.
pub(super) const fn has_wide_tiles<S: Simd>() -> bool {
    size_of::<S::f32s>() == 64
}

/// Compiles `body` for each instruction set, and runs it with the best that this CPU has.
macro_rules! vectorized {
    (|$simd:ident| $body:expr) => {{
        let level = fearless_simd::Level::new();
        #[cfg(all(target_arch = "x86_64", sse2_only))]
        let result = {
            let token = level.as_sse2().expect("x86-64 includes SSE2");
            $crate::cpu::vectorized!(@with token, $simd, $body)
        };
        #[cfg(all(target_arch = "x86_64", not(sse2_only)))]
        let result = if let Some(token) = level.as_avx512() {
            $crate::cpu::vectorized!(@with token, $simd, $body)
        } else if let Some(token) = level.as_avx2() {
            $crate::cpu::vectorized!(@with token, $simd, $body)
        } else {
            let token = level.as_sse2().expect("x86-64 includes SSE2");
            $crate::cpu::vectorized!(@with token, $simd, $body)
        };
        #[cfg(not(target_arch = "x86_64"))]
        let result = fearless_simd::dispatch!(level, $simd => $body);
        result
    }};
    (@with $token:ident, $simd:ident, $body:expr) => {{
        let $simd = $token;
        fearless_simd::Simd::vectorize($token, #[inline(always)] || $body)
    }};
}
pub(crate) use vectorized;

/// Runs a test with every instruction set that `vectorized!` can choose and this CPU has.
#[cfg(test)]
macro_rules! on_every_level {
    (|$simd:ident| $body:expr) => {{
        $crate::cpu::vectorized!(|$simd| $body);
        #[cfg(target_arch = "x86_64")]
        {
            let level = fearless_simd::Level::new();
            level.as_avx2().map(|$simd| $body);
            level.as_sse2().map(|$simd| $body);
        }
    }};
}
#[cfg(test)]
pub(crate) use on_every_level;
