//! Products on bf16 instructions.
//!
//! Two terms of a sum, rounded to bf16, share a *word* the size of an f32, and one instruction adds
//! both products to an f32 sum. A matrix of words is half as deep, and goes through the same panels
//! and tiles as one of f32. Nothing may compute with a word, which can look like a NaN.

use super::panels::Rows;
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::intrinsics::Bf16Instructions;
use crate::cpu::simd::{Real, Simd, Vector, vectorized};

/// How a tile takes one step along the depth.
pub(super) trait Dot: Copy {
    /// Whether each lane is one number, and so has a product of its own.
    const IS_PLAIN: bool = false;

    /// `sums + a b`, lane by lane.
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, operands: [Vector<S, A>; 2])
    -> Vector<S, A>;
}

#[derive(Clone, Copy)]
pub(super) struct Plain;

impl Dot for Plain {
    const IS_PLAIN: bool = true;

    #[inline(always)]
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, [a, b]: [Vector<S, A>; 2]) -> Vector<S, A> {
        a.mul_add(b, sums)
    }
}

#[cfg(target_arch = "x86_64")]
impl Dot for Bf16Instructions {
    #[inline(always)]
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, words: [Vector<S, A>; 2]) -> Vector<S, A> {
        self.add_pairs(sums, words)
    }
}

/// VDPBF16PS in software, so that every CPU can test the code around it.
#[cfg(any(test, not(target_arch = "x86_64")))]
#[derive(Clone, Copy)]
pub(super) struct Model;

#[cfg(any(test, not(target_arch = "x86_64")))]
impl Dot for Model {
    /// The upper halves come first. Each step is fused, and takes subnormals as zero.
    fn add<S: Simd, A: Real>(self, sums: Vector<S, A>, [a, b]: [Vector<S, A>; 2]) -> Vector<S, A> {
        let flush = |value: f32| if value.is_subnormal() { 0f32.copysign(value) } else { value };
        let lanes: [A; 16] = std::array::from_fn(|lane| {
            let words = [a, b].map(|words| words.lanes()[lane].to_f32().to_bits());
            let step = |sum: f32, shift: u32| {
                let [a, b] = words.map(|word| flush(f32::from_bits(word >> shift << 16)));
                flush(a.mul_add(b, flush(sum)))
            };
            A::from_f32(step(step(sums.lanes()[lane].to_f32(), 16), 0))
        });
        Vector::load_whole(sums.simd(), &lanes)
    }
}

/// What multiplies words.
#[derive(Clone, Copy)]
pub(crate) enum Pairs {
    #[cfg(target_arch = "x86_64")]
    Hardware(Bf16Instructions),
    #[cfg(any(test, not(target_arch = "x86_64")))]
    #[cfg_attr(not(test), expect(dead_code, reason = "no other instructions are used yet"))]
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
        #[cfg(target_arch = "x86_64")]
        return Bf16Instructions::if_fast().map(Self::Hardware);
        #[cfg(not(target_arch = "x86_64"))]
        None
    }
}

/// Like `vectorized!`, with the [`Dot`] of `pairs`. It is compiled for f32 alone.
macro_rules! with_pairs {
    ($pairs:expr, $real:ty, |$simd:ident, $dot:ident| $body:expr) => {
        if const { <$real>::IS_SINGLE } {
            match $pairs {
                #[cfg(target_arch = "x86_64")]
                Pairs::Hardware($dot) => $dot.vectorize(
                    #[inline(always)]
                    |$simd| $body,
                ),
                #[cfg(any(test, not(target_arch = "x86_64")))]
                Pairs::Model => {
                    let $dot = $crate::cpu::matmul::pairs::Model;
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
pub(super) fn zip<A: Real>(low: &[A], high: &[A], words: &mut [A]) {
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
