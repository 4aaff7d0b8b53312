//! The exponential and its kin on two vectors abreast, for the interpreter of formulas.
//!
//! Each is a long chain of dependent instructions. A processor overlaps only the chains that lie close together in
//! the code, so each step here is taken for both vectors before the next.

use std::f64::consts::{LN_2, LOG2_E};

use fearless_simd::{Simd, SimdFloat};

use super::math::{LN_2_HIGH, LN_2_LOW};
use super::vector::{Real, Vector, inlined};

#[derive(Clone, Copy)]
pub(crate) struct Abreast<S: Simd, A: Real>(pub [Vector<S, A>; 2]);

/// `both!(|a, b| a * b)`, where `a` and `b` name pairs outside, and one vector of each inside.
macro_rules! both {
    (|$($pair:ident),+| $value:expr) => {
        Abreast([{ $(let $pair = $pair.0[0];)+ $value }, { $(let $pair = $pair.0[1];)+ $value }])
    };
}

/// A minimax fit of atanh(erf x) / x in x², up to x = 4. It goes on growing past there.
#[rustfmt::skip]
const ERF_FIT_F32: [f64; 7] = [
    1.128379274, 0.1027690549, -1.918271179e-4, -6.197893966e-4, 8.763979931e-5, -5.669016417e-6, 1.418930414e-7,
];

impl<S: Simd, A: Real> Abreast<S, A> {
    inlined! {
        /// `factor` times the polynomial at `scale` x. Its coefficients are given lowest degree first.
        fn polynomial(self, coefficients: &[f64], [scale, factor]: [f64; 2]) -> Self {
            let (x, mut degree) = (self, coefficients.len() - 1);
            let mut sum = both!(|x| Vector::splat(x.simd(), coefficients[degree] * factor * scale.powi(degree as i32)));
            while degree > 0 {
                degree -= 1;
                let coefficient = coefficients[degree] * factor * scale.powi(degree as i32);
                sum = both!(|sum, x| sum.mul_add(x, coefficient));
            }
            sum
        }

        /// eˣ, within 2 ε. It is zero where it would be subnormal, or nearly so.
        pub fn exp(self) -> Self {
            let [low, high] = if A::IS_DOUBLE { [-708.3, 710.0] } else { [-87.3, 89.0] };
            let x = self;
            let x = both!(|x| x.at_least(low));
            let x = both!(|x| x.at_most(high));
            // x = n ln 2 + r. The result is 2ⁿ⁻¹ 2eʳ, since 2ⁿ itself may overflow where eˣ does not.
            let shift = Vector::<S, A>::POWER_SHIFT - 1.0;
            let shifted = both!(|x| x.mul_add(LOG2_E, shift));
            let n = both!(|shifted| shifted - shift);
            let r = both!(|n, x| n.mul_add(-LN_2_HIGH, x));
            let r = both!(|n, r| n.mul_add(-LN_2_LOW, r));
            let series = r.polynomial(Vector::<S, A>::EXP_TERMS, [1.0, 2.0]);
            let doubled = both!(|series, r| series.mul_add(r, 2.0));
            both!(|doubled, shifted| doubled * shifted.shifted_into_exponent())
        }

        /// 1 / (1 + e⁻ˣ), within 3 ε.
        pub fn sigmoid(self) -> Self {
            let x = self;
            let power = both!(|x| -x).exp();
            let sum = both!(|power| power + 1.0);
            both!(|sum| 1.0 / sum)
        }

        /// tanh x, within 4 ε.
        pub fn tanh(self) -> Self {
            let x = self;
            let a = both!(|x| x.abs());
            let a = both!(|a| a.at_most(20.0));
            // 2a = n ln 2 + 2h. One rounded ln 2 will do: the result hardly depends on e²ᵃ where n is large.
            let shift = Vector::<S, A>::POWER_SHIFT;
            let shifted = both!(|a| a.mul_add(2.0 * LOG2_E, shift));
            let n = both!(|shifted| shifted - shift);
            let h = both!(|n, a| n.mul_add(-LN_2 / 2.0, a));
            let series = h.polynomial(Vector::<S, A>::EXP_TERMS, [2.0, 2.0]);
            let small = both!(|series, h| series * h);
            let power = both!(|shifted| shifted.shifted_into_exponent());
            let exp_m1 = both!(|small, power| small.mul_add(power, power - 1.0));
            let ratio = both!(|exp_m1| exp_m1 / (exp_m1 + 2.0));
            both!(|ratio, x| Vector(ratio.0.copysign(x.0)))
        }

        /// The error function, within 4 ε.
        pub fn erf(self) -> Self {
            let x = self;
            if const { A::IS_DOUBLE } {
                return both!(|x| x.erf_by_series());
            }
            let fit = both!(|x| x * x).polynomial(&ERF_FIT_F32, [1.0, 1.0]);
            both!(|fit, x| fit * x).tanh()
        }
    }
}
