//! Products on bf16 instructions.
//!
//! Two terms of a sum, rounded to bf16, share a *word* the size of an f32, and one instruction adds
//! both products to an f32 sum. A matrix of words is half as deep, and goes through the same panels
//! and tiles as one of f32. Nothing may compute with a word, which can look like a NaN.

use super::panels::Rows;
use crate::cpu::simd::{Bf16Instructions, Real, Vector, vectorized};

/// What multiplies words.
#[derive(Clone, Copy)]
pub(crate) enum Pairs {
    Hardware(Bf16Instructions),
    #[cfg(test)]
    Model,
}

#[cfg(test)]
thread_local! {
    /// Sends this thread's products down the routes of a CPU that has bf16 instructions.
    pub(crate) static AS_IF_WITH_BF16: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl Pairs {
    /// The instructions for an f32 product whose operands may be rounded to bf16, if they gain anything.
    pub fn if_allowed<A: Real>(is_allowed: bool) -> Option<Self> {
        if !(is_allowed && A::IS_SINGLE) {
            return None;
        }
        #[cfg(test)]
        if AS_IF_WITH_BF16.get() {
            return Some(Self::Model);
        }
        Bf16Instructions::if_fast().map(Self::Hardware)
    }
}

/// Like `vectorized!`, with the [`Dot`](super::dot::Dot) of `pairs`. It is compiled for f32 alone.
macro_rules! with_pairs {
    ($pairs:expr, $real:ty, |$simd:ident, $dot:ident| $body:expr) => {
        if const { <$real>::IS_SINGLE } {
            match $pairs {
                Pairs::Hardware($dot) => $dot.vectorize(
                    #[inline(always)]
                    |$simd| $body,
                ),
                #[cfg(test)]
                Pairs::Model => {
                    let $dot = $crate::cpu::matmul::model::Model;
                    vectorized!(|$simd| $body)
                }
            }
        } else {
            unreachable!("only f32 is multiplied in pairs")
        }
    };
}
pub(super) use with_pairs;

/// Writes a word for each value of `low`, and on to the end of the vector. Zeros stand in for the
/// values that `high` lacks.
pub(crate) fn zip<A: Real>(low: &[A], high: &[A], words: &mut [A]) {
    let [low, high] = [low, high].map(|data| Rows { data, count: 1, len: data.len(), stride: 0 });
    zip_rows(low, high, words, 0)
}

/// The same for each row, whose words start `pitch` apart. `high` may lack rows too.
pub(super) fn zip_rows<A: Real>(lows: Rows<A>, highs: Rows<A>, words: &mut [A], pitch: usize) {
    if const { A::IS_DOUBLE } {
        unreachable!("only f32 is multiplied in pairs")
    } else {
        vectorized!(|simd| for row in 0..lows.count {
            let (low, words) = (lows.row(row), &mut words[row * pitch..]);
            let high = if row < highs.count { highs.row(row) } else { &[] };
            for at in (0..low.len()).step_by(A::LANES) {
                let high = Vector::load(simd, high.get(at..).unwrap_or_default());
                Vector::load(simd, &low[at..]).bf16_pairs(high).store(&mut words[at..]);
            }
        })
    }
}
