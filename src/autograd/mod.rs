//! The adapter between an op's maths and Candle.
//!
//! An op is a struct that holds its inputs and options, and implements [`Operator`] and a kernel
//! trait for each device. [`apply`] does what all ops share: it answers for empty tensors, falls back
//! to the composition, runs the kernel, and records the backward.

mod checkpoint;
mod factors;
mod gradient;
pub(crate) mod graph;
mod isolated;
mod kernel;
mod node;
mod parcel;
pub(crate) mod pass;
#[cfg(test)]
mod tests;
mod upstream;

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result, Shape, Tensor, bail};
pub use checkpoint::checkpoint;
pub(crate) use factors::{Factors, StepGradients};
pub(crate) use gradient::{Gradient, Gradients, Sparse};
pub(crate) use kernel::{CpuKernel, Kernels, Phase, Storages, run_kernel};
#[cfg(feature = "cuda")]
pub(crate) use kernel::{CudaKernel, cuda_gradients};
pub(crate) use upstream::Upstream;

use crate::base::{Moment, Operand, has_kernels, modes};
use crate::primitives::{filled, untracked};

pub(crate) trait Operator: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// The inputs that can have a gradient. The first decides the device and the output's dtype.
    fn inputs(&self) -> Vec<&Operand>;

    /// Any other float tensors that backward reads, such as a mask.
    fn constants(&self) -> Vec<&Tensor> {
        Vec::new()
    }

    /// Runs after forward. It forgets each input that backward will not read, and may keep the output.
    fn save(&mut self, _output: &Tensor) {}

    /// Whether a backward may follow.
    fn is_recorded(&self) -> bool {
        self.inputs().iter().any(|input| input.is_wanted())
    }

    fn output_shape(&self) -> Shape {
        self.inputs()[0].shape().clone()
    }

    /// What fills the output if it or an input is empty. Kernels never see that case.
    fn empty_value(&self) -> f64 {
        0.0
    }

    /// A bound on the bytes that a CPU kernel takes besides its results. It may leave out what does not
    /// grow with the inputs.
    fn working_memory(&self) -> usize {
        0
    }

    /// The op in plain Candle calls: for Metal, and for second derivatives.
    fn compose(&self) -> Result<Tensor>;

    /// The result of candle-nn's inference kernel, or `None` if it has none for these shapes and
    /// options. It serves Metal when nothing is recorded, and all inputs are f32, f16 or bf16 alike.
    fn stock(&self) -> Result<Option<Tensor>> {
        Ok(None)
    }
}

/// Runs an op whose arguments have been checked.
pub(crate) fn apply<O: Kernels>(mut op: O) -> Result<Tensor> {
    let (name, shape, inputs) = (op.name(), op.output_shape(), op.inputs());
    if shape.elem_count() == 0 || inputs.iter().any(|input| input.elem_count() == 0) {
        return empty(&op);
    }
    let (wanted, began) = (wanted_tensors(&inputs), Moment::now());
    // A fused backward is not itself differentiable, and would drop terms silently.
    if !has_kernels(inputs[0].device()) || !wanted.is_empty() && graph::keeps_gradient_graphs() {
        return without_kernels(&op);
    }
    let (storage, saved) = run_kernel(Phase::Forward, &op, || op.forward())?;
    if wanted.is_empty() {
        return Ok(untracked(storage, shape));
    }
    // The backward is needed to make the output, and the output to finish the op.
    let finished = Arc::new(OnceLock::new());
    let (held, precision) = (Arc::clone(&finished), modes::current().precision);
    let output = graph::attach(name, &wanted, storage, shape, move |grad| {
        let op = held.get().expect("`apply` has returned");
        modes::with_precision(precision, || backward(op, &saved, began, grad))
    })?;
    op.save(&output.detach());
    finished.get_or_init(|| op);
    Ok(output)
}

/// The gradients that are wanted, in the order of the inputs.
fn backward<O: Kernels>(
    op: &O,
    saved: &O::Saved,
    began: Moment,
    grad: &Upstream,
) -> Result<Gradients> {
    let inputs = op.inputs();
    let values = inputs.iter().filter_map(|input| input.values());
    began.require_unchanged(op.name(), values.chain(op.constants()))?;
    let mut computed = run_kernel(Phase::Backward, op, || op.backward(saved, grad))?.into_iter();
    let mut gradients = Vec::new();
    for (position, input) in inputs.iter().enumerate() {
        match computed.next().flatten() {
            _ if !input.is_wanted() => {}
            None => bail!("{}: backward left out the gradient of input {position}", op.name()),
            gradient => gradients.push(gradient),
        }
    }
    Ok(gradients)
}

/// `tensor`, without its graph under `no_grad`. For results that do not come from [`apply`].
pub(crate) fn as_recorded(tensor: &Tensor) -> Tensor {
    if modes::current().no_grad { tensor.detach() } else { tensor.clone() }
}

fn wanted_tensors(inputs: &[&Operand]) -> Vec<Tensor> {
    inputs.iter().filter(|input| input.is_wanted()).map(|input| Tensor::clone(input)).collect()
}

fn without_kernels(op: &impl Operator) -> Result<Tensor> {
    if op.is_recorded() {
        return op.compose();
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
        filled(op.empty_value(), shape.elem_count(), inputs[0].dtype(), inputs[0].device())?;
    let wanted = wanted_tensors(&inputs);
    let device = inputs[0].device().clone();
    let kinds: Vec<_> = wanted.iter().map(|input| (input.shape().clone(), input.dtype())).collect();
    graph::attach(op.name(), &wanted, storage, shape, move |_| {
        let zeros = |(shape, dtype): &(Shape, DType)| {
            Ok(Some(Gradient::new(filled(0.0, shape.elem_count(), *dtype, &device)?, shape)))
        };
        kinds.iter().map(zeros).collect()
    })
}
