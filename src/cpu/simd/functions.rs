//! The functions of users' formulas. Unlike those in `math.rs`, they take any argument, and treat infinities and NaN
//! as C does.

use std::f64::consts::{FRAC_1_PI, FRAC_2_SQRT_PI, SQRT_2};

use fearless_simd::{Simd, SimdBase, SimdFloat, SimdMask};

use super::abreast::Abreast;
use super::math::LN_2_HIGH;
use super::vector::{Lanes, Real, Vector, inlined};

/// π / 2 in four parts. The first three have 11 bits, so that their products with up to 2¹³ quadrants are exact.
const QUARTER_TURN: [f64; 4] =
    [1.5703125, 4.837512969970703e-4, 7.549533620476723e-8, 2.563344151594519e-12];
const LARGEST_ANGLE: f64 = 8192.0;

/// The series of (sin r - r) / r³, in r².
const SINE_SERIES: [f64; 10] = {
    let (mut series, mut k) = ([-1.0 / 6.0; 10], 1);
    while k < series.len() {
        series[k] = -series[k - 1] / ((2 * k + 2) * (2 * k + 3)) as f64;
        k += 1;
    }
    series
};

/// A minimax fit of the same, up to r = π / 2.
const SINE_FIT_F32: [f64; 4] = [-0.1666665948, 0.008333064163, -0.0001980943982, 2.605399564e-06];

/// The series of erf x / x, in x².
const ERF_SERIES: [f64; 19] = {
    let (mut series, mut power, mut k) = ([0.0; 19], FRAC_2_SQRT_PI, 0);
    while k < series.len() {
        series[k] = power / (2 * k + 1) as f64;
        k += 1;
        power /= -(k as f64);
    }
    series
};

/// A minimax fit of (tanh x - x) / x³ in x², up to x = 0.625.
const TANH_FIT_F32: [f64; 5] =
    [-0.3333328194, 0.1333144219, -0.05373971455, 0.02063908538, -0.005704984803];

/// Whether the instructions for a maximum and a minimum give NaN if their second operand is that.
const KEEPS_SECOND_NAN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

