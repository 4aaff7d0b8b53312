//! The adapter between an op's maths and Candle.
//!
//! An op is a struct that holds its inputs and options, and implements [`Operator`] and a kernel
//! trait for each device. [`apply`] does what all ops share: it picks the device and the compute
//! type, answers for empty tensors, falls back to the composition, and records the backward.

pub(crate) mod check;
pub(crate) mod graph;
mod indices;

use candle_core::{DType, Device, Result, Shape, Storage, Tensor};

use crate::cpu::Real;
pub(crate) use indices::{Indices, SKIPPED};

pub(crate) trait Operator: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// The inputs that can have a gradient. The first decides the device and the output's dtype.
    fn inputs(&self) -> Vec<&Tensor>;

    fn output_shape(&self) -> Shape {
        self.inputs()[0].shape().clone()
    }

    /// The value that fills the output when there is nothing to compute. Kernels never see that.
    fn when_empty(&self) -> Option<f64> {
        (self.inputs()[0].elem_count() == 0).then_some(0.0)
    }

    /// The op in plain Candle calls: for Metal, and for second derivatives.
    fn compose(&self) -> Result<Tensor>;

    /// candle-nn's inference kernel, if it has one that fits. Used on Metal when nothing is tracked.
    fn stock(&self) -> Option<Tensor> {
        None
    }
}

/// One entry for each of [`Operator::inputs`], present exactly when that input is tracked.
pub(crate) type Gradients = Vec<Option<Storage>>;

pub(crate) trait CpuKernel<A: Real>: Operator {
    /// What backward needs besides the inputs.
    type Saved: Send + Sync + 'static;

    fn forward(&self) -> Result<(Storage, Self::Saved)>;
    fn backward(&self, saved: &Self::Saved, grad: &Tensor) -> Result<Gradients>;
}

pub(crate) trait Kernels: CpuKernel<f32> + CpuKernel<f64> {}
impl<O: CpuKernel<f32> + CpuKernel<f64>> Kernels for O {}

/// Runs an op whose arguments have been checked.
pub(crate) fn apply<O: Kernels>(op: O) -> Result<Tensor> {
    let first = op.inputs()[0].clone();
    let tracked = op.inputs().iter().any(|input| input.track_op());
    if let Some(value) = op.when_empty() {
        return empty(op, value);
    }
    match first.device() {
        // A fused backward is not itself differentiable, and would drop terms silently.
        _ if tracked && graph::keeps_gradient_graphs() => op.compose(),
        Device::Cpu if first.dtype() == DType::F64 => {
            fused(op, <O as CpuKernel<f64>>::forward, <O as CpuKernel<f64>>::backward)
        }
        Device::Cpu => fused(op, <O as CpuKernel<f32>>::forward, <O as CpuKernel<f32>>::backward),
        _ if tracked => op.compose(),
        _ => op.stock().map_or_else(|| op.compose(), Ok),
    }
}

fn fused<O: Operator, Saved: Send + Sync + 'static>(
    op: O,
    forward: fn(&O) -> Result<(Storage, Saved)>,
    backward: fn(&O, &Saved, &Tensor) -> Result<Gradients>,
) -> Result<Tensor> {
    let (storage, saved) = forward(&op)?;
    let inputs = op.inputs().into_iter().cloned().collect();
    graph::attach(op.name(), inputs, storage, op.output_shape(), move |grad| {
        let gradients = backward(&op, &saved, grad)?.into_iter().zip(op.inputs());
        Ok(gradients
            .map(|(storage, input)| Some(graph::untracked(storage?, input.shape())))
            .collect())
    })
}

fn empty(op: impl Operator, value: f64) -> Result<Tensor> {
    let inputs: Vec<Tensor> = op.inputs().into_iter().cloned().collect();
    let (first, shape) = (&inputs[0], op.output_shape());
    let mut output = Tensor::zeros(&shape, first.dtype(), first.device())?;
    if value != 0.0 && shape.elem_count() > 0 {
        output = (output + value)?;
    }
    graph::attach(op.name(), inputs, graph::copy_of(&output)?, shape, move |_| {
        op.inputs()
            .iter()
            .map(|input| input.track_op().then(|| input.zeros_like()).transpose())
            .collect()
    })
}

/// The type that `dtype` is computed in.
pub(crate) fn compute_dtype(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        other => other,
    }
}

/// `tensor` in its compute type, for compositions.
pub(crate) fn widened(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(compute_dtype(tensor.dtype()))
}

/// A row-major tensor seen as `[outer, len, inner]`. A fiber is the `len` values along the middle.
#[derive(Clone, Copy)]
pub(crate) struct Fibers {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

impl Fibers {
    pub fn along(dims: &[usize], dim: usize) -> Self {
        Self {
            outer: dims[..dim].iter().product(),
            len: dims[dim],
            inner: dims[dim + 1..].iter().product(),
        }
    }

    pub fn rows(outer: usize, len: usize) -> Self {
        Self { outer, len, inner: 1 }
    }

    pub fn count(self) -> usize {
        self.outer * self.inner
    }
}
