//! What users write a formula in.

use super::graph::{Elementary, Op};
use super::trace::{Traced, record};

/// A value in a formula for [`fuse`](crate::fuse). It stands for a tensor of any shape.
///
/// It has `+`, `-`, `*` and `/` with an `Expr` or an `f64` on either side, and negation. For finite values, each method
/// has the result and the gradient of PyTorch's function of the same name, also at ties and kinks. An `Expr` has a meaning only in the
/// closure that made it, and in the functions which that calls.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Expr(pub(super) Traced);

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Self(record(Op::Constant(value.to_bits()), &[]))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => { $(
        impl<Other: Into<Self>> std::ops::$name<Other> for Expr {
            type Output = Self;

            fn $method(self, other: Other) -> Self {
                self.with(Op::$name, other.into())
            }
        }

        impl std::ops::$name<Expr> for f64 {
            type Output = Expr;

            fn $method(self, other: Expr) -> Expr {
                Expr::from(self).with(Op::$name, other)
            }
        }
    )* };
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl std::ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1.0
    }
}

macro_rules! elementary {
    ($($(#[$doc:meta])* $method:ident: $function:ident,)*) => { $(
        $(#[$doc])*
        pub fn $method(self) -> Self {
            self.through(Op::Call(Elementary::$function))
        }
    )* };
}

impl Expr {
    /// One of the numbers that come with each call of the crate's own formulas.
    pub(crate) fn setting(position: usize) -> Self {
        Self(record(Op::Setting(position), &[]))
    }

    fn through(self, op: Op) -> Self {
        Self(record(op, &[self.0]))
    }

    fn with(self, op: Op, other: Self) -> Self {
        Self(record(op, &[self.0, other.0]))
    }

    elementary! {
        /// eˣ. It is 0 where it would be subnormal or nearly so, which is from x = −87 down in f32.
        exp: Exp,
        /// eˣ − 1, which is accurate near 0.
        expm1: ExpM1,
        /// The natural logarithm.
        log: Log,
        /// ln(1 + x), which is accurate near 0.
        log1p: Log1p,
        /// The sine.
        sin: Sin,
        /// The cosine.
        cos: Cos,
        /// The hyperbolic tangent.
        tanh: Tanh,
        /// 1 / (1 + e⁻ˣ)
        sigmoid: Sigmoid,
        /// ln(1 + eˣ), which does not overflow.
        softplus: Softplus,
        /// The error function.
        erf: Erf,
        /// Rounds down. Its gradient is 0.
        floor: Floor,
        /// Rounds to the nearest whole number, and a tie to the even one. Its gradient is 0.
        round: Round,
    }

    /// The square root.
    pub fn sqrt(self) -> Self {
        self.through(Op::Sqrt)
    }

    /// 1 / √x
    pub fn rsqrt(self) -> Self {
        1.0 / self.sqrt()
    }

    /// x²
    pub fn sqr(self) -> Self {
        self * self
    }

    /// 1 / x
    pub fn recip(self) -> Self {
        1.0 / self
    }

    /// The magnitude, whose slope at 0 is 0.
    pub fn abs(self) -> Self {
        self.through(Op::Abs)
    }

    /// −1, 0 or 1. Its gradient is 0.
    pub fn sign(self) -> Self {
        self.gt(0.0) - self.lt(0.0)
    }

    /// x to a fixed power.
    pub fn powf(self, exponent: f64) -> Self {
        match exponent {
            1.0 => self,
            2.0 => self.sqr(),
            3.0 => self.sqr() * self,
            4.0 => self.sqr().sqr(),
            0.5 => self.sqrt(),
            -0.5 => self.rsqrt(),
            -1.0 => self.recip(),
            _ => self.pow(exponent),
        }
    }

    /// x to a power that may have a gradient too.
    pub fn pow(self, exponent: impl Into<Self>) -> Self {
        self.with(Op::Pow, exponent.into())
    }

    /// max(x, 0), whose slope at 0 is 0.
    pub fn relu(self) -> Self {
        self.le(0.0).select(0.0, self)
    }

    /// x σ(x)
    pub fn silu(self) -> Self {
        self * self.sigmoid()
    }

    /// x, limited to the range from `low` to `high`. At and past a bound, the gradient goes to that bound.
    pub fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        let (low, high) = (low.into(), high.into());
        let raised = self.le(low).select(low, self);
        raised.ge(high).select(high, raised)
    }

    /// The same value, through which no gradient passes.
    pub fn detach(self) -> Self {
        self.through(Op::Detach)
    }

    /// The larger of the two, or NaN if either is. Equal values share the gradient.
    pub fn maximum(self, other: impl Into<Self>) -> Self {
        self.with(Op::Max, other.into())
    }

    /// The smaller of the two, or NaN if either is. Equal values share the gradient.
    pub fn minimum(self, other: impl Into<Self>) -> Self {
        self.with(Op::Min, other.into())
    }

    /// 1 where this is greater than `other`, and otherwise 0.
    pub fn gt(self, other: impl Into<Self>) -> Self {
        other.into().with(Op::Lt, self)
    }

    /// 1 where this is at least `other`, and otherwise 0.
    pub fn ge(self, other: impl Into<Self>) -> Self {
        other.into().with(Op::Le, self)
    }

    /// 1 where this is less than `other`, and otherwise 0.
    pub fn lt(self, other: impl Into<Self>) -> Self {
        self.with(Op::Lt, other.into())
    }

    /// 1 where this is at most `other`, and otherwise 0.
    pub fn le(self, other: impl Into<Self>) -> Self {
        self.with(Op::Le, other.into())
    }

    /// 1 where the two are equal, and otherwise 0.
    pub fn eq(self, other: impl Into<Self>) -> Self {
        self.with(Op::Eq, other.into())
    }

    /// 1 where the two differ, or either is NaN, and otherwise 0.
    pub fn ne(self, other: impl Into<Self>) -> Self {
        self.with(Op::Ne, other.into())
    }

    /// `if_true` where this is not 0, and otherwise `if_false`, as in `torch.where`. Unlike there, the branch
    /// that is not taken adds nothing to a gradient even if it is NaN, so `x.gt(0.0).select(x.log(), 0.0)`
    /// is safe.
    pub fn select(self, if_true: impl Into<Self>, if_false: impl Into<Self>) -> Self {
        Self(record(Op::Select, &[self.0, if_true.into().0, if_false.into().0]))
    }

    /// The sum over the last dimension, which stays with a size of 1.
    pub fn row_sum(self) -> Self {
        self.through(Op::RowSum)
    }

    /// The mean over the last dimension, which stays with a size of 1.
    pub fn row_mean(self) -> Self {
        self.through(Op::RowMean)
    }

    /// The largest value along the last dimension, which stays with a size of 1. Tied values share the
    /// gradient, as in `torch.amax`.
    pub fn row_max(self) -> Self {
        self.through(Op::RowMax)
    }

    /// The same for the smallest value.
    pub fn row_min(self) -> Self {
        -(-self).row_max()
    }
}