impl<S: Simd, A: Real> Vector<S, A> {
    inlined! {
        pub fn floor(self) -> Self { Self(self.0.floor()) }

        /// A tie goes to the even number.
        pub fn round(self) -> Self { Self(self.0.round_ties_even()) }

        /// `bound` where this is below it. NaN stays NaN.
        pub fn at_least(self, bound: impl Lanes<S, A>) -> Self {
            let bound = Self(bound.native(self.simd()));
            if KEEPS_SECOND_NAN { bound.max(self) } else { self.lt(bound).select(bound, self) }
        }

        /// `bound` where this is above it. NaN stays NaN.
        pub(super) fn at_most(self, bound: impl Lanes<S, A>) -> Self {
            let bound = Self(bound.native(self.simd()));
            if KEEPS_SECOND_NAN { Self(bound.0.min(self.0)) } else { self.gt(bound).select(bound, self) }
        }

        /// NaN if either is.
        pub fn larger(self, other: Self) -> Self { self.eq(self).select(other.at_least(self), f64::NAN) }

        /// NaN if either is.
        pub fn smaller(self, other: Self) -> Self { self.eq(self).select(other.at_most(self), f64::NAN) }

        /// The optimiser removes the work for the second vector, here and in the next.
        fn exp(self) -> Self { Abreast([self; 2]).exp().0[0] }

        /// tanh x, within 4 ε.
        pub fn tanh(self) -> Self { Abreast([self; 2]).tanh().0[0] }

        /// tanh x, in f32 within 1.5 ε. It is slower, and for recurrences, which pass its error from step to step.
        pub fn tanh_closely(self) -> Self {
            if const { A::IS_DOUBLE } {
                return self.tanh();
            }
            let square = self * self;
            let near = (square.polynomial(&TANH_FIT_F32) * square).mul_add(self, self);
            let far = 1.0 - 2.0 / ((self.abs() * 2.0).exp() + 1.0);
            self.abs().lt(0.625).select(near, Self(far.0.copysign(self.0)))
        }

        /// 1 / (1 + e⁻ˣ) within 2 ε, for the same use. A step of Newton's method undoes the rounding of the sum.
        pub fn sigmoid_closely(self) -> Self {
            let power = (-self).exp();
            let y = 1.0 / (power + 1.0);
            let residual = (-y).mul_add(power, 1.0 - y);
            power.lt(1e30).select(y.mul_add(residual, y), y)
        }

        /// eˣ - 1, within 3 ε.
        pub fn exp_m1(self) -> Self {
            let [power, r, series] = self.exp_parts();
            let near = self.exp_underflows().select(-1.0, (series * r).mul_add(power, power - 1.0));
            self.gt(40.0).select(self.exp(), near)
        }

        /// ln x, within 3 ε.
        pub fn log(self) -> Self {
            let [high, low] = self.log_parts(self - 1.0);
            high + low
        }

        /// ln(1 + x), within 3 ε.
        pub fn log1p(self) -> Self {
            let [high, low] = (self + 1.0).log_parts(self);
            high + low
        }

        /// ln x as an exact, finite multiple of `LN_2_HIGH` and a small rest, given also x - 1.
        fn log_parts(self, excess: Self) -> [Self; 2] {
            let is_tiny = self.lt(if A::IS_DOUBLE { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() });
            let normal = is_tiny.select(self * (1u64 << 60) as f64, self);
            let [n, rest] = normal.ln_parts(excess, is_tiny.select(60.0, 0.0));
            let at_the_ends = self.eq(0.0).select(f64::NEG_INFINITY, self.gt(0.0).select(self, f64::NAN));
            [n * LN_2_HIGH, (self.gt(0.0) & self.lt(f64::INFINITY)).select(rest, at_the_ends)]
        }

        /// xʸ, within (3 + |y|) ε.
        pub fn pow(self, y: Self) -> Self {
            // Every exponent past this is even, and gives 0, 1 or infinity.
            let y = y.at_least(-1e30).at_most(1e30);
            // y ln |x| in two parts, since its rounding would be a large share of the result's.
            let [high, low] = self.abs().log_parts(self.abs() - 1.0);
            let product = high.weigh(y);
            let exponent = y.mul_add(low, product);
            let error = y.mul_add(low, product - exponent) + Self(y.0.mul_add_precise(high.0, (-product).0));
            let magnitude = exponent.exp() * (error.abs().lt(0.5).select(error, 0.0) + 1.0);
            let is_even = (y * 0.5).floor().eq(y * 0.5);
            let if_negative = y.floor().eq(y).select(is_even.select(magnitude, -magnitude), f64::NAN);
            (y.eq(0.0) | self.eq(1.0)).select(1.0, self.lt(0.0).select(if_negative, magnitude))
        }

        /// sin x or cos x, within 2 ε.
        pub fn sine(self, is_cosine: bool) -> Self {
            // The result is (-1)ⁿ sin r, where x + phase π = n π + r with |r| ≤ π / 2.
            let phase = if is_cosine { 0.5 } else { 0.0 };
            let n = self.mul_add(FRAC_1_PI, phase).round();
            let (half_turns, mut r) = (n - phase, self);
            for part in QUARTER_TURN {
                r = half_turns.mul_add(-2.0 * part, r);
            }
            let terms: &[f64] = if A::IS_DOUBLE { &SINE_SERIES } else { &SINE_FIT_F32 };
            let sine = ((r * r).polynomial(terms) * (r * r)).mul_add(r, r);
            let mut result = (n * 0.5).floor().eq(n * 0.5).select(sine, -sine);
            if self.abs().0.simd_gt(Self::splat(self.simd(), LARGEST_ANGLE).0).any_true() {
                sines_of_large_angles(self.lanes(), is_cosine, result.0.as_mut_slice());
            }
            result
        }

        /// The error function, for f64.
        pub fn erf_by_series(self) -> Self {
            let far = (self.abs() * -SQRT_2).normal()[0].mul_add(-2.0, 1.0);
            let near = self * (self * self).polynomial(&ERF_SERIES);
            self.abs().lt(1.0).select(near, self.lt(0.0).select(-far, far))
        }
    }
}

