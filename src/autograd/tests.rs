//! Checks the routes through an op that the public API does not take on this device.

use std::cell::Cell;

use anyhow::{Context, ensure};
use candle_core::{DType, Device, Result, Storage, Tensor, Var, bail};

use super::{Gradient, Gradients, Kernels, Operator, Upstream, apply, pass};
use crate::base::{AS_IF_ON_METAL, Moment, Operand};
use crate::cpu::{AS_IF_WITH_AMX, AS_IF_WITH_BF16};
use crate::table::results::{comparable, error, error_above, for_each, rounding, views};
use crate::table::{self, DTYPES, Random, Role, Row, device, methods, random_row, rows, upstream};
use crate::{AdamW, Linear, Module, Optimizer, Precision, with_precision};

fn as_if_on_metal<T>(work: impl FnOnce() -> T) -> T {
    AS_IF_ON_METAL.set(true);
    let result = work();
    AS_IF_ON_METAL.set(false);
    result
}

#[test]
fn a_strided_upstream_gradient_reads_as_its_copy() {
    for_each(rows().into_iter().filter(Row::is_small), |row| {
        let leaves = row.tracked(&row.tensors(DType::F64, &device())?)?;
        let (output, expected) = ((row.call)(&leaves)?, row.results_through(&leaves, &leaves)?);
        for view in views(&upstream(&output)?)? {
            let variables = leaves.iter().filter(|leaf| leaf.is_variable()).map(Moment::of);
            let outputs = vec![(output.clone(), Gradient::Shared(view))];
            let gradients = pass::between(outputs, Moment::default(), variables)?;
            for (gradient, expected) in gradients.into_iter().zip(&expected[1..]) {
                let gradient = gradient.context("a gradient is missing")?;
                ensure!(error(&comparable(&gradient.into_tensor()?)?, expected) < 1e-14);
            }
        }
        Ok(())
    });
}

#[test]
fn the_route_for_untracked_metal_tensors_gives_the_same_values() {
    for_each(rows().into_iter().filter(Row::is_small), |row| {
        let plain = row.tensors(DType::F32, &Device::Cpu)?;
        let expected = comparable(&(row.call)(&plain)?)?;
        let mut variants = vec![row.tracked(&plain)?];
        for view in 0..3 {
            variants.push(
                plain
                    .iter()
                    .map(|tensor| Ok(views(tensor)?[view].clone()))
                    .collect::<Result<_>>()?,
            );
        }
        for tensors in variants {
            let output = as_if_on_metal(|| crate::no_grad(|| (row.call)(&tensors)))?;
            let gap = error(&comparable(&output)?, &expected);
            ensure!(gap < 1e-5 && !output.track_op(), "off by {gap:e}");
        }
        Ok(())
    });
}

#[test]
fn the_rules_give_the_same_gradients_in_plain_candle_calls() {
    for_each(methods().into_iter().filter(Row::is_small), |row| {
        let leaves = row.tracked(&row.tensors(DType::F64, &Device::Cpu)?)?;
        let output = (row.call)(&leaves)?;
        let loss = (&output * upstream(&output)?)?;
        let (expected, actual) =
            (crate::backward(&loss)?, as_if_on_metal(|| crate::backward(&loss))?);
        for leaf in leaves.iter().filter(|leaf| leaf.is_variable()) {
            let [actual, expected] =
                [&actual, &expected].map(|grads| comparable(grads.get(leaf).context("missing")?));
            ensure!(error(&actual?, &expected?) < 1e-13);
        }
        Ok(())
    });
}

