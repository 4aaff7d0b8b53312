//! Finds a variable that was set, or a buffer that was filled again, between one of Candle's ops and its adoption.
//!
//! The crate did not see the op run, so it has no samples of that time. It computes a few of the op's
//! results again instead, and they differ if an argument does. This is done on the CPU only.

use std::collections::BTreeMap;

use candle_core::op::{self, BinaryOp, Op, ReduceOp, UnaryOp, UnaryOpT};
use candle_core::{DType, Tensor};

use super::reader::Reader;
use crate::autograd::seal::spread_over;
use crate::base::{Fibers, Moment, has_changed_since, storage_address};
use crate::cpu::Elementwise;

const SAMPLES: usize = 8;

/// A change shows best at a tensor's earliest uses, so a loop over time steps need not check the rest.
const USES: usize = 4;

/// The checks of one adoption, which takes the ops from the earliest on.
#[derive(Default)]
pub(in crate::autograd) struct SpotChecks {
    /// How many uses of each storage have been checked.
    counts: BTreeMap<usize, usize>,
}

impl SpotChecks {
    /// An argument of the op that made `y` which is among `saved`, and no longer gives `y`. Only variables
    /// and constants are checked.
    pub(super) fn changed_argument<'a, 's>(
        &mut self,
        reader: &Reader,
        y: &'a Tensor,
        saved: impl Iterator<Item = &'s Tensor>,
    ) -> Option<&'a Tensor> {
        let (y, op) = match reader.candle.op_of(y)? {
            // The rule for `pow` reads the factors of its exponent.
            Op::Unary(exponent, UnaryOp::Exp) => (exponent, reader.candle.op_of(exponent)?),
            op => (y, op),
        };
        let (a, b) = match op {
            Op::Binary(a, b, _) | Op::Matmul(a, b) => (a, b),
            Op::Unary(x, _) | Op::Powf(x, _) | Op::Elu(x, _) | Op::Reduce(x, ..) => (x, x),
            _ => return None,
        };
        // Backward may not need the argument that an optimizer has stepped, and the seal tells if it does.
        if [a, b].iter().any(|x| has_changed_since(Moment::of(y), x)) {
            return None;
        }
        let saved: Vec<usize> = saved.map(storage_address).collect();
        let mut due = None;
        for x in [a, b] {
            let (source, address) = (reader.viewed(x), storage_address(x));
            if (source.is_variable() || !source.track_op()) && saved.contains(&address) {
                let count = self.counts.entry(address).or_default();
                *count += 1;
                due = due.or((*count <= USES).then_some(x));
            }
        }
        due.filter(|_| has_other_results(op, [a, b], y))
    }
}

fn has_other_results(op: &Op, arguments: [&Tensor; 2], y: &Tensor) -> bool {
    let ([Some(a), Some(b)], Some(results)) = (arguments.map(Elementwise::of), Elementwise::of(y))
    else {
        return false;
    };
    let (tolerance, floor) = (tolerance(op, y.dtype()), underflow(y.dtype()));
    spread_over(y.elem_count(), SAMPLES).any(|place| {
        recomputed(op, [&a, &b], place).is_some_and(|(expected, scale)| {
            let result = results.at(place);
            result.is_finite() && (result - expected).abs() > tolerance * scale + floor
        })
    })
}

/// The result at `place`, and the size of the numbers whose rounding it shows.
fn recomputed(op: &Op, [a, b]: [&Elementwise; 2], place: usize) -> Option<(f64, f64)> {
    let alone = |value: f64| Some((value, value.abs()));
    let near_one = |value: f64| Some((value, value.abs() + 1.0));
    match op {
        Op::Binary(_, _, kind) => match (kind, a.at(place), b.at(place)) {
            (BinaryOp::Mul, a, b) => alone(a * b),
            (BinaryOp::Div, a, b) => alone(a / b),
            (BinaryOp::Maximum, a, b) => alone(a.max(b)),
            (BinaryOp::Minimum, a, b) => alone(a.min(b)),
            _ => None,
        },
        Op::Unary(_, kind) => match (kind, a.at(place)) {
            (UnaryOp::Sqr, x) => alone(x * x),
            (UnaryOp::Abs, x) => alone(x.abs()),
            (UnaryOp::Recip, x) => alone(x.recip()),
            (UnaryOp::Log, x) => near_one(x.ln()),
            (UnaryOp::Sin, x) => near_one(x.sin()),
            (UnaryOp::Cos, x) => near_one(x.cos()),
            (UnaryOp::Erf, x) => near_one(op::Erf::f64(x)),
            (UnaryOp::Gelu, x) => near_one(op::Gelu::f64(x)),
            (UnaryOp::GeluErf, x) => near_one(op::GeluErf::f64(x)),
            (UnaryOp::Silu, x) => near_one(op::Silu::f64(x)),
            _ => None,
        },
        // A half type would round the exponent too.
        Op::Powf(x, exponent) if x.dtype().size_in_bytes() > 2 => {
            alone(a.at(place).powf(*exponent))
        }
        Op::Elu(_, alpha) => {
            let x = a.at(place);
            Some((if x > 0.0 { x } else { alpha * x.exp_m1() }, x.abs() + alpha.abs()))
        }
        Op::Reduce(x, kind @ (ReduceOp::Max | ReduceOp::Min), kept) => {
            let dim = (0..x.rank()).find(|&dim| kept[dim] != x.dims()[dim])?;
            let Fibers { len, inner, .. } = Fibers::along(x.dims(), dim);
            let fiber = (0..len).map(|at| a.at((place / inner * len + at) * inner + place % inner));
            // Candle's choice is arbitrary beside a NaN.
            fiber.clone().all(|x| !x.is_nan()).then_some(())?;
            alone(fiber.reduce(if *kind == ReduceOp::Max { f64::max } else { f64::min })?)
        }
        Op::Matmul(left, right) => {
            let ([.., rows, depth], [.., columns]) = (left.dims(), right.dims()) else {
                return None;
            };
            let (row, column) = (place / columns, place % columns);
            let term =
                |at| a.at(row * depth + at) * b.at((row / rows * depth + at) * columns + column);
            Some((0..*depth).map(term).fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs())))
        }
        _ => None,
    }
}

/// Far above any rounding, since a false alarm would stop a sound program.
fn tolerance(op: &Op, dtype: DType) -> f64 {
    let terms = match op {
        Op::Matmul(a, _) => a.dims().last().copied().unwrap_or(1) as f64,
        _ => 1.0,
    };
    match dtype {
        DType::F64 => 1e-9,
        DType::F32 => (terms * f64::from(f32::EPSILON)).max(1e-4),
        _ => (terms * half::f16::EPSILON.to_f64()).max(0.25),
    }
}

fn underflow(dtype: DType) -> f64 {
    if dtype == DType::F16 { 1e-3 } else { 1e-30 }
}
