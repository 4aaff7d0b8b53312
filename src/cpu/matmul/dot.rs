//! How a tile takes one step along the depth, with each kind of instruction.

#[cfg(target_arch = "aarch64")]
use super::neon::Instruction;
#[cfg(target_arch = "aarch64")]
use crate::cpu::simd::neon::NeonBytes;
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::x86::{Avx2Bytes, Vnni};
use crate::cpu::simd::{Bf16Instructions, Real, Simd, Vector};

/// A value of the type proves that the CPU has its instruction.
pub(super) trait Dot: Copy {
    /// Whether each lane is one number, and so has a product of its own.
    const IS_PLAIN: bool = false;
    /// Whether the sums are the bits of integers.
    const IS_INTEGER: bool = false;
    /// What the instruction adds to each integer of the right operand.
    const SHIFT: i32 = 0;
    /// The same instruction in [NEON's tile](super::neon).
    #[cfg(target_arch = "aarch64")]
    const NEON: Option<Instruction> = None;

    /// `sums + a b`, lane by lane.
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, operands: [Vector<S, A>; 2])
    -> Vector<S, A>;
}

#[derive(Clone, Copy)]
pub(super) struct Plain;

impl Dot for Plain {
    const IS_PLAIN: bool = true;
    #[cfg(target_arch = "aarch64")]
    const NEON: Option<Instruction> = Some(Instruction::Fmla);

    #[inline(always)]
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, [a, b]: [Vector<S, A>; 2]) -> Vector<S, A> {
        a.mul_add(b, sums)
    }
}

impl Dot for Bf16Instructions {
    #[cfg(target_arch = "aarch64")]
    const NEON: Option<Instruction> = Some(Instruction::Bfdot);

    #[inline(always)]
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, words: [Vector<S, A>; 2]) -> Vector<S, A> {
        self.add_pairs(sums, words)
    }
}

#[cfg(target_arch = "x86_64")]
impl Dot for Vnni {
    const IS_INTEGER: bool = true;
    const SHIFT: i32 = 128;

    #[inline(always)]
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, words: [Vector<S, A>; 2]) -> Vector<S, A> {
        self.add_shifted_quads(sums, words)
    }
}

#[cfg(target_arch = "x86_64")]
impl Dot for Avx2Bytes {
    const IS_INTEGER: bool = true;

    #[inline(always)]
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, words: [Vector<S, A>; 2]) -> Vector<S, A> {
        self.add_quads(sums, words)
    }
}

#[cfg(target_arch = "aarch64")]
impl Dot for NeonBytes {
    const IS_INTEGER: bool = true;
    const NEON: Option<Instruction> = Some(Instruction::Sdot);

    #[inline(always)]
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, words: [Vector<S, A>; 2]) -> Vector<S, A> {
        self.add_quads(sums, words)
    }
}
