//! Checks that run on every row of the table.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use candle_fused::gradcheck::GradCheck;
use candle_fused::loss::{Loss, Mse, Reduction};
use candle_fused::{AdamW, Optimizer};

use crate::fixtures;
use crate::support::runs_with_gradient_graphs;
use crate::table::results::{comparable, error, for_each, host, rounding, views};
use crate::table::{DTYPES, Role, Row, device, rows, upstream, variable};

/// In f64, against PyTorch. Rows with a mean of 1e4 lose four of the sixteen digits.
const F64_TOLERANCE: f64 = 1e-11;
/// In the other dtypes the error is at most twice PyTorch's, or this many roundings.
const ROUNDINGS: f64 = 4.0;

fn small_rows() -> impl Iterator<Item = Row> {
    rows().into_iter().filter(Row::is_small)
}

fn check_against_pytorch(row: &Row, device: &Device, tolerance: f64) -> Result<()> {
    let (results, expected) = (row.results(&row.tensors(DType::F64, device)?)?, fixtures::of(row)?);
    ensure!(results.len() == expected.len());
    let mut pairs = results.iter().zip(expected).enumerate();
    pairs.try_for_each(|(which, (values, expected))| {
        expected.check(values, tolerance).with_context(|| format!("result {which}"))
    })
}

#[test]
fn f64_matches_pytorch() {
    for_each(rows(), |row| check_against_pytorch(row, &device(), F64_TOLERANCE));
}

/// Compares every element with the crate's f64 result, which `f64_matches_pytorch` vouches for.
fn check_accuracy(row: &Row, dtype: DType, tensors: &[Tensor], results: &[Vec<f64>]) -> Result<()> {
    for (which, ((actual, exact), fixture)) in
        results.iter().zip(row.exact_results(tensors)?).zip(fixtures::of(row)?).enumerate()
    {
        let (error, pytorch) = (error(actual, &exact), fixture.errors[dtype.as_str()]);
        ensure!(
            error <= (2.0 * pytorch).max(ROUNDINGS * rounding(dtype)),
            "result {which} in {dtype:?} is off by {error:.2e}, and PyTorch's by {pytorch:.2e}"
        );
    }
    Ok(())
}

fn check_dtype(dtype: DType) {
    for_each(rows(), |row| {
        let tensors = row.tensors(dtype, &device())?;
        check_accuracy(row, dtype, &tensors, &row.results(&tensors)?)
    });
}

#[test]
fn f32_is_as_accurate_as_pytorch() {
    check_dtype(DType::F32);
}

#[test]
fn f16_is_as_accurate_as_pytorch() {
    check_dtype(DType::F16);
}

#[test]
fn bf16_is_as_accurate_as_pytorch() {
    check_dtype(DType::BF16);
}

#[test]
fn half_inputs_take_f32_parameters() {
    let has_parameters = |row: &Row| row.inputs.iter().any(|input| input.role == Role::Parameter);
    for_each(rows().into_iter().filter(has_parameters), |row| {
        for dtype in [DType::BF16, DType::F16] {
            let mut tensors = row.tensors(dtype, &device())?;
            let wide = row.tensors(DType::F32, &device())?;
            for ((tensor, wide), input) in tensors.iter_mut().zip(wide).zip(&row.inputs) {
                if input.role == Role::Parameter {
                    *tensor = wide;
                }
            }
            check_accuracy(row, dtype, &tensors, &row.results(&tensors)?)?;
        }
        Ok(())
    });
}

#[test]
fn the_gradient_checker_passes() {
    for_each(rows().into_iter().filter(|row| row.has_slopes), |row| {
        // Hundreds of passes over a large input are too slow for the simulator.
        let device = if row.is_small() { device() } else { Device::Cpu };
        let report = row.check_gradients(
            &row.call,
            GradCheck::new().fast(!row.is_small()),
            DType::F64,
            &device,
        )?;
        ensure!(report.passed(), "{report}");
        Ok(())
    });
}

