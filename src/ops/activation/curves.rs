//! Each function's value and slope, on the CPU. At a kink the slope is PyTorch's.

use super::function::{GELU_CUBIC, GELU_LINEAR};
use crate::cpu::{Real, Simd, Vector};

pub(super) trait Curve: Copy + Sync {
    /// Whether a slope of zero stops even a gradient that is infinite, as in `sqrt(relu(x))`.
    const IS_CLAMPED: bool;

    /// f(x) and f'(x). Whichever a caller does not use is optimised away.
    fn at<S: Simd, A: Real>(self, x: Vector<S, A>) -> [Vector<S, A>; 2];

    #[inline(always)]
    fn chain<S: Simd, A: Real>(slope: Vector<S, A>, gradient: Vector<S, A>) -> Vector<S, A> {
        if Self::IS_CLAMPED { slope.weigh(gradient) } else { slope * gradient }
    }
}

macro_rules! curve {
    ($name:ident $({ $($field:ident),+ })?, clamped: $clamped:literal, |$x:ident| $body:expr) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name { $($(pub $field: f64),+)? }

        impl Curve for $name {
            const IS_CLAMPED: bool = $clamped;

            #[inline(always)]
            fn at<S: Simd, A: Real>(self, $x: Vector<S, A>) -> [Vector<S, A>; 2] {
                let Self { $($($field),+)? } = self;
                $body
            }
        }
    };
}

curve!(Silu, clamped: false, |x| {
    let [yes, no] = x.sigmoids();
    [x * yes, (x * yes).mul_add(no, yes)]
});

curve!(GeluTanh, clamped: false, |x| {
    let [yes, no] = (x * (x * x).mul_add(GELU_CUBIC, GELU_LINEAR)).sigmoids();
    [x * yes, yes + (yes * no).weigh(x * (x * x).mul_add(3.0 * GELU_CUBIC, GELU_LINEAR))]
});

curve!(GeluErf, clamped: false, |x| {
    let [below, density] = x.normal();
    [x * below, x.mul_add(density, below)]
});

curve!(Sigmoid, clamped: false, |x| {
    let [yes, no] = x.sigmoids();
    [yes, yes * no]
});

// tanh(softplus x) = n / (n + 2), with n = eˣ (eˣ + 2). Above zero, both are divided by e²ˣ.
curve!(Mish, clamped: false, |x| {
    let (small, negative) = ((-x.abs()).exp_nonpositive(), x.lt(0.0));
    let n = negative.select(small * (small + 2.0), small.mul_add(2.0, 1.0));
    let inverse = 1.0 / (n + negative.select(2.0, small * small * 2.0));
    let rise = negative.select(small, small * small) * small.mul_add(4.0, 4.0) * inverse * inverse;
    [x * (n * inverse), n.mul_add(inverse, rise.weigh(x))]
});

// Comparisons let NaN through, which `max` and `min` might not.
curve!(Relu, clamped: true, |x| [x.le(0.0).select(0.0, x), x.le(0.0).select(0.0, 1.0)]);

curve!(Relu6, clamped: true, |x| {
    let (low, high) = (x.le(0.0), (-x).le(-6.0));
    [low.select(0.0, high.select(6.0, x)), (low | high).select(0.0, 1.0)]
});

curve!(ReluSquared, clamped: true, |x| {
    let [positive, _] = Relu {}.at(x);
    [positive * positive, positive * 2.0]
});

curve!(HardSigmoid, clamped: true, |x| {
    let (low, high) = (x.le(-3.0), (-x).le(-3.0));
    [low.select(0.0, high.select(1.0, (x + 3.0) * (1.0 / 6.0))), (low | high).select(0.0, 1.0 / 6.0)]
});

curve!(HardSwish, clamped: true, |x| {
    let [share, slope] = HardSigmoid {}.at(x);
    [x * share, share + slope.weigh(x)]
});

curve!(LeakyRelu { slope }, clamped: false, |x| {
    let factor = x.gt(0.0).select(1.0, slope);
    [x * factor, factor]
});

curve!(Elu { alpha, scale }, clamped: false, |x| {
    let (positive, depth) = (x.gt(0.0), alpha * scale);
    [
        positive.select(x * scale, x.exp_m1_nonpositive() * depth),
        positive.select(scale, x.exp_nonpositive() * depth),
    ]
});
