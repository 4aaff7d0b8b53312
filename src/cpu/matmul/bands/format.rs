//! What the operands are rounded to, and which instructions multiply them.

use super::amx::Amx;
use super::word::Word;
use crate::cpu::matmul::pairs::Pairs;
use crate::cpu::simd::Real;
#[cfg(target_arch = "aarch64")]
use crate::cpu::simd::neon::NeonBytes;
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::x86::{Avx2Bytes, Vnni};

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