#[test]
fn strides_and_offsets_change_nothing() {
    for_each(rows(), |row| {
        let tensors = row.tensors(DType::F32, &device())?;
        // Large rows only need the shifted view, which is the one that kernels read in place.
        for view in if row.is_small() { 0..3 } else { 1..2 } {
            let leaves = row.tracked(&tensors)?;
            let arguments = leaves
                .iter()
                .map(|leaf| Ok(views(leaf)?[view].clone()))
                .collect::<Result<Vec<_>>>()?;
            check_accuracy(row, DType::F32, &tensors, &row.results_through(&arguments, &leaves)?)?;
        }
        Ok(())
    });
}

#[test]
fn broadcast_inputs_read_as_their_copies() {
    for_each(small_rows(), |row| {
        let repeat = |tensor: &Tensor| {
            if tensor.rank() == 0 {
                Ok(tensor.clone())
            } else {
                tensor.narrow(0, 0, 1)?.broadcast_as(tensor.shape())
            }
        };
        let views = row
            .tensors(DType::F64, &device())?
            .iter()
            .map(repeat)
            .collect::<candle_core::Result<Vec<_>>>()?;
        let copies =
            views.iter().map(Tensor::force_contiguous).collect::<candle_core::Result<Vec<_>>>()?;
        let gap = error(&comparable(&(row.call)(&views)?)?, &comparable(&(row.call)(&copies)?)?);
        ensure!(
            gap <= if row.multiplies { ROUNDINGS * rounding(DType::F64) } else { 0.0 },
            "off by {gap:e}"
        );
        Ok(())
    });
}

#[test]
fn an_empty_batch_gives_empty_outputs_and_zero_gradients() {
    for_each(small_rows(), |row| {
        let full = (row.call)(&row.tensors(DType::F32, &device())?)?;
        let empty = |input: &crate::table::Input, device: &Device| {
            let batched = matches!(input.role, Role::Data | Role::Index);
            let dims = if batched { [&[0], &input.dims[1..]].concat() } else { input.dims.clone() };
            input.values.tensor(
                &dims,
                0,
                if input.role == Role::Index { DType::I64 } else { DType::F32 },
                device,
            )
        };
        let leaves = row.tracked(
            &row.inputs
                .iter()
                .map(|input| empty(input, &device()))
                .collect::<candle_core::Result<Vec<_>>>()?,
        )?;
        let output = (row.call)(&leaves)?;
        if full.rank() == 0 {
            let elementwise = [
                "mse",
                "huber",
                "binary_cross_entropy",
                "bce_with_logits",
                "l1",
                "smooth_l1",
                "kl_div",
                "focal",
            ];
            let is_elementwise_mean = !row.op.ends_with("sum")
                && elementwise.contains(&row.op.split(',').next().unwrap_or_default());
            let value = output.to_scalar::<f32>()?;
            ensure!(
                if is_elementwise_mean { value.is_nan() } else { value == 0.0 },
                "the loss is {value}"
            );
        } else {
            ensure!(
                output.dims() == [&[0], &full.dims()[1..]].concat(),
                "the output has shape {:?}",
                output.dims()
            );
        }
        let grads = candle_fused::backward(&output)?;
        for leaf in leaves.iter().filter(|leaf| leaf.is_variable()) {
            let gradient = grads.get(leaf).context("a gradient is missing")?;
            ensure!(
                gradient.dims() == leaf.dims() && host(gradient)?.iter().all(|&value| value == 0.0)
            );
        }
        Ok(())
    });
}

#[test]
fn any_subset_of_inputs_can_be_tracked() {
    for_each(small_rows(), |row| {
        let tensors = row.tensors(DType::F32, &device())?;
        let (all, trainable) = (
            row.results(&tensors)?,
            (0..tensors.len()).filter(|&at| row.inputs[at].has_gradient()).collect::<Vec<_>>(),
        );
        for (subset, intermediate) in
            (0..1 << trainable.len()).flat_map(|subset| [(subset, false), (subset, true)])
        {
            let (mut leaves, mut arguments, mut expected) =
                (tensors.clone(), tensors.clone(), vec![all[0].clone()]);
            for (bit, &at) in trainable.iter().enumerate().filter(|(bit, _)| subset >> bit & 1 == 1)
            {
                leaves[at] = variable(&tensors[at])?;
                arguments[at] =
                    if intermediate { (&leaves[at] * 1.0)? } else { leaves[at].clone() };
                expected.push(all[1 + bit].clone());
            }
            ensure!(
                row.results_through(&arguments, &leaves)? == expected,
                "subset {subset:b}, intermediate: {intermediate}"
            );
        }
        Ok(())
    });
}

