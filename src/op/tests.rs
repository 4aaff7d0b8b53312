//! Checks the routes through an op that the public API does not take on this device.

#[path = "../../tests/table/mod.rs"]
mod table;

use std::cell::Cell;

use anyhow::ensure;
use candle_core::{DType, Device, Result, Tensor};
use table::results::{comparable, error, error_above, for_each, rounding, views};
use table::{DTYPES, Random, Role, Row, device, random_row, rows};

use super::{Kernels, graph};

#[derive(Clone, Copy)]
pub(super) enum Detour {
    Composition,
    /// What Metal runs when nothing is tracked.
    Stock,
    /// The kernels, given one of the [`views`] of the upstream gradient.
    ViewOfGradient(usize),
}

thread_local! {
    pub(super) static DETOUR: Cell<Option<Detour>> = const { Cell::new(None) };
}

impl Detour {
    pub(super) fn take(self, op: impl Kernels) -> Result<Tensor> {
        match self {
            Self::Composition => op.compose(),
            Self::Stock => op.stock().map_or_else(|| op.compose(), Ok),
            Self::ViewOfGradient(view) => {
                let (name, inputs, shape) =
                    (op.name(), op.inputs().into_iter().cloned().collect(), op.output_shape());
                let (storage, backward) = op.run()?;
                graph::attach(name, inputs, storage, shape, move |_, grad| {
                    backward(&views(grad)?[view])
                })
            }
        }
    }

    fn during<T>(self, work: impl FnOnce() -> T) -> T {
        DETOUR.set(Some(self));
        let result = work();
        DETOUR.set(None);
        result
    }
}

#[test]
fn a_strided_upstream_gradient_reads_as_its_copy() {
    for_each(rows().into_iter().filter(Row::is_small), |row| {
        let tensors = row.tensors(DType::F64, &device())?;
        let expected = row.results(&tensors)?;
        for view in 0..3 {
            let results = Detour::ViewOfGradient(view).during(|| row.results(&tensors))?;
            ensure!(
                results
                    .iter()
                    .zip(&expected)
                    .all(|(actual, expected)| error(actual, expected) < 1e-14),
                "view {view}"
            );
        }
        Ok(())
    });
}

#[test]
fn the_route_for_untracked_metal_tensors_gives_the_same_values() {
    for_each(rows().into_iter().filter(Row::is_small), |row| {
        let tensors = row.tensors(DType::F32, &Device::Cpu)?;
        let gap = error(
            &comparable(&Detour::Stock.during(|| (row.call)(&tensors))?)?,
            &comparable(&(row.call)(&tensors)?)?,
        );
        ensure!(gap < 1e-5, "off by {gap:e}");
        Ok(())
    });
}

#[test]
fn random_calls_agree_with_the_f64_composition_or_are_errors() {
    let (count, refused) = (if device().is_cpu() { 4000 } else { 1000 }, Cell::new(0));
    let random = std::cell::RefCell::new(Random(1));
    for_each((0..count).map(|_| random_row(&mut random.borrow_mut())), |row| {
        let dtype = random.borrow_mut().pick(&DTYPES);
        let tensors = row.tensors(dtype, &device())?;
        let strided = |tensor: &Tensor| Ok(views(tensor)?[random.borrow_mut().below(3)].clone());
        let leaves = row.tracked(&tensors)?;
        let arguments = leaves.iter().map(strided).collect::<Result<Vec<_>>>()?;
        if let Err(error) = (row.call)(&arguments) {
            refused.set(refused.get() + 1);
            ensure!(error.to_string().contains("expected"), "{error}");
            return Ok(());
        }
        let (results, exact) = (
            row.results_through(&arguments, &leaves)?,
            Detour::Composition.during(|| row.exact_results(&tensors))?,
        );
        // Candle's derivative of erf has a constant of eight digits.
        let tolerance = if row.op == "gelu_erf" { 1e-7 } else { 1e-11f64 }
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
