//! The 32 bits that a packed operand is made of.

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
