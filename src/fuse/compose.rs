//! Runs a program as plain Candle calls: for Metal, which has no kernels. They record nothing.

use candle_core::{D, Result, Tensor};

use super::graph::{Elementary, Op};
use super::launch::Launch;
use super::space::broadcast;
use crate::primitives::{converted, require_room, update};

pub(super) fn run(launch: &Launch) -> Result<Vec<Tensor>> {
    let Launch { program, space, dtype, device, .. } = *launch;
    require_room(space.dims.iter().product(), dtype, device)?;
    let mut values: Vec<Tensor> = Vec::new();
    for step in &program.graph.steps {
        let operands: Vec<&Tensor> = step.operands().iter().map(|&id| &values[id]).collect();
        let value = match (step.op, launch.number(step.op)) {
            (_, Some(number)) => {
                (Tensor::zeros(vec![1; space.dims.len()], dtype, device)? + number)?
            }
            (Op::Input(position), _) => {
                let source = &launch.sources[position];
                converted(&source.tensor, dtype)?.reshape(&source.view[..])?
            }
            (op, _) if op.is_reduction() => {
                let rows =
                    [&operands[0].dims()[..space.dims.len() - 1], &[space.row_len()]].concat();
                reduced(op, &operands[0].broadcast_as(rows)?.contiguous()?)?
            }
            (op, _) => elementwise(op, &of_one_shape(&operands)?)?,
        };
        values.push(value);
    }
    let mut results = Vec::new();
    for (&id, target) in program.results.iter().zip(&launch.targets) {
        let rows = [space.outer_dims(), &target.view[space.dims.len() - 1..]].concat();
        let sums =
            update::sum_to(&values[id].broadcast_as(rows)?.contiguous()?, &target.view, false)?;
        results.push(converted(&sums, target.dtype)?.reshape(&target.dims[..])?);
    }
    Ok(results)
}

fn of_one_shape(tensors: &[&Tensor]) -> Result<Vec<Tensor>> {
    let shapes: Vec<&[usize]> = tensors.iter().map(|tensor| tensor.dims()).collect();
    let dims = broadcast(&shapes).expect("the op has checked its shapes");
    tensors.iter().map(|tensor| tensor.broadcast_as(&dims[..])).collect()
}

fn reduced(op: Op, x: &Tensor) -> Result<Tensor> {
    if op == Op::RowSum {
        return x.sum_keepdim(D::Minus1);
    }
    // Candle's maximum may drop a NaN.
    let nans = x.ne(x)?.where_cond(x, &x.zeros_like()?)?;
    x.max_keepdim(D::Minus1)? + nans.sum_keepdim(D::Minus1)?
}

fn elementwise(op: Op, operands: &[Tensor]) -> Result<Tensor> {
    let (a, b) = (&operands[0], &operands[operands.len().min(2) - 1]);
    let number = |mask: Tensor| mask.to_dtype(a.dtype());
    let unless_nan = |value: Tensor| a.ne(a)?.where_cond(a, &b.ne(b)?.where_cond(b, &value)?);
    match op {
        Op::Abs => a.abs(),
        Op::Sqrt => a.sqrt(),
        Op::Call(function) => elementary(function, a),
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::Div => a / b,
        Op::Pow => power(a, b),
        Op::Max => unless_nan(a.maximum(b)?),
        Op::Min => unless_nan(a.minimum(b)?),
        Op::Lt => number(a.lt(b)?),
        Op::Le => number(a.le(b)?),
        Op::Eq => number(a.eq(b)?),
        Op::Ne => number(a.ne(b)?),
        Op::Select => a.ne(0.0)?.where_cond(b, &operands[2]),
        _ => unreachable!("{op:?} is not elementwise"),
    }
}

fn elementary(function: Elementary, x: &Tensor) -> Result<Tensor> {
    let small = || x.abs()?.neg()?.exp();
    match function {
        Elementary::Exp => x.exp(),
        Elementary::ExpM1 => (x / 2.0)?.tanh()? * (x.exp()? + 1.0)?,
        Elementary::Log => x.log(),
        Elementary::Log1p => log1p(x),
        Elementary::Sin => x.sin(),
        Elementary::Cos => x.cos(),
        Elementary::Tanh => x.tanh(),
        Elementary::Sigmoid => {
            let small = small()?;
            x.gt(0.0)?.where_cond(&x.ones_like()?, &small)? / (small + 1.0)?
        }
        Elementary::Softplus => x.gt(0.0)?.where_cond(x, &x.zeros_like()?)? + log1p(&small()?)?,
        Elementary::Erf => x.erf(),
        Elementary::Floor => x.floor(),
        Elementary::Round => {
            // Candle rounds a tie away from 0.
            let (nearest, even) = (x.round()?, ((x / 2.0)?.round()? * 2.0)?);
            (x - &nearest)?.abs()?.eq(0.5)?.where_cond(&even, &nearest)
        }
    }
}

/// ln u for u = 1 + x, corrected for the rounding of u.
fn log1p(x: &Tensor) -> Result<Tensor> {
    let sum = (x + 1.0)?;
    let correction = ((x - (&sum - 1.0)?)? / &sum)?;
    sum.log()? + correction.abs()?.lt(1.0)?.where_cond(&correction, &x.zeros_like()?)?
}

/// Candle's `pow` takes a logarithm, which a negative base lacks.
fn power(base: &Tensor, exponent: &Tensor) -> Result<Tensor> {
    let ones = base.ones_like()?;
    let is_whole = |x: &Tensor| x.floor()?.eq(x);
    let sign_if_whole = is_whole(&(exponent / 2.0)?)?.where_cond(&ones, &ones.neg()?)?;
    let sign_if_negative = is_whole(exponent)?.where_cond(&sign_if_whole, &(&ones * f64::NAN)?)?;
    let sign = base.lt(0.0)?.where_cond(&sign_if_negative, &ones)?;
    let is_zero_to_zero = (exponent.eq(0.0)? * base.eq(0.0)?)?;
    is_zero_to_zero.where_cond(&ones, &base.abs()?)?.pow(exponent)? * sign
}
