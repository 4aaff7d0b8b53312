//! Checks that run on every differentiable method of `Tensor`, under both backward passes.

use anyhow::{Context, Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use candle_fused::{backward, ops};

use crate::fixtures;
use crate::support::*;
use crate::table::results::{comparable, error_above, for_each, host, rounding, views};
use crate::table::{Role, Row, device, methods_on, upstream};

const TOLERANCE: f64 = 1e-11;

type Pass = fn(&Tensor) -> candle_core::Result<GradStore>;

/// Candle's own pass, over a loss that ends in one of the crate's ops.
fn plain_backward(loss: &Tensor) -> candle_core::Result<GradStore> {
    ops::add(loss, &loss.zeros_like()?)?.backward()
}

const PASSES: [Pass; 2] = [backward, plain_backward];

fn rows() -> impl Iterator<Item = Row> {
    methods_on(&device()).into_iter()
}

/// The sum of `y` under the table's upstream gradient.
fn weighted(y: &Tensor) -> Result<Tensor> {
    Ok((y * upstream(y)?)?.sum_all()?)
}

fn gradients(grads: &GradStore, leaves: &[Tensor]) -> Result<Vec<Tensor>> {
    let gradient = |leaf: &Tensor| {
        let gradient = grads.get(leaf).context("a gradient is missing")?;
        ensure!((gradient.dims(), gradient.dtype()) == (leaf.dims(), leaf.dtype()));
        Ok(gradient.clone())
    };
    leaves.iter().filter(|leaf| leaf.is_variable()).map(gradient).collect()
}

fn check_gradients(row: &Row, gradients: &[Tensor]) -> Result<()> {
    let expected = &fixtures::of(row)?[1..];
    ensure!(gradients.len() == expected.len());
    gradients.iter().zip(expected).enumerate().try_for_each(|(which, (gradient, expected))| {
        expected
            .check(&comparable(gradient)?, TOLERANCE)
            .with_context(|| format!("gradient {which}"))
    })
}

fn check_row(row: &Row) -> Result<()> {
    let leaves = row.tracked(&row.tensors(DType::F64, &device())?)?;
    let output = (row.call)(&leaves)?;
    fixtures::of(row)?[0].check(&comparable(&output)?, TOLERANCE).context("the output")?;
    let loss = weighted(&output)?;
    PASSES.iter().try_for_each(|pass| check_gradients(row, &gradients(&pass(&loss)?, &leaves)?))
}

#[test]
fn f64_matches_pytorch() {
    for_each(rows(), check_row);
}

#[test]
fn a_use_before_and_a_use_after_add_their_gradients() {
    for_each(rows(), |row| {
        let leaves = row.tracked(&row.tensors(DType::F64, &device())?)?;
        // As variables, and as results, whose gradients are not copied when they first arrive.
        for arguments in
            [leaves.clone(), leaves.iter().map(Tensor::copy).collect::<Result<_, _>>()?]
        {
            let uses = || {
                let tracked = arguments.iter().filter(|argument| argument.track_op());
                tracked.map(weighted).collect::<Result<Vec<_>>>()
            };
            let terms = [uses()?, vec![weighted(&(row.call)(&arguments)?)?], uses()?].concat();
            let loss = Tensor::stack(&terms, 0)?;
            for pass in PASSES {
                let own_share = |sum: &Tensor| sum - (upstream(sum)? * 2.0)?;
                let sums = gradients(&pass(&loss)?, &leaves)?;
                check_gradients(row, &sums.iter().map(own_share).collect::<Result<Vec<_>, _>>()?)?;
            }
        }
        Ok(())
    });
}

/// Candle's forward refuses some strides, and misreads others.
#[test]
fn strided_inputs_give_the_same_gradients_unless_forward_was_wrong() {
    let refused = std::cell::Cell::new(0);
    for_each(rows().filter(Row::is_small), |row| {
        let leaves = row.tracked(&row.tensors(DType::F64, &device())?)?;
        let floats = (0..leaves.len()).filter(|&at| row.inputs[at].role != Role::Index);
        for (at, view) in floats.flat_map(|at| [0, 1, 2].map(|view| (at, view))) {
            // Candle's forward panics on this one, as `candle_faults` shows.
            if device().is_cuda() && row.op.starts_with("x.index_add") && at == 0 && view == 1 {
                continue;
            }
            let mut arguments = leaves.clone();
            arguments[at] = views(&leaves[at])?[view].clone();
            let output = match (row.call)(&arguments) {
                Err(error) if error.to_string().contains("contiguous") => continue,
                output => output?,
            };
            let is_right = fixtures::of(row)?[0].check(&comparable(&output)?, TOLERANCE).is_ok();
            for pass in PASSES {
                match pass(&weighted(&output)?) {
                    Err(error) if !is_right => {
                        ensure!(error.to_string().contains("forward"), "{error}");
                        refused.set(refused.get() + 1);
                    }
                    grads => {
                        ensure!(is_right, "forward was wrong for view {view} of input {at}");
                        check_gradients(row, &gradients(&grads?, &leaves)?)
                            .with_context(|| format!("view {view} of input {at}"))?;
                    }
                }
            }
        }
        Ok(())
    });
    assert!(refused.get() > 0);
}

#[test]
fn a_constant_gets_no_gradient_and_changes_no_other() {
    for_each(rows().filter(Row::is_small), |row| {
        let tensors = row.tensors(DType::F64, &device())?;
        let leaves = row.tracked(&tensors)?;
        for (at, expected) in fixtures::of(row)?[1..].iter().enumerate() {
            let mut arguments = tensors.clone();
            arguments[at] = leaves[at].clone();
            let grads = backward(&weighted(&(row.call)(&arguments)?)?)?;
            ensure!(grads.get_ids().count() == 1);
            expected.check(&comparable(&gradients(&grads, &arguments)?[0])?, TOLERANCE)?;
        }
        Ok(())
    });
}

#[test]
fn narrower_dtypes_are_off_by_a_few_roundings() {
    for_each(rows(), |row| {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let leaves = row.tracked(&row.tensors(dtype, &device())?)?;
            let output = match (row.call)(&leaves) {
                // Candle has no bf16 product on the CPU.
                Err(error) if error.to_string().contains("unsupported dtype BF16") => continue,
                output => output?,
            };
            let widen = |leaf: &Tensor| match leaf.dtype().is_float() {
                true => leaf.detach().to_dtype(DType::F64),
                false => Ok(leaf.clone()),
            };
            let wide = row.tracked(&leaves.iter().map(widen).collect::<Result<Vec<_>, _>>()?)?;
            let exact = gradients(&backward(&weighted(&(row.call)(&wide)?)?)?, &wide)?;
            let actual = gradients(&backward(&weighted(&output)?)?, &leaves)?;
            for ((actual, exact), fixture) in
                actual.iter().zip(&exact).zip(&fixtures::of(row)?[1..])
            {
                let gap = error_above(&host(actual)?, &host(exact)?, 1e-3);
                let allowed = (2.0 * fixture.errors[dtype.as_str()]).max(8.0 * rounding(dtype));
                ensure!(gap <= allowed, "off by {gap:e} in {dtype:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn second_derivatives_are_right() -> Result<()> {
    if !runs_with_gradient_graphs("every_method::second_derivatives_are_right")? {
        return Ok(());
    }
    for_each(rows().filter(Row::is_small), |row| {
        check_row(row)?;
        for pass in PASSES.into_iter().filter(|_| row.has_slopes) {
            let all_gradients = |xs: &[Tensor]| {
                let output = (row.call)(xs)?;
                let grads = pass(&(output.sin()? * upstream(&output)?)?)?;
                let flat = xs.iter().filter_map(|x| grads.get(x)).map(Tensor::flatten_all);
                Tensor::cat(&flat.collect::<candle_core::Result<Vec<_>>>()?, 0)
            };
            let check = candle_fused::gradcheck::GradCheck::new().fast(true);
            let report = row.check_gradients(all_gradients, check, DType::F64, &device())?;
            ensure!(report.passed(), "{report}");
        }
        Ok(())
    });
    // Finite differences cannot step to the left of 0 here.
    let x = tracked(tensor(&[0.0, 1.0], 2, DType::F64));
    let slope = backward(&x.pow(&filled(2.0, 2, DType::F64))?)?.remove(&x).context("missing")?;
    assert_eq!(values(backward(&slope)?.get(&x).context("missing")?), [2.0; 2]);
    Ok(())
}

#[test]
fn the_slope_of_softplus_keeps_its_digits_far_below_zero() -> Result<()> {
    let x = tracked(tensor(&[-11.5, 12.0], 2, DType::F16));
    let grads = backward(&((x.exp()? + 1.0)?.log()? * 1024.0)?)?;
    assert_close(&values(grads.get(&x).unwrap()), &[1024.0 * (-11.5f64).exp(), 1024.0], 5e-3);
    Ok(())
}
