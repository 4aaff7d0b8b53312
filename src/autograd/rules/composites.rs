//! Rules for the methods that Candle composes of several ops. Op by op, their gradients would differ from
//! PyTorch's at a kink, or be NaN where PyTorch's are not.

use candle_core::op::{BinaryOp, Op, ReduceOp, UnaryOp};
use candle_core::{DType, Tensor};

use super::reader::Reader;
use super::rule::{Rule, edge};
use super::shapes::sum_to;
use super::slope::Slope::*;
use crate::autograd::gradient::Gradient;

/// The rule of the method that ends in `op`, if that is one of these.
pub(super) fn recognise(reader: &Reader, op: &Op, y: &Tensor) -> Option<Rule> {
    match op {
        Op::Binary(raised, high, BinaryOp::Minimum) => clamp(reader, raised, high, y),
        Op::Binary(above, below, BinaryOp::Add) => leaky_relu(reader, above, below),
        Op::Unary(sum, UnaryOp::Sqrt) => norm(reader, sum, y),
        Op::Unary(sum, UnaryOp::Log) => softplus(reader, sum),
        Op::Unary(product, UnaryOp::Exp) => pow(reader, product, y),
        _ => None,
    }
}

/// `x.maximum(low).minimum(high)` for two numbers. Its slope is 0 at both bounds.
fn clamp(reader: &Reader, raised: &Tensor, high: &Tensor, y: &Tensor) -> Option<Rule> {
    let Op::Binary(x, low, BinaryOp::Maximum) = reader.op_below(raised)? else { return None };
    let is_number = |bound: &Tensor| !bound.track_op() && bound.stride().iter().all(|&by| by == 0);
    let within = edge(x, [y, low, high], |g, [y, low, high]| {
        Exceeds.chain(Exceeds.chain(g, &[y, low])?, &[high, y])
    });
    (is_number(low) && is_number(high)).then(|| Rule::new("clamp", [within]))
}

/// `x.maximum(zeros) + x.minimum(zeros) * slope`. At 0 it has the slope of the lower side.
fn leaky_relu(reader: &Reader, above: &Tensor, below: &Tensor) -> Option<Rule> {
    let Op::Binary(x, zeros, BinaryOp::Maximum) = reader.op_below(above)? else { return None };
    let &Op::Affine { ref arg, mul: slope, .. } = reader.op_below(below)? else { return None };
    let Op::Binary(x_again, zeros_again, BinaryOp::Minimum) = reader.op_below(arg)? else {
        return None;
    };
    let is_same = x.id() == x_again.id() && zeros.id() == zeros_again.id() && !zeros.track_op();
    let sloped = edge(x, [above, zeros], move |g, [above, zeros]| {
        let g = g.into_tensor()?;
        above.gt(zeros)?.where_cond(&g, &(&g * slope)?).map(Gradient::fresh)
    });
    is_same.then(|| Rule::new("leaky_relu", [sloped]))
}

/// The root of a sum of squares. Its gradient is 0 at the origin.
fn norm(reader: &Reader, sum: &Tensor, y: &Tensor) -> Option<Rule> {
    let reduction = match reader.op_below(sum)? {
        Op::Reshape(kept) => reader.op_below(kept)?,
        op => op,
    };
    let Op::Reduce(squares, ReduceOp::Sum, _) = reduction else { return None };
    let Op::Unary(_, UnaryOp::Sqr) = reader.op_below(squares)? else { return None };
    let rooted = edge(sum, [y], |g, [y]| Positive.chain(Over(0.5).chain(g, &[y])?, &[y]));
    Some(Rule::new("norm", [rooted]))
}

/// `log(1 + eˣ)`, as in Mish. Its slope eˣ / (1 + eˣ) is 1 where eˣ has overflowed.
fn softplus(reader: &Reader, sum: &Tensor) -> Option<Rule> {
    let Op::Affine { arg: power, mul: 1.0, add: 1.0 } = reader.op_below(sum)? else { return None };
    let Op::Unary(x, UnaryOp::Exp) = reader.op_below(power)? else { return None };
    let sloped = edge(x, [power], |g, [power]| {
        let finite = power.minimum(if power.dtype() == DType::F16 { 6e4 } else { 1e30 })?;
        Times(1.0).chain(g, &[&(&finite / (&finite + 1.0)?)?])
    });
    Some(Rule::new("softplus", [sloped]))
}

/// `x.pow(e)` is `exp(e · log x)`, whose logarithm is minus infinity at x = 0.
fn pow(reader: &Reader, product: &Tensor, y: &Tensor) -> Option<Rule> {
    let Op::Binary(e, log, BinaryOp::Mul) = reader.op_below(product)? else { return None };
    // y log x, which is 0 where y is.
    let to_exponent = edge(e, [y, log], |g, [y, log]| {
        Positive.chain(Times(1.0).chain(Times(1.0).chain(g, &[y])?, &[log])?, &[y])
    });
    if !log.track_op() {
        return Some(Rule::new("pow", [to_exponent]));
    }
    let logarithm = match reader.op_below(log)? {
        Op::Broadcast(log) => reader.op_below(log)?,
        op => op,
    };
    let Op::Unary(x, UnaryOp::Log) = logarithm else { return None };
    let dims = x.dims().to_vec();
    // e xᵉ⁻¹, where x⁰ is 1 also at 0.
    let to_base = edge(x, [e, log], move |g, [e, log]| {
        let is_zero_to_zero = (e.eq(1.0)? * log.eq(f64::NEG_INFINITY)?)?;
        let slope = is_zero_to_zero.where_cond(e, &(e * ((e - 1.0)? * log)?.exp()?)?)?;
        sum_to(&Times(1.0).chain(g, &[&slope])?.into_tensor()?, &dims).map(Gradient::Shared)
    });
    Some(Rule::new("pow", [to_base, to_exponent]))
}