#[test]
fn both_kinds_of_backward_agree_can_repeat_and_leave_the_inputs_alone() {
    for_each(small_rows(), |row| {
        for dtype in DTYPES {
            let tensors = row.tensors(dtype, &device())?;
            let leaves = row.tracked(&tensors)?;
            let output = (row.call)(&leaves)?;
            let loss = (&output * upstream(&output)?)?;
            let stores =
                [candle_fused::backward(&loss)?, loss.backward()?, candle_fused::backward(&loss)?];
            for (leaf, original) in leaves.iter().zip(&tensors) {
                ensure!(comparable(leaf)? == comparable(original)?, "an input changed");
                let gradients = stores
                    .iter()
                    .filter_map(|store| store.get(leaf))
                    .map(comparable)
                    .collect::<Result<Vec<_>>>()?;
                ensure!(
                    gradients.len() == if leaf.is_variable() { 3 } else { 0 }
                        && gradients.windows(2).all(|pair| pair[0] == pair[1]),
                    "{dtype:?}"
                );
            }
        }
        Ok(())
    });
}

/// A gradient that only one op refers to may be overwritten, and a shared one may not.
#[test]
fn a_gradient_gives_the_same_bits_by_either_route() {
    for_each(rows(), |row| {
        for dtype in DTYPES {
            let leaves = row.tracked(&row.tensors(dtype, &Device::Cpu)?)?;
            let output = (row.call)(&leaves)?;
            let loss = |y: &Tensor| Mse::new().reduction(Reduction::None).forward(y, &upstream(y)?);
            let shared = candle_fused::ops::add(&output, &output.zeros_like()?)?;
            let (direct, through_sum) = (loss(&output)?.backward()?, loss(&shared)?.backward()?);
            for leaf in leaves.iter().filter(|leaf| leaf.is_variable()) {
                let [a, b] =
                    [&direct, &through_sum].map(|grads| comparable(grads.get(leaf).unwrap()));
                ensure!(a? == b?, "{dtype:?}");
            }
        }
        Ok(())
    });
}

#[test]
fn no_grad_gives_the_same_values_untracked_whatever_is_tracked() {
    for_each(small_rows(), |row| {
        let tensors = row.tensors(DType::F32, &device())?;
        let track = |tensor: &Tensor| {
            if tensor.dtype().is_float() { variable(tensor) } else { Ok(tensor.clone()) }
        };
        let all = tensors.iter().map(track).collect::<candle_core::Result<Vec<_>>>()?;
        let output = candle_fused::no_grad(|| (row.call)(&all))?;
        ensure!(!output.track_op() && comparable(&output)? == comparable(&(row.call)(&tensors)?)?);
        Ok(())
    });
}

#[test]
fn a_step_after_forward_changes_no_gradient_or_is_an_error() {
    let refused = std::cell::Cell::new(0);
    for_each(small_rows(), |row| {
        let floats = || (0..row.inputs.len()).filter(|&at| row.inputs[at].role != Role::Index);
        for (wanted, stepped) in floats()
            .filter(|&at| row.inputs[at].has_gradient())
            .flat_map(|at| floats().map(move |other| (at, other)))
        {
            // Each input shares its storage with a variable, as a frozen weight may.
            let mut arguments = row.tensors(DType::F32, &device())?;
            let changing = Var::from_tensor(&arguments[stepped])?;
            arguments[stepped] = changing.as_detached_tensor();
            arguments[wanted] = if wanted == stepped {
                changing.as_tensor().clone()
            } else {
                variable(&arguments[wanted])?
            };
            let output = (row.call)(&arguments)?;
            let loss = (&output * upstream(&output)?)?;
            let gradient =
                || loss.backward().map(|grads| comparable(grads.get(&arguments[wanted]).unwrap()));
            let before = gradient()??;
            AdamW::new_lr(vec![changing.clone()], 0.5)?
                .backward_step(&(changing.as_tensor() * upstream(&changing)?)?)?;
            match gradient() {
                Ok(after) => {
                    ensure!(after? == before, "input {wanted}, after a step of input {stepped}")
                }
                Err(error) => {
                    ensure!(
                        error.to_string().contains("was changed in place after forward"),
                        "{error}"
                    );
                    refused.set(refused.get() + 1);
                }
            }
        }
        Ok(())
    });
    assert!(refused.get() > 0);
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let pools =
        [1, 3].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    for_each(rows().into_iter().filter(|row| !row.is_small()), |row| {
        let tensors = row.tensors(DType::F32, &Device::Cpu)?;
        let expected = row.results(&tensors)?;
        for pool in &pools {
            let results = pool.install(|| row.results(&tensors))?;
            ensure!(results == expected, "{} threads", pool.current_num_threads());
        }
        Ok(())
    });
}

