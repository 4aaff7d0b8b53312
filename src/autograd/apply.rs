//! What all of the crate's ops share: the answer for empty tensors, the fallback to the composition, the
//! run of the kernel, and the record of the backward.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result, Shape, Tensor, bail};

use super::attach::attach;
use super::gradient::{Gradient, Gradients, keeps_gradient_graphs};
use super::kernel::{Kernels, Phase, run_kernel};
use super::operator::Operator;
use super::seal::Seal;
use super::upstream::Upstream;
use crate::base::{Moment, Operand, has_kernels, modes};
use crate::primitives::{copy_of, filled, untracked};

/// Runs an op whose arguments have been checked.
pub(crate) fn apply<O: Kernels>(mut op: O) -> Result<Tensor> {
    let (name, shape, inputs) = (op.name(), op.output_shape(), op.inputs());
    if shape.elem_count() == 0 || inputs.iter().any(|input| input.elem_count() == 0) {
        return empty(&op);
    }
    let wanted = wanted_tensors(&inputs);
    // A fused backward is not itself differentiable, and would drop terms silently.
    if !has_kernels(inputs[0].device()) || !wanted.is_empty() && keeps_gradient_graphs() {
        return without_kernels(&op);
    }
    let began = (!wanted.is_empty()).then(Moment::now);
    let (storage, saved) = run_kernel(Phase::Forward, &op, || op.forward())?;
    let Some(began) = began else { return Ok(untracked(storage, shape)) };
    // The backward is needed to make the output, and the output to finish the op.
    let finished = Arc::new(OnceLock::new());
    let (held, precision) = (Arc::clone(&finished), modes::current().precision);
    let output = attach(name, &wanted, storage, shape, move |grad| {
        let (op, seal) = held.get().expect("`apply` has returned");
        modes::with_precision(precision, || backward(op, &saved, seal, grad))
    })?;
    op.save(&output.detach());
    let seal = Seal::new(began, saved_tensors(&op));
    finished.get_or_init(|| (op, seal));
    Ok(output)
}

/// The gradients that are wanted, in the order of the inputs.
fn backward<O: Kernels>(
    op: &O,
    saved: &O::Saved,
    seal: &Seal,
    grad: &Upstream,
) -> Result<Gradients> {
    seal.require_intact(op.name(), saved_tensors(op))?;
    let mut computed = run_kernel(Phase::Backward, op, || op.backward(saved, grad))?.into_iter();
    let mut gradients = Vec::new();
    for (position, input) in op.inputs().iter().enumerate() {
        match computed.next().flatten() {
            _ if !input.is_wanted() => {}
            None => bail!("{}: backward left out the gradient of input {position}", op.name()),
            gradient => gradients.push(gradient),
        }
    }
    Ok(gradients)
}

fn saved_tensors(op: &impl Operator) -> impl Iterator<Item = &Tensor> {
    op.inputs().into_iter().filter_map(Operand::values).chain(op.constants())
}

fn wanted_tensors(inputs: &[&Operand]) -> Vec<Tensor> {
    inputs.iter().filter(|input| input.is_wanted()).map(|input| Tensor::clone(input)).collect()
}

fn without_kernels(op: &impl Operator) -> Result<Tensor> {
    if op.is_recorded() {
        // Under a node of the crate's, the composition has the crate's rules in any pass.
        let composed = op.compose()?;
        let (storage, shape) = (copy_of(&composed)?, composed.shape().clone());
        return attach(op.name(), &[composed], storage, shape, |grad| {
            Ok(vec![Some(Gradient::Shared(Tensor::clone(grad)))])
        });
    }
    let inputs = op.inputs();
    let dtype = inputs[0].dtype();
    let is_uniform = dtype != DType::F64 && inputs.iter().all(|input| input.dtype() == dtype);
    let stock = if is_uniform { op.stock()? } else { None };
    Ok(stock.map_or_else(|| op.compose(), Ok)?.detach())
}

fn empty(op: &impl Operator) -> Result<Tensor> {
    let (inputs, shape) = (op.inputs(), op.output_shape());
    let storage =
        filled(op.empty_value(), shape.elem_count(), op.output_dtype(), inputs[0].device())?;
    let wanted = wanted_tensors(&inputs);
    let device = inputs[0].device().clone();
    let kinds: Vec<_> = wanted.iter().map(|input| (input.shape().clone(), input.dtype())).collect();
    attach(op.name(), &wanted, storage, shape, move |_| {
        let zeros = |(shape, dtype): &(Shape, DType)| {
            Ok(Some(Gradient::new(filled(0.0, shape.elem_count(), *dtype, &device)?, shape)))
        };
        kinds.iter().map(zeros).collect()
    })
}
