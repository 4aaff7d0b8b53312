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
    ($name:ident, clamped: $clamped:literal, |$x:ident| $body:expr) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name;

        impl Curve for $name {
            const IS_CLAMPED: bool = $clamped;

            #[inline(always)]
            fn at<S: Simd, A: Real>(self, $x: Vector<S, A>) -> [Vector<S, A>; 2] {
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

// Comparisons let NaN through, which `max` and `min` might not.
curve!(Relu, clamped: true, |x| [x.le(0.0).select(0.0, x), x.le(0.0).select(0.0, 1.0)]);