#[test]
fn many_threads_at_once_do_not_disturb_one_another() -> Result<()> {
    use rayon::prelude::*;
    let rows: Vec<Row> = rows().into_iter().filter(|row| !row.is_small()).step_by(7).collect();
    let run = |row: &Row| row.results(&row.tensors(DType::F32, &Device::Cpu)?);
    let expected = rows.iter().map(run).collect::<Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                assert!(rows.iter().map(run).map(Result::unwrap).eq(expected.iter().cloned()))
            });
        }
        assert!(rows.par_iter().map(run).collect::<Result<Vec<_>>>().unwrap() == expected);
    });
    Ok(())
}

#[test]
fn a_wrong_dtype_or_a_tracked_constant_is_an_error() {
    // Dropout has one input, which may be of any dtype, as in candle-nn.
    for_each(small_rows().filter(|row| !row.op.starts_with("dropout")), |row| {
        for (at, input) in row.inputs.iter().enumerate() {
            let mut tensors = row.tensors(DType::F32, &device())?;
            tensors[at] = match input.role {
                // This mask may be of any dtype too.
                Role::Index if row.op.starts_with("masked_mean") => {
                    variable(&tensors[at].to_dtype(DType::F32)?)?
                }
                Role::Constant => variable(&tensors[at])?,
                Role::Index => tensors[at].to_dtype(DType::F32)?,
                _ if at == 0 => tensors[at].to_dtype(DType::I64)?,
                _ => tensors[at].to_dtype(DType::F64)?,
            };
            let error = (row.call)(&tensors).err();
            row.require_own_message(
                &error.with_context(|| format!("{} was accepted", input.name))?,
            )?;
        }
        Ok(())
    });
}

#[cfg(feature = "cuda")]
#[test]
fn an_input_on_another_device_is_an_error() {
    for_each(small_rows(), |row| {
        for at in 1..row.inputs.len() {
            let mut tensors = row.tensors(DType::F32, &device())?;
            tensors[at] = tensors[at].to_device(&Device::Cpu)?;
            let message = (row.call)(&tensors).err().context("it was accepted")?.to_string();
            ensure!(message.contains("expected the device of the input"), "{message}");
        }
        Ok(())
    });
}

#[test]
fn second_derivatives_are_right() -> Result<()> {
    if !runs_with_gradient_graphs("every_op::second_derivatives_are_right")? {
        return Ok(());
    }
    for_each(small_rows().filter(|row| row.has_slopes), |row| {
        // These are the compositions.
        check_against_pytorch(row, &Device::Cpu, F64_TOLERANCE)?;
        let first_gradient = |xs: &[Tensor]| {
            let output = (row.call)(xs)?;
            let grads = candle_fused::backward(&(output.sqr()? * upstream(&output)?)?)?;
            Ok(grads.get(&xs[0]).expect("the first input has a gradient").clone())
        };
        let report = row.check_gradients(
            first_gradient,
            GradCheck::new().fast(true),
            DType::F64,
            &Device::Cpu,
        )?;
        ensure!(report.passed(), "{report}");
        Ok(())
    });
    Ok(())
}
