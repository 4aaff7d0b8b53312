//! Elementary functions on vectors. Each doc gives an error bound, which the tests hold it to.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use fearless_simd::{Simd, SimdFloat};

use super::vector::{Mask, Real, Vector, inlined};

/// ln 2 in two parts. The first has so few bits that a whole multiple of it is exact.
pub(super) const LN_2_HIGH: f64 = 0.693359375;
pub(super) const LN_2_LOW: f64 = -2.121_944_400_546_905_8e-4;

/// 1 / k!
const EXP_SERIES: [f64; 14] = {
    let mut terms = [1.0; 14];
    let mut k = 1;
    while k < terms.len() {
        terms[k] = terms[k - 1] / k as f64;
        k += 1;
    }
    terms
};

/// A Chebyshev fit of (eʳ - 1) / r for |r| ≤ ln 2 / 2, a term shorter than the series.
#[rustfmt::skip]
const EXP_FIT_F32: [f64; 6] = [
    1.00000001077157, 0.5000000013457716, 0.16666505260411038,
    0.04166646500609569, 0.008369148490570287, 0.0013933641027507298,
];

/// 2 / (2k + 1)
const LN_SERIES: [f64; 11] = {
    let mut terms = [0.0; 11];
    let mut k = 0;
    while k < terms.len() {
        terms[k] = 2.0 / (2 * k + 1) as f64;
        k += 1;
    }
    terms
};

/// Chebyshev fits of Φ(-a) exp(a² / 2) / t as a polynomial in 2t - 1, where t = 5 / (5 + a), for
/// a up to 14 and 38.5: past those the exponential underflows.
#[rustfmt::skip]
const NORMAL_TAIL_F32: [f64; 10] = [
    0.15383860828909968, 0.13307648611474665, 0.09906129457029736, 0.06270710528230611,
    0.033001001202329704, 0.013820819793279234, 0.004178708436239979, 0.0005966372353788705,
    -0.0002040833940390796, -7.658036366048214e-05,
];
#[rustfmt::skip]
const NORMAL_TAIL_F64: [f64; 22] = [
    0.15383860995001258, 0.13307650057801135, 0.09906112319399485, 0.0627066313342592,
    0.033004073234099034, 0.013823727741302918, 0.00415901335953071, 0.000598675353718881,
    -0.00015957387508894072, -0.00010897981176647444, -1.187517296917346e-05, 9.952567173585997e-06,
    3.3363412831181248e-06, -7.962274013875799e-07, -5.540690835310937e-07, 6.748558889352113e-08,
    8.689973087655844e-08, -8.741854786113436e-09, -1.334826341090726e-08, 2.1227965874845322e-09,
    1.531759247572169e-09, -4.4683415900983613e-10,
];

impl<S: Simd, A: Real> Vector<S, A> {
    const FRACTION_BITS: u32 = if A::IS_DOUBLE { 52 } else { 23 };
    const EXPONENT_BIAS: f64 = if A::IS_DOUBLE { 1023.0 } else { 127.0 };
    /// Adding this to a small number leaves the nearest integer in the sum's lowest bits.
    const INTEGER_SHIFT: f64 = (1u64 << Self::FRACTION_BITS) as f64;
    /// The same, with the bias of an exponent added to that integer.
    pub(super) const POWER_SHIFT: f64 = Self::INTEGER_SHIFT + Self::EXPONENT_BIAS;
    /// Of (eʳ - 1) / r, for |r| ≤ ln 2 / 2.
    pub(super) const EXP_TERMS: &'static [f64] =
        if A::IS_DOUBLE { EXP_SERIES.split_at(1).1 } else { &EXP_FIT_F32 };