#[test]
fn metal_takes_the_stock_kernel_only_where_it_fits_and_reports_its_errors() -> Result<()> {
    /// Each route fails with its own name.
    struct Routes([Operand; 2], bool);

    impl Operator for Routes {
        fn name(&self) -> &'static str {
            "routes"
        }

        fn inputs(&self) -> Vec<&Operand> {
            self.0.iter().collect()
        }

        fn compose(&self) -> Result<Tensor> {
            bail!("composition")
        }

        fn stock(&self) -> Result<Option<Tensor>> {
            if self.1 { bail!("stock") } else { Ok(None) }
        }
    }

    impl Kernels for Routes {
        type Saved = ();

        fn forward(&self) -> Result<(Storage, ())> {
            bail!("kernel")
        }

        fn backward(&self, _: &(), _: &Upstream) -> Result<Gradients> {
            unreachable!("forward fails")
        }
    }

    let route = |inputs: [&Tensor; 2], fits| {
        let message = apply(Routes(inputs.map(Operand::new), fits)).unwrap_err().to_string();
        message.lines().next().unwrap().to_owned()
    };
    let x = Tensor::new(1f32, &Device::Cpu)?;
    let (half, double, tracked) =
        (x.to_dtype(DType::F16)?, x.to_dtype(DType::F64)?, table::variable(&x)?);
    assert_eq!(route([&x, &x], true), "kernel");
    as_if_on_metal(|| {
        assert_eq!(route([&x, &x], true), "stock");
        assert_eq!(crate::no_grad(|| route([&x, &tracked], true)), "stock");
        assert_eq!(route([&x, &x], false), "composition");
        for inputs in [[&x, &tracked], [&half, &x], [&double, &double]] {
            assert_eq!(route(inputs, true), "composition");
        }
    });
    Ok(())
}

#[test]
fn random_calls_agree_with_the_f64_composition_or_are_errors() {
    let (count, refused) = (if device().is_cpu() { 6000 } else { 1200 }, Cell::new(0));
    let random = std::cell::RefCell::new(Random(1));
    for_each((0..count).map(|_| random_row(&mut random.borrow_mut())), |row| {
        let dtype = random.borrow_mut().pick(&DTYPES);
        let tensors = row.tensors(dtype, &device())?;
        let strided = |tensor: &Tensor| Ok(views(tensor)?[random.borrow_mut().below(3)].clone());
        let leaves = row.tracked(&tensors)?;
        let arguments = leaves.iter().map(strided).collect::<Result<Vec<_>>>()?;
        if let Err(error) = (row.call)(&arguments) {
            refused.set(refused.get() + 1);
            return row.require_own_message(&error);
        }
        let (results, exact) = (
            row.results_through(&arguments, &leaves)?,
            as_if_on_metal(|| row.exact_results(&tensors))?,
        );
        let tolerance =
            1e-11f64.max(rounding(dtype) * if dtype == DType::F32 { 1000.0 } else { 8.0 });
        for (which, (actual, exact)) in results.iter().zip(exact).enumerate() {
            // The inputs are of order 1, and a gradient may cancel to far less.
            let gap = error_above(actual, &exact, 1.0);
            ensure!(gap <= tolerance, "result {which} in {dtype:?} is off by {gap:e}");
        }
        Ok(())
    });
    assert!(
        (count / 20..count / 2).contains(&refused.get()),
        "{} calls were refused",
        refused.get()
    );
}

#[test]
fn inputs_of_any_wrong_shape_never_panic() {
    let random = std::cell::RefCell::new(Random(2));
    for_each(
        (0..if device().is_cpu() { 6000 } else { 1000 })
            .map(|_| random_row(&mut random.borrow_mut())),
        |row| {
            let random = &mut *random.borrow_mut();
            let (spoiled, mut tensors) = (random.below(row.inputs.len()), Vec::new());
            let (from, to) =
                (random.pick(&[&row.inputs[spoiled].dims[..], &[1]].concat()), random.below(3));
            for (at, input) in row.inputs.iter().enumerate() {
                // One size changes wherever it occurs, which often keeps the shapes consistent.
                let mut dims: Vec<usize> =
                    input.dims.iter().map(|&dim| if dim == from { to } else { dim }).collect();
                match if at == spoiled { random.below(6) } else { 5 } {
                    0 => dims.truncate(random.below(dims.len())),
                    1 => dims.push(random.below(3)),
                    _ => {}
                }
                tensors.push(input.values.tensor(
                    &dims,
                    0,
                    if input.role == Role::Index { DType::I64 } else { DType::F32 },
                    &device(),
                )?);
            }
            let _ = (row.call)(&row.tracked(&tensors)?).and_then(|output| crate::backward(&output));
            Ok(())
        },
    );
}

