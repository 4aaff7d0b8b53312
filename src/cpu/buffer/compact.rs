//! The two compact forms of an optimizer's f32 state. docs/formats.md defines them, and
//! cuda/include/compact.cuh has the same code.

use candle_core::CpuStorage;

use super::slices::{shorts, take};
use crate::cpu::simd::{Real, vectorized};

/// The loops here are plain ones, which the compiler turns into vectors. Only f32 gets to them.
macro_rules! for_singles {
    ($real:ty, $body:expr) => {
        if const { <$real>::IS_SINGLE } {
            vectorized!(|_simd| $body)
        }
    };
}

/// How far apart the values of a half type are. A remainder counts in 2⁻¹⁶ of that.
#[derive(Clone, Copy)]
pub(super) struct Spacing {
    fraction_bits: u32,
    /// The f32 exponent field below which the spacing shrinks no more.
    least_exponent: u32,
}

impl Spacing {
    pub const F16: Self = Self { fraction_bits: 10, least_exponent: 127 - 14 };
    /// The floor keeps every unit a normal f32.
    pub const BF16: Self = Self { fraction_bits: 7, least_exponent: 127 - 100 };

    /// The exponent field of the unit at `rounded`.
    #[inline(always)]
    fn unit(self, rounded: f32) -> u32 {
        (rounded.to_bits() >> 23 & 0xff).max(self.least_exponent) - self.fraction_bits - 16
    }

    pub fn add_remainders<A: Real>(self, values: &mut [A], remainders: &[i16]) {
        for_singles!(A, {
            for (value, &remainder) in values.iter_mut().zip(remainders) {
                let unit = f32::from_bits(self.unit(value.to_f32()) << 23);
                *value = A::from_f32(value.to_f32() + f32::from(remainder) * unit);
            }
        })
    }

    pub fn find_remainders<A: Real>(self, exact: &[A], rounded: &[A], remainders: &mut [i16]) {
        /// Adding this leaves the nearest whole number in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        for_singles!(A, {
            for ((remainder, exact), rounded) in remainders.iter_mut().zip(exact).zip(rounded) {
                let per_unit = f32::from_bits((254 - self.unit(rounded.to_f32())) << 23);
                let units = (exact.to_f32() - rounded.to_f32()) * per_unit;
                // Infinities and NaN keep a remainder of 0.
                let units = if units.abs() <= 32768.0 { units.min(32767.0) } else { 0.0 };
                *remainder = (units + ROUNDER).to_bits() as i16;
            }
        })
    }
}

/// How many values of a byte each share a top level.
pub(crate) const GROUP: usize = 128;

/// Values of a byte each. A *level* is the exponent and three more bits of an f32, and a code counts
/// the levels down from the top one of its group.
pub(crate) struct Bytes<'a> {
    codes: &'a mut [u8],
    tops: &'a mut [i16],
    /// The bit of a code that holds the sign, or 0.
    sign: u32,
    /// Says which way the first value rounds. It grows by [`STRIDE`] from each to the next.
    seed: u32,
}

const STRIDE: u32 = 0x9e37_79b1;

impl<'a> Bytes<'a> {
    pub fn new([codes, tops]: [&'a mut CpuStorage; 2], signed: bool, seed: u32) -> Self {
        let CpuStorage::U8(codes) = codes else { unreachable!("the crate made it as u8") };
        Self { codes, tops: shorts(tops), sign: u32::from(signed) << 7, seed }
    }

    /// Takes whole groups off, or all that is left.
    pub(super) fn take(&mut self, len: usize) -> Self {
        let (codes, tops) = (take(&mut self.codes, len), take(&mut self.tops, len.div_ceil(GROUP)));
        let first = Self { codes, tops, sign: self.sign, seed: self.seed };
        self.seed = self.seed.wrapping_add(STRIDE.wrapping_mul(len as u32));
        first
    }

    pub(super) fn decode<A: Real>(&self, to: &mut Vec<A>) {
        to.resize(self.codes.len(), A::default());
        // Without a sign it is a divisor, and must never be rounded down to 0.
        let (sign, zero) = (self.sign, if self.sign == 0 { u32::MAX } else { 127 });
        let groups = to.chunks_mut(GROUP).zip(self.codes.chunks(GROUP)).zip(&*self.tops);
        for_singles!(A, {
            for ((values, codes), &top) in groups {
                for (value, &code) in values.iter_mut().zip(codes) {
                    let (negative, depth) = (u32::from(code) & sign, u32::from(code) & !sign);
                    let level = if depth == zero { 0 } else { (top as u32).saturating_sub(depth) };
                    *value = A::from_f32(f32::from_bits(negative << 24 | level << 20));
                }
            }
        })
    }

    /// Rounds up or down at random, so that changes far below a level still add up.
    pub(super) fn encode<A: Real>(self, values: &[A]) {
        let (sign, mut seed, mut levels) = (self.sign, self.seed, [0; GROUP]);
        let groups = values.chunks(GROUP).zip(self.codes.chunks_mut(GROUP)).zip(self.tops);
        for_singles!(A, {
            for ((values, codes), stored_top) in groups {
                let mut top = 0;
                for (level, value) in levels.iter_mut().zip(values) {
                    let magnitude = value.to_f32().abs().to_bits();
                    *level = ((magnitude + (mix(seed) >> 12)) >> 20).min(0x7ff);
                    (top, seed) = (top.max(*level), seed.wrapping_add(STRIDE));
                }
                for ((code, level), value) in codes.iter_mut().zip(levels).zip(values) {
                    let negative = value.to_f32().to_bits() >> 24 & sign;
                    *code = (negative | (top - level).min(255 - sign)) as u8;
                }
                *stored_top = top as i16;
            }
        })
    }
}

/// The finaliser of MurmurHash3, less its last step, which changes only low bits.
#[inline(always)]
fn mix(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35)
}
