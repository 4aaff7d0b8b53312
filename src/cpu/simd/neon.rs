//! The dot products of 64-bit Arm, which Rust offers only as assembly.

use std::arch::aarch64::float32x4_t;
use std::arch::{asm, is_aarch64_feature_detected};

use fearless_simd::{Level, Neon, Simd};

use super::vector::{Real, Vector};

/// The four registers of a vector of f32, or of words.
#[inline(always)]
pub(crate) fn to_registers<S: Simd, A: Real>(vector: Vector<S, A>) -> [float32x4_t; 4] {
    // SAFETY: a vector is 64 bytes long, and any bits are floats.
    unsafe { vector.lanes().as_ptr().cast::<[float32x4_t; 4]>().read_unaligned() }
}

#[inline(always)]
pub(crate) fn from_registers<S: Simd, A: Real>(
    simd: S,
    registers: [float32x4_t; 4],
) -> Vector<S, A> {
    // SAFETY: 64 bytes hold that many lanes, and are aligned for them.
    let lanes = unsafe { std::slice::from_raw_parts(registers.as_ptr().cast(), A::LANES) };
    Vector::load_whole(simd, lanes)
}

/// Applies an instruction on `{sum}`, `{a}` and `{b}` to each register of the vectors.
macro_rules! on_each_register {
    ($extension:literal, $instruction:literal, $sums:ident, $operands:ident) => {{
        let mut sums = to_registers($sums);
        let (a, b) = (to_registers($operands[0]), to_registers($operands[1]));
        for at in 0..4 {
            // SAFETY: `self` proves that the instruction exists, and it touches only its operands.
            unsafe {
                asm!(
                    concat!(".arch_extension ", $extension),
                    $instruction,
                    sum = inout(vreg) sums[at],
                    a = in(vreg) a[at],
                    b = in(vreg) b[at],
                    options(pure, nomem, nostack, preserves_flags),
                )
            };
        }
        from_registers($sums.simd(), sums)
    }};
}

/// Proof that the CPU has FEAT_BF16.
#[derive(Clone, Copy)]
pub(crate) struct Bf16Instructions(Neon);

impl Bf16Instructions {
    pub fn new() -> Option<Self> {
        Level::new().as_neon().filter(|_| is_aarch64_feature_detected!("bf16")).map(Self)
    }

    /// In cpufp's published peak rates, BFDOT does twice the work of FMLA on Arm's and Qualcomm's cores, and
    /// half on Apple's.
    pub fn if_fast() -> Option<Self> {
        Self::new().filter(|_| cfg!(not(target_vendor = "apple")))
    }

    #[inline(always)]
    pub fn vectorize(self, work: impl FnOnce(Neon)) {
        work(self.0)
    }

    /// BFDOT: each lane of the operands holds two bf16, and both products join the f32 of `sums`.
    #[inline(always)]
    pub fn add_pairs<S: Simd, A: Real>(
        self,
        sums: Vector<S, A>,
        operands: [Vector<S, A>; 2],
    ) -> Vector<S, A> {
        on_each_register!("bf16", "bfdot {sum:v}.4s, {a:v}.8h, {b:v}.8h", sums, operands)
    }
}

/// Proof that the CPU has FEAT_DotProd.
#[derive(Clone, Copy)]
pub(crate) struct NeonBytes(pub Neon);

impl NeonBytes {
    pub fn new() -> Option<Self> {
        Level::new().as_neon().filter(|_| is_aarch64_feature_detected!("dotprod")).map(Self)
    }

    /// SDOT: each lane of the operands holds four 8-bit integers, and their products join the i32 of `sums`.
    #[inline(always)]
    pub fn add_quads<S: Simd, A: Real>(
        self,
        sums: Vector<S, A>,
        operands: [Vector<S, A>; 2],
    ) -> Vector<S, A> {
        on_each_register!("dotprod", "sdot {sum:v}.4s, {a:v}.16b, {b:v}.16b", sums, operands)
    }
}