    inlined! {
        /// Evaluates a polynomial whose coefficients are given lowest degree first.
        pub(super) fn polynomial(self, coefficients: &[f64]) -> Self {
            let mut degree = coefficients.len() - 1;
            let mut sum = Self::splat(self.simd(), coefficients[degree]);
            while degree > 0 {
                degree -= 1;
                sum = sum.mul_add(self, coefficients[degree]);
            }
            sum
        }

        /// Whether eˣ is too small to be a normal number.
        pub(super) fn exp_underflows(self) -> Mask<S, A> {
            self.lt(if A::IS_DOUBLE { -708.0 } else { -87.0 })
        }

        /// 2ⁿ, r and (eʳ - 1) / r, where x = n ln 2 + r with |r| ≤ ln 2 / 2, unless eˣ underflows.
        pub(super) fn exp_parts(self) -> [Self; 3] {
            let shifted = self.mul_add(LOG2_E, Self::POWER_SHIFT);
            let n = shifted - Self::POWER_SHIFT;
            let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, self));
            [shifted.shifted_into_exponent(), r, r.polynomial(Self::EXP_TERMS)]
        }

        /// 2ⁿ, if this is n + `POWER_SHIFT`.
        pub(super) fn shifted_into_exponent(self) -> Self {
            Self(SimdFloat::from_bits(self.0.to_bits() << Self::FRACTION_BITS))
        }

        /// eˣ for x ≤ 0, within 2 ε. It is zero where it underflows, which keeps slow subnormals out
        /// of products.
        pub fn exp_nonpositive(self) -> Self {
            let [power, r, series] = self.exp_parts();
            self.exp_underflows().select(0.0, series.mul_add(r, 1.0) * power)
        }

        /// The standard normal distribution function and density, each within (4 + x²) ε.
        pub fn normal(self) -> [Self; 2] {
            let bell = (self * self * -0.5).exp_nonpositive();
            let t = 5.0 / (self.abs() + 5.0);
            let fit: &[f64] = if A::IS_DOUBLE { &NORMAL_TAIL_F64 } else { &NORMAL_TAIL_F32 };
            let tail = t.mul_add(2.0, -1.0).polynomial(fit) * t * bell;
            [self.lt(0.0).select(tail, 1.0 - tail), bell * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0)]
        }

        /// ln x for a positive, normal, finite x, within 3 ε. NaN stays NaN.
        pub fn ln(self) -> Self {
            self.ln_near_one(self - 1.0)
        }

        /// ln(1 + x) for x > -1, within 3 ε.
        pub fn ln_1p(self) -> Self {
            (self + 1.0).ln_near_one(self)
        }

        /// ln x, given also x - 1 without the rounding that x has suffered.
        pub fn ln_near_one(self, excess: Self) -> Self {
            let [n, rest] = self.ln_parts(excess, Self::splat(self.simd(), 0.0));
            n.mul_add(LN_2_HIGH, rest)
        }

        /// n and the rest, where the logarithm of x, halved so many times, is n `LN_2_HIGH` + rest.
        pub(super) fn ln_parts(self, excess: Self, halvings: Self) -> [Self; 2] {
            // x = 2ⁿ m with √½ ≤ m < √2, and ln m = 2 atanh s with s = (m - 1) / (m + 1).
            let simd = self.simd();
            let one = Self::splat(simd, 1.0).0.to_bits();
            let root_half = Self::splat(simd, FRAC_1_SQRT_2).0.to_bits();
            let exponent = (self.0.to_bits() - root_half + one) >> Self::FRACTION_BITS;
            let m = self.0.to_bits() - (exponent << Self::FRACTION_BITS) + one;
            let shifted = exponent | Self::splat(simd, Self::INTEGER_SHIFT).0.to_bits();
            let n = Self(SimdFloat::from_bits(shifted)) - Self::POWER_SHIFT - halvings;
            let f = n.eq(0.0).select(excess, Self(SimdFloat::from_bits(m)) - 1.0);
            let s = f / (f + 2.0);
            let series = (s * s).polynomial(&LN_SERIES[..if A::IS_DOUBLE { 11 } else { 5 }]);
            let keeps_nan = self * 0.0;
            [n, s.mul_add(series, n.mul_add(LN_2_LOW, keeps_nan))]
        }

        /// σ(x) and σ(-x), each within 3 ε: neither is found by subtracting the other from 1.
        pub fn sigmoids(self) -> [Self; 2] {
            let small = (-self.abs()).exp_nonpositive();
            let upper = 1.0 / (small + 1.0);
            let (lower, negative) = (small * upper, self.lt(0.0));
            [negative.select(lower, upper), negative.select(upper, lower)]
        }

        /// ln(1 + eˣ) and ln(1 + e⁻ˣ), each within 4 ε.
        pub fn softpluses(self) -> [Self; 2] {
            let rest = (-self.abs()).exp_nonpositive().ln_1p();
            [self.max(0.0) + rest, (-self).max(0.0) + rest]
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::cpu::simd::on_every_level;

    /// Asserts a relative error of at most `bound` ε over `from..=to`, and that NaN stays NaN.
    pub fn assert_within<S: Simd, A: Real>(
        simd: S,
        (from, to, bound): (f64, f64, f64),
        actual: fn(Vector<S, A>) -> Vector<S, A>,
        expected: fn(f64) -> f64,
    ) {
        // In f64 the reference has a rounding error of its own.
        let limit =
            if A::IS_DOUBLE { (bound + 1.0) * f64::EPSILON } else { bound * 2f64.powi(-23) };
        let at = |x| actual(Vector::splat(simd, x)).lanes()[0].to_f64();
        for step in 0..=20_000 {
            let x = A::from_f64(from + (to - from) * f64::from(step) / 20_000.0).to_f64();
            let (actual, expected) = (at(x), expected(x));
            assert!(
                (actual - expected).abs() <= limit * expected.abs(),
                "{x}: {actual} {expected}"
            );
        }
        assert!(at(f64::NAN).is_nan());
    }

    fn assert_bounds<S: Simd, A: Real>(simd: S) {
        let check = |range, actual, expected| assert_within::<S, A>(simd, range, actual, expected);
        let lowest = if A::IS_DOUBLE { -708.0 } else { -87.0 };
        check((lowest, 0.0, 2.0), Vector::exp_nonpositive, f64::exp);
        for (from, to) in [(1e-7, 1e-3), (0.25, 4.0), (1.0, 1e9)] {
            check((from, to, 3.0), Vector::ln, f64::ln);
        }
        check((-0.9, 1.0, 3.0), Vector::ln_1p, f64::ln_1p);
        check((-1e-9, 1e-9, 3.0), Vector::ln_1p, f64::ln_1p);
        check((-80.0, 80.0, 3.0), |x| x.sigmoids()[0], |x| 1.0 / (1.0 + (-x).exp()));
        check((-80.0, 80.0, 3.0), |x| x.sigmoids()[1], |x| 1.0 / (1.0 + x.exp()));
        check((-80.0, 80.0, 4.0), |x| x.softpluses()[0], |x| x.exp().ln_1p());
        for (from, to) in [(-1.0, 1.0), (-4.0, -1.0), (-12.0, -4.0), (1.0, 4.0)] {
            let bound = 4.0 + f64::max(from * from, to * to);
            check((from, to, bound), |x| x.normal()[0], |x| libm::erfc(-x * FRAC_1_SQRT_2) / 2.0);
        }
        for x in [f64::NEG_INFINITY, -1e30, lowest - 1.0] {
            assert_eq!(Vector::<S, A>::splat(simd, x).exp_nonpositive().total(), 0.0);
        }
    }

    #[test]
    fn functions_keep_their_error_bounds() {
        on_every_level!(|simd| {
            assert_bounds::<_, f32>(simd);
            assert_bounds::<_, f64>(simd);
        });
    }
}