#[test]
fn products_in_bf16_are_off_by_no_more_than_rounding_their_operands() {
    AS_IF_WITH_BF16.set(true);
    assert_rounded_products(&["linear", "conv2d", "conv_transpose2d", "sdpa", "forward_linear"]);
}

#[test]
fn so_are_those_on_amx() {
    AS_IF_WITH_AMX.set(true);
    assert_rounded_products(&["linear", "sdpa", "forward_linear"]);
}

/// These ops must show the rounding.
fn assert_rounded_products(ops: &[&str]) {
    let changed = std::cell::RefCell::new(std::collections::BTreeSet::new());
    for_each(rows().into_iter().filter(|row| row.multiplies), |row| {
        let tensors = row.tensors(DType::F32, &device())?;
        let results = with_precision(Precision::Bf16, || row.results(&tensors))?;
        for (which, (actual, exact)) in results.iter().zip(row.exact_results(&tensors)?).enumerate()
        {
            let gap = error(actual, &exact);
            ensure!(gap <= 4.0 * rounding(DType::BF16), "result {which} is off by {gap:e}");
            if gap > 0.1 * rounding(DType::BF16) {
                changed
                    .borrow_mut()
                    .insert(row.op.split(',').next().unwrap_or_default().to_owned());
            }
        }
        Ok(())
    });
    for &op in ops {
        assert!(changed.borrow().contains(op), "{op} is not among {changed:?}");
    }
}

#[test]
fn every_kind_of_backward_keeps_the_precision_of_forward() -> anyhow::Result<()> {
    AS_IF_WITH_BF16.set(true);
    let random = |seed, dims: &[usize]| {
        table::Values::Between(-1.0, 1.0).tensor(dims, seed, DType::F32, &device())
    };
    // The weight after a step of one layer, whose forward and backward run at these precisions.
    let stepped = |[forward, backward]: [Precision; 2], route: &str| -> anyhow::Result<Vec<f64>> {
        let (weight, x) = (Var::from_tensor(&random(0, &[48, 64])?)?, random(1, &[40, 64])?);
        let layer = Linear::new(weight.as_tensor().clone(), None);
        let y = with_precision(forward, || match route {
            "checkpoint" => crate::checkpoint(move |xs| layer.forward(&xs[0]), &[x]),
            _ => layer.forward(&x),
        })?;
        let (loss, mut optimizer) = (y.sqr()?, crate::SGD::new(vec![weight.clone()], 1.0)?);
        with_precision(backward, || match route {
            "candle" => optimizer.step(&loss.backward()?),
            _ => optimizer.backward_step(&loss),
        })?;
        comparable(&weight)
    };
    let [full, rounded] =
        [Precision::Full, Precision::Bf16].map(|both| stepped([both; 2], "candle"));
    let (full, rounded) = (full?, rounded?);
    assert_ne!(full, rounded);
    for route in ["candle", "factors", "checkpoint"] {
        assert_eq!(stepped([Precision::Bf16, Precision::Full], route)?, rounded, "{route}");
        assert_eq!(stepped([Precision::Full, Precision::Bf16], route)?, full, "{route}");
    }
    Ok(())
}

#[test]
fn a_device_without_kernels_takes_the_same_steps_through_the_host() -> anyhow::Result<()> {
    let train = || -> anyhow::Result<Vec<f64>> {
        let start =
            table::Values::Between(-1.0, 1.0).tensor(&[5000], 0, DType::BF16, &Device::Cpu)?;
        let var = Var::from_tensor(&start)?;
        let mut optimizer =
            AdamW::new_lr(vec![var.clone()], 1e-3)?.with_8_bit_moments().with_max_norm(1.0)?;
        for _ in 0..5 {
            optimizer.accumulate(&var.sqr()?, 3)?;
            optimizer.step_accumulated()?;
        }
        comparable(&var)
    };
    assert_eq!(as_if_on_metal(train)?, train()?);
    Ok(())
}
