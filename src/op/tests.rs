//! Checks the routes through an op that the public API does not take on this device.

#[path = "../../tests/table/mod.rs"]
mod table;

use std::cell::Cell;

use anyhow::{Context, ensure};
use candle_core::{DType, Device, Result, Storage, Tensor, bail};
use table::results::{comparable, error, error_above, for_each, rounding, views};
use table::{DTYPES, Random, Role, Row, device, random_row, rows, upstream};

use super::{Gradient, Gradients, Kernels, Operator, Upstream, apply, pass};
use crate::base::{AS_IF_ON_METAL, Operand};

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
            let mut collected = pass::run(&output, Gradient::Shared(view), Default::default())?;
            for (leaf, expected) in
                leaves.iter().filter(|leaf| leaf.is_variable()).zip(&expected[1..])
            {
                let gradient = collected.remove(&leaf.id()).context("a gradient is missing")?;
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
        // Candle's derivative of erf has a constant of eight digits.
        let tolerance = if row.op.starts_with("gelu_erf") { 1e-7 } else { 1e-11f64 }
            .max(rounding(dtype) * if dtype == DType::F32 { 1000.0 } else { 8.0 });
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
            // Candle's own backwards of empty tensors can fail, so only a panic counts here.
            let _ = (row.call)(&row.tracked(&tensors)?).and_then(|output| crate::backward(&output));
            Ok(())
        },
    );
}
