//! The adapter between an op's maths and Candle.
//!
//! An op is a struct that holds its inputs and options, and implements [`Operator`] and a kernel
//! trait for each device. [`apply`] does what all ops share: it picks the device and the compute
//! type, answers for empty tensors, falls back to the composition, and records the backward.

mod checkpoint;
pub(crate) mod graph;
pub(crate) mod pass;
#[cfg(test)]
mod tests;

use candle_core::{DType, Result, Shape, Storage, Tensor};
pub use checkpoint::checkpoint;

use crate::base::has_kernels;
use crate::cpu::Real;
use crate::primitives::{copy_of, untracked};

pub(crate) trait Operator: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// The inputs that can have a gradient. The first decides the device and the output's dtype.
    fn inputs(&self) -> Vec<&Tensor>;

    fn is_tracked(&self) -> bool {
        self.inputs().iter().any(|input| input.track_op())
    }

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

/// One entry for each of [`Operator::inputs`], present exactly when that input is tracked, unless
/// the kernel has added it to what [`pass::collected`] holds.
pub(crate) type Gradients = Vec<Option<Storage>>;

pub(crate) trait CpuKernel<A: Real>: Operator {
    /// What backward needs besides the inputs.
    type Saved: Send + Sync + 'static;

    fn forward(&self) -> Result<(Storage, Self::Saved)>;
    fn backward(&self, saved: &Self::Saved, grad: &Tensor) -> Result<Gradients>;
}

#[cfg(feature = "cuda")]
pub(crate) trait CudaKernel: Operator {
    /// What backward needs besides the inputs.
    type Saved: Send + Sync + 'static;

    fn forward(&self, gpu: &crate::cuda::Gpu) -> Result<(Storage, Self::Saved)>;
    fn backward(
        &self,
        gpu: &crate::cuda::Gpu,
        saved: &Self::Saved,
        grad: &Tensor,
    ) -> Result<Gradients>;
}
#[cfg(not(feature = "cuda"))]
use Operator as CudaKernel;

#[cfg(feature = "cuda")]
pub(crate) fn cuda_gradients<const N: usize>(
    buffers: [Option<candle_core::CudaStorage>; N],
) -> Gradients {
    buffers.into_iter().map(|buffer| buffer.map(Storage::Cuda)).collect()
}

/// Maps the output's gradient to one entry per input, present exactly when that input is tracked.
pub(crate) type Backward = Box<dyn Fn(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync>;

/// An op that can run on the CPU and on CUDA. Ops that are made of other kernels implement this
/// themselves; the rest get it from their kernel traits.
pub(crate) trait Kernels: Operator {
    fn run(self) -> Result<(Storage, Backward)>;
}

impl<O: CpuKernel<f32> + CpuKernel<f64> + CudaKernel> Kernels for O {
    fn run(self) -> Result<(Storage, Backward)> {
        let first = self.inputs()[0];
        match (first.device(), first.dtype()) {
            #[cfg(feature = "cuda")]
            (candle_core::Device::Cuda(device), _) => {
                let gpu = crate::cuda::Gpu::new(device)?;
                let forward = CudaKernel::forward(&self, &gpu)?;
                Ok(bind(self, forward, move |op, saved, grad| {
                    CudaKernel::backward(op, &gpu, saved, grad)
                }))
            }
            (_, DType::F64) => {
                let forward = CpuKernel::<f64>::forward(&self)?;
                Ok(bind(self, forward, CpuKernel::<f64>::backward))
            }
            _ => {
                let forward = CpuKernel::<f32>::forward(&self)?;
                Ok(bind(self, forward, CpuKernel::<f32>::backward))
            }
        }
    }
}

fn bind<O: Operator, Saved: Send + Sync + 'static>(
    op: O,
    (output, saved): (Storage, Saved),
    backward: impl Fn(&O, &Saved, &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> (Storage, Backward) {
    let backward = move |grad: &Tensor| {
        let gradients = backward(&op, &saved, grad)?.into_iter().zip(op.inputs());
        Ok(gradients.map(|(storage, input)| Some(untracked(storage?, input.shape()))).collect())
    };
    (output, Box::new(backward))
}

/// Runs an op whose arguments have been checked.
pub(crate) fn apply<O: Kernels>(op: O) -> Result<Tensor> {
    let inputs = op.inputs();
    let (tracked, has_kernels) =
        (inputs.iter().any(|input| input.track_op()), has_kernels(inputs[0].device()));
    let inputs: Vec<Tensor> = inputs.into_iter().filter(|_| tracked).cloned().collect();
    if let Some(value) = op.when_empty() {
        return empty(op, value);
    }
    #[cfg(test)]
    if let Some(detour) = tests::DETOUR.get() {
        return detour.take(op);
    }
    if !has_kernels && !tracked {
        return op.stock().map_or_else(|| op.compose(), Ok);
    }
    // A fused backward is not itself differentiable, and would drop terms silently.
    if !has_kernels || tracked && graph::keeps_gradient_graphs() {
        return op.compose();
    }
    let (name, shape) = (op.name(), op.output_shape());
    let (storage, backward) = tracing::trace_span!("forward", op = name).in_scope(|| op.run())?;
    if !tracked {
        return Ok(untracked(storage, shape));
    }
    graph::attach(name, inputs, storage, shape, move |_, grad| {
        tracing::trace_span!("backward", op = name).in_scope(|| backward(grad))
    })
}

fn empty(op: impl Operator, value: f64) -> Result<Tensor> {
    let inputs: Vec<Tensor> = op.inputs().into_iter().cloned().collect();
    let (first, shape) = (&inputs[0], op.output_shape());
    let mut output = Tensor::zeros(&shape, first.dtype(), first.device())?;
    if value != 0.0 && shape.elem_count() > 0 {
        output = (output + value)?;
    }
    graph::attach(op.name(), inputs, copy_of(&output)?, shape, move |_, _| {
        op.inputs()
            .iter()
            .map(|input| input.track_op().then(|| input.zeros_like()).transpose())
            .collect()
    })
}
