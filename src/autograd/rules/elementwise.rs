//! Rules for functions of single values, and for choices among values.

use std::f64::consts::FRAC_2_SQRT_PI;

use candle_core::op::{BinaryOp, UnaryOp};
use candle_core::{Result, Tensor};

use super::by_op;
use super::rule::{Edge, Rule, edge, flat};
use super::shapes::sum_to;
use super::slope::Slope::{self, *};
use crate::autograd::gradient::Gradient;
use crate::primitives::filled_like;

/// The edge to `x` whose formula is `slope` of the saved tensors.
fn along<const N: usize>(x: &Tensor, slope: Slope, saved: [&Tensor; N]) -> Edge {
    edge(x, saved, move |g, saved| slope.chain(g, &saved))
}

/// The edge to `x` that multiplies g by `factor · f(x)`.
fn times(
    x: &Tensor,
    factor: f64,
    f: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Edge {
    edge(x, [x], move |g, [x]| Times(factor).chain(g, &[&f(x)?]))
}

/// The edge to `x` that gives it g as it is.
pub(super) fn unchanged(x: &Tensor) -> Edge {
    edge(x, [], |g, []| Ok(g))
}

pub(super) fn unary(kind: UnaryOp, x: &Tensor, y: &Tensor) -> Rule {
    let (name, edge) = match kind {
        UnaryOp::Exp => ("exp", along(x, Times(1.0), [y])),
        UnaryOp::Sqrt => ("sqrt", along(x, Over(0.5), [y])),
        UnaryOp::Log => ("log", along(x, Over(1.0), [x])),
        UnaryOp::Sqr => ("sqr", along(x, Times(2.0), [x])),
        UnaryOp::Recip => ("recip", along(x, Divisor, [y, x])),
        UnaryOp::Neg => ("neg", along(x, Scale(-1.0), [])),
        UnaryOp::Abs => ("abs", along(x, Sign, [x])),
        UnaryOp::Relu => ("relu", along(x, Positive, [y])),
        UnaryOp::Tanh => ("tanh", along(x, Tanh, [y])),
        UnaryOp::Sin => ("sin", times(x, 1.0, Tensor::cos)),
        UnaryOp::Cos => ("cos", times(x, -1.0, Tensor::sin)),
        UnaryOp::Erf => ("erf", times(x, FRAC_2_SQRT_PI, |x| x.sqr()?.neg()?.exp())),
        UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round | UnaryOp::Sign => ("round", flat(&[x])),
        UnaryOp::Gelu => return by_op::gelu(x),
        UnaryOp::GeluErf => return by_op::gelu_erf(x),
        UnaryOp::Silu => return by_op::silu(x),
    };
    Rule::new(name, [edge])
}

pub(super) fn binary(kind: BinaryOp, [a, b]: [&Tensor; 2], y: &Tensor) -> Rule {
    let (name, edges) = match kind {
        BinaryOp::Add => ("add", [unchanged(a), unchanged(b)]),
        BinaryOp::Sub => ("sub", [along(b, Scale(-1.0), []), unchanged(a)]),
        BinaryOp::Mul => ("mul", [along(a, Times(1.0), [b]), along(b, Times(1.0), [a])]),
        BinaryOp::Div => ("div", [along(a, Over(1.0), [b]), along(b, Divisor, [y, b])]),
        BinaryOp::Maximum => ("maximum", [along(a, Larger, [a, b]), along(b, Larger, [b, a])]),
        BinaryOp::Minimum => ("minimum", [along(a, Larger, [b, a]), along(b, Larger, [a, b])]),
    };
    Rule::new(name, edges)
}

pub(super) fn affine(x: &Tensor, factor: f64) -> Rule {
    Rule::new("affine", [if factor == 1.0 { unchanged(x) } else { along(x, Scale(factor), []) }])
}

pub(super) fn powf(x: &Tensor, exponent: f64) -> Rule {
    let edge = match exponent {
        0.0 => flat(&[x]),
        2.0 => along(x, Times(2.0), [x]),
        3.0 => times(x, 3.0, Tensor::sqr),
        _ => times(x, exponent, move |x| x.powf(exponent - 1.0)),
    };
    Rule::new("powf", [edge])
}

pub(super) fn where_cond(condition: &Tensor, a: &Tensor, b: &Tensor) -> Rule {
    let chosen = |x: &Tensor, when: bool| {
        let dtype = x.dtype();
        edge(x, [condition], move |g, [condition]| {
            let distinct = without_repeats(condition)?;
            let mask = if when { distinct.ne(0u8)? } else { distinct.eq(0u8)? };
            Positive.chain(g, &[&mask.to_dtype(dtype)?.broadcast_as(condition.shape())?])
        })
    };
    Rule::new("where_cond", [chosen(a, true), chosen(b, false)])
}

/// The part of a broadcast tensor that the rest repeats.
fn without_repeats(x: &Tensor) -> Result<Tensor> {
    let mut repeated = (0..x.rank()).filter(|&dim| x.stride()[dim] == 0);
    repeated.try_fold(x.clone(), |part, dim| part.narrow(dim, 0, 1))
}

/// `max` and `min`. Tied values share the gradient evenly, as in `torch.amax`.
pub(super) fn extreme(x: &Tensor, y: &Tensor) -> Rule {
    let shared = edge(x, [x, y], |g, [x, y]| {
        let ones = Gradient::Shared(filled_like(1.0, y)?.broadcast_as(x.shape())?);
        let winners = Equal.chain(ones, &[x, &y.broadcast_as(x.shape())?])?.into_tensor()?;
        let each = Over(1.0).chain(g, &[&sum_to(&winners, y.dims())?])?.into_tensor()?;
        Times(1.0).chain(Gradient::fresh(winners), &[&each.broadcast_as(x.shape())?])
    });
    Rule::new("max", [shared])
}
