//! What the operands are rounded to, and which instructions multiply them.

use super::amx::Amx;
use crate::cpu::matmul::pairs::Pairs;
use crate::cpu::simd::Real;
#[cfg(target_arch = "aarch64")]
use crate::cpu::simd::neon::NeonBytes;
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::x86::{Avx2Bytes, Vnni};

/// Sixteen words.
pub(super) type Line = [f32; 16];

/// What 32 bits of a packed operand hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Word {
    F32,
    /// Two terms.
    Bf16,
    /// Four terms, which have been rotated and scaled.
    Int8,
}

impl Word {
    /// The terms in a *chunk*, which is 16 words deep.
    pub(super) fn chunk_len(self) -> usize {
        match self {
            Self::F32 => 16,
            Self::Bf16 => 32,
            Self::Int8 => 64,
        }
    }

    /// The most terms that a tile adds one after another. For integers, so many share a scale.
    pub(super) fn longest_run(self) -> usize {
        if self == Self::F32 { 256 } else { 1536 }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Format {
    F32,
    Bf16(Pairs),
    #[cfg(target_arch = "x86_64")]
    Vnni(Vnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2Bytes),
    #[cfg(target_arch = "aarch64")]
    Neon(NeonBytes),
    Amx(Amx, Word),
}

impl Format {
    /// The fastest on this CPU whose words are no coarser than `coarsest`.
    pub fn fastest(coarsest: Word) -> Self {
        if coarsest == Word::F32 {
            return Self::F32;
        }
        if let Some(amx) = Amx::trusted() {
            return Self::Amx(amx, coarsest);
        }
        if coarsest == Word::Int8
            && let Some(format) = Self::of_vectors_of_bytes().next()
        {
            return format;
        }
        Pairs::if_allowed::<f32>(true).map_or(Self::F32, Self::Bf16)
    }

    /// Those that this CPU's vectors have for integers, the fastest first.
    pub(super) fn of_vectors_of_bytes() -> impl Iterator<Item = Self> {
        let formats: [Option<Self>; _] = [
            #[cfg(target_arch = "x86_64")]
            Vnni::new().map(Self::Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx2Bytes::new().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            NeonBytes::new().map(Self::Neon),
        ];
        formats.into_iter().flatten()
    }

    /// For a product in `A` whose operands may or may not be rounded to bf16.
    pub fn of_floats<A: Real>(allows_bf16: bool) -> Self {
        Self::fastest(if allows_bf16 && A::IS_SINGLE { Word::Bf16 } else { Word::F32 })
    }

    /// For a product that joins one in this format, and may not be rounded to integers.
    pub(super) fn of_floats_beside(self) -> Self {
        match self {
            Self::Amx(amx, _) => Self::Amx(amx, Word::Bf16),
            _ if self.word() == Word::Int8 => {
                Pairs::if_allowed::<f32>(true).map_or(Self::F32, Self::Bf16)
            }
            _ => self,
        }
    }

    pub fn word(self) -> Word {
        match self {
            Self::F32 => Word::F32,
            Self::Bf16(_) => Word::Bf16,
            #[cfg(target_arch = "x86_64")]
            Self::Vnni(_) | Self::Avx2(_) => Word::Int8,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => Word::Int8,
            Self::Amx(_, word) => word,
        }
    }
}
