//! Running a row, and comparing what comes out.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fused::gradcheck::{GradCheck, Report};

use super::{Row, upstream};

pub fn host(tensor: &Tensor) -> Result<Vec<f64>> {
    if tensor.elem_count() == 0 {
        return Ok(Vec::new());
    }
    Ok(tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

/// The values, with NaN and the infinities as three numbers that can be compared like any other.
pub fn comparable(tensor: &Tensor) -> Result<Vec<f64>> {
    let tame = |value: f64| {
        if value.is_nan() {
            3.21
        } else if value.is_infinite() {
            4.32f64.copysign(value)
        } else {
            value
        }
    };
    Ok(host(tensor)?.into_iter().map(tame).collect())
}

/// The largest error, as a share of the largest expected value, or of `floor` if that is larger.
pub fn error_above(actual: &[f64], expected: &[f64], floor: f64) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let gap = actual
        .iter()
        .zip(expected)
        .map(|(actual, expected)| (actual - expected).abs())
        .max_by(f64::total_cmp)
        .unwrap_or(0.0);
    if gap == 0.0 {
        0.0
    } else {
        gap / expected.iter().fold(floor, |most, value| value.abs().max(most))
    }
}

pub fn error(actual: &[f64], expected: &[f64]) -> f64 {
    error_above(actual, expected, 0.0)
}

/// The relative error of one rounding.
pub fn rounding(dtype: DType) -> f64 {
    0.5f64.powi(match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F32 => 24,
        _ => 53,
    })
}

impl Row {
    /// The output for `arguments`, followed by the gradient of each of `leaves` that is a variable.
    pub fn results_through(
        &self,
        arguments: &[Tensor],
        leaves: &[Tensor],
    ) -> Result<Vec<Vec<f64>>> {
        let output = (self.call)(arguments)?;
        ensure!(
            output.dtype() == arguments[0].dtype(),
            "the output has dtype {:?}",
            output.dtype()
        );
        let grads = (&output * upstream(&output)?)?.backward()?;
        let mut results = vec![comparable(&output)?];
        for leaf in leaves.iter().filter(|leaf| leaf.is_variable()) {
            let gradient = grads.get(leaf).context("a gradient is missing")?;
            ensure!(
                (gradient.dims(), gradient.dtype()) == (leaf.dims(), leaf.dtype()),
                "a gradient is {gradient:?} for {leaf:?}"
            );
            results.push(comparable(gradient)?);
        }
        Ok(results)
    }

    /// The output, followed by every gradient.
    pub fn results(&self, tensors: &[Tensor]) -> Result<Vec<Vec<f64>>> {
        let leaves = self.tracked(tensors)?;
        self.results_through(&leaves, &leaves)
    }

    /// Checks the gradients of `call` at this row's inputs. The constants stay untracked.
    pub fn check_gradients(
        &self,
        call: impl Fn(&[Tensor]) -> candle_core::Result<Tensor>,
        check: GradCheck,
        dtype: DType,
        device: &Device,
    ) -> Result<Report> {
        let tensors = self.tensors(dtype, device)?;
        let trainable: Vec<usize> =
            (0..tensors.len()).filter(|&at| self.inputs[at].has_gradient()).collect();
        let with_constants = |xs: &[Tensor]| {
            let mut arguments = tensors.clone();
            trainable.iter().zip(xs).for_each(|(&at, x)| arguments[at] = x.clone());
            call(&arguments)
        };
        Ok(check.dtype(dtype).run(
            with_constants,
            &trainable.iter().map(|&at| tensors[at].clone()).collect::<Vec<_>>(),
        )?)
    }

    /// Fails unless `error` comes from one of the crate's own checks: Candle's errors say "expected" too.
    pub fn require_own_message(&self, error: &candle_core::Error) -> Result<()> {
        let op = match self.op.split(',').next().unwrap_or_default() {
            "bce_with_logits" => "binary_cross_entropy_with_logits",
            "linear_cross_entropy" | "forward_linear" => "cross_entropy",
            op => op,
        };
        let message = error.to_string();
        ensure!(
            message.starts_with(&format!("{op}: ")) && message.contains(" expected "),
            "{message}"
        );
        Ok(())
    }

    /// The results of the CPU in f64, for the same values.
    pub fn exact_results(&self, tensors: &[Tensor]) -> Result<Vec<Vec<f64>>> {
        let widen = |tensor: &Tensor| {
            tensor.to_device(&Device::Cpu)?.to_dtype(if tensor.dtype().is_float() {
                DType::F64
            } else {
                tensor.dtype()
            })
        };
        self.results(&tensors.iter().map(widen).collect::<candle_core::Result<Vec<_>>>()?)
    }
}

/// The same values in other strides and offsets: transposed, shifted by one element, and spread out.
pub fn views(tensor: &Tensor) -> candle_core::Result<[Tensor; 3]> {
    let (flat, last) = (tensor.flatten_all()?, tensor.rank().saturating_sub(1));
    let transposed = if last > 0 {
        tensor.transpose(0, last)?.contiguous()?.transpose(0, last)?
    } else {
        tensor.clone()
    };
    let shifted = Tensor::cat(&[flat.narrow(0, 0, 1)?.zeros_like()?, flat.clone()], 0)?
        .narrow(0, 1, flat.elem_count())?
        .reshape(tensor.shape())?;
    let spread = Tensor::stack(&[&tensor.zeros_like()?, tensor], tensor.rank())?
        .contiguous()?
        .narrow(tensor.rank(), 1, 1)?
        .squeeze(tensor.rank())?;
    Ok([transposed, shifted, spread])
}

/// Runs `check` on each row, and fails with the name of every row that did.
pub fn for_each(rows: impl IntoIterator<Item = Row>, check: impl Fn(&Row) -> Result<()>) {
    let (mut failures, mut count) = (Vec::new(), 0);
    for row in rows {
        count += 1;
        match catch_unwind(AssertUnwindSafe(|| check(&row))) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => failures.push(format!("{}: {error:#}", row.name())),
            Err(_) => failures.push(format!("{}: panicked", row.name())),
        }
    }
    assert!(
        count > 0 && failures.is_empty(),
        "{} of {count} rows failed:\n{}",
        failures.len(),
        failures.join("\n")
    );
}