/// Replaces only those results, so that no lane depends on its neighbours.
#[cold]
#[inline(never)]
fn sines_of_large_angles<A: Real>(angles: &[A], is_cosine: bool, results: &mut [A]) {
    for (angle, result) in angles.iter().map(|angle| angle.to_f64()).zip(results) {
        if angle.abs() > LARGEST_ANGLE {
            *result = A::from_f64(if is_cosine { angle.cos() } else { angle.sin() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::math::tests::assert_within;
    use crate::cpu::simd::on_every_level;

    fn assert_bounds<S: Simd, A: Real>(simd: S) {
        let check = |range, actual, expected| assert_within::<S, A>(simd, range, actual, expected);
        let (lowest, highest, tiny) =
            if A::IS_DOUBLE { (-707.0, 709.7, 1e-310) } else { (-86.0, 88.7, 1e-40) };
        check((lowest, highest, 2.0), Vector::exp, f64::exp);
        for (from, to) in [(-1e-9, 1e-9), (-2.0, 2.0), (-800.0, highest)] {
            check((from, to, 3.0), Vector::exp_m1, f64::exp_m1);
        }
        for (from, to) in [(tiny, 1e3 * tiny), (0.25, 4.0), (1.0, 1e30)] {
            check((from, to, 3.0), Vector::log, f64::ln);
        }
        for (from, to) in [(-1e-9, 1e-9), (-0.999, 3.0), (1.0, 1e30)] {
            check((from, to, 3.0), Vector::log1p, f64::ln_1p);
        }
        for limit in [1e-6, 1.0, 7.0, 8000.0, 1e9] {
            check((-limit, limit, 2.0), |x| x.sine(false), f64::sin);
            check((-limit, limit, 2.0), |x| x.sine(true), f64::cos);
            check((-limit, limit, 4.0), |x| Abreast([x; 2]).erf().0[1], libm::erf);
            check((-limit, limit, 4.0), |x| Abreast([x; 2]).tanh().0[1], f64::tanh);
            check(
                (-limit, limit, if A::IS_DOUBLE { 4.0 } else { 1.5 }),
                Vector::tanh_closely,
                f64::tanh,
            );
        }
        check((-80.0, 80.0, 3.0), |x| Abreast([x; 2]).sigmoid().0[1], |x| 1.0 / (1.0 + (-x).exp()));
        check((-80.0, 80.0, 2.0), Vector::sigmoid_closely, |x| 1.0 / (1.0 + (-x).exp()));
        check((1e-9, 1e9, 5.5), |x| x.pow(Vector::splat(x.simd(), 2.5)), |x| x.powf(2.5));
        check((-9.0, -1e-3, 10.0), |x| x.pow(Vector::splat(x.simd(), -7.0)), |x| x.powf(-7.0));
    }

    fn assert_special_values<S: Simd, A: Real>(simd: S) {
        let specials =
            [f64::NEG_INFINITY, -1e30, -2.0, -1.0, 0.0, 1.0, 2.0, 1e30, f64::INFINITY, f64::NAN];
        let assert_same = |actual: Vector<S, A>, expected: f64, what: String| {
            let (actual, expected) = (actual.lanes()[0].to_f64(), A::from_f64(expected).to_f64());
            let is_close =
                (actual - expected).abs() <= 1e-6 * expected.abs() && expected.is_finite();
            assert!(
                actual == expected || is_close || actual.is_nan() && expected.is_nan(),
                "{what}: {actual}"
            );
        };
        for x in specials.map(|x| A::from_f64(x).to_f64()) {
            let vector = Vector::<S, A>::splat(simd, x);
            assert_same(vector.exp(), x.exp(), format!("exp {x}"));
            assert_same(vector.exp_m1(), x.exp_m1(), format!("exp_m1 {x}"));
            assert_same(vector.log(), x.ln(), format!("log {x}"));
            assert_same(vector.log1p(), x.ln_1p(), format!("log1p {x}"));
            assert_same(vector.sine(false), x.sin(), format!("sin {x}"));
            let pair = Abreast([vector; 2]);
            assert_same(pair.erf().0[0], libm::erf(x), format!("erf {x}"));
            assert_same(pair.tanh().0[0], x.tanh(), format!("tanh {x}"));
            assert_same(vector.tanh_closely(), x.tanh(), format!("tanh_closely {x}"));
            assert_same(pair.sigmoid().0[0], 1.0 / (1.0 + (-x).exp()), format!("sigmoid {x}"));
            assert_same(
                vector.sigmoid_closely(),
                1.0 / (1.0 + (-x).exp()),
                format!("sigmoid_closely {x}"),
            );
            let one = Vector::splat(simd, 1.0);
            for [a, b] in [[vector, one], [one, vector]] {
                assert_same(a.larger(b), if x < 1.0 { 1.0 } else { x }, format!("larger {x}"));
                assert_same(a.smaller(b), if x > 1.0 { 1.0 } else { x }, format!("smaller {x}"));
            }
            // A negative base has a power only for a whole exponent, even where C gives it one.
            let exponents = [-3.0, -2.0, -0.25, 0.0, 0.25, 3.0, 1e30, f64::INFINITY, f64::NAN];
            for y in
                exponents.into_iter().filter(|y: &f64| x > f64::NEG_INFINITY || y.fract() == 0.0)
            {
                assert_same(vector.pow(Vector::splat(simd, y)), x.powf(y), format!("{x} to {y}"));
            }
        }
    }

    #[test]
    fn functions_keep_their_error_bounds_and_special_values() {
        on_every_level!(|simd| {
            assert_bounds::<_, f32>(simd);
            assert_bounds::<_, f64>(simd);
            assert_special_values::<_, f32>(simd);
            assert_special_values::<_, f64>(simd);
        });
    }
}
