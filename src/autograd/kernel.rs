//! The traits that an op's kernels implement, and the choice among them.

use candle_core::{DType, Result, Storage};

use super::gradient::Gradients;
use super::{Gradient, Operator, Upstream};
use crate::base::{Check, Operand, require};
use crate::cpu::{Real, WORTH_ASKING, require_room};
#[cfg(feature = "cuda")]
use crate::cuda::Gpu;

/// The gradient of each of [`Operator::inputs`] that is wanted, in its place.
pub(crate) type Storages = Vec<Option<Storage>>;

pub(crate) trait CpuKernel<A: Real>: Operator {
    /// What backward needs besides the inputs.
    type Saved: Send + Sync + 'static;

    fn forward(&self) -> Result<(Storage, Self::Saved)>;
    fn backward(&self, saved: &Self::Saved, grad: &Upstream) -> Result<Storages>;
}

#[cfg(feature = "cuda")]
pub(crate) trait CudaKernel: Operator {
    /// What backward needs besides the inputs.
    type Saved: Send + Sync + 'static;

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, Self::Saved)>;
    fn backward(
        &self,
        gpu: &Gpu,
        saved: &Self::Saved,
        grad: &candle_core::Tensor,
    ) -> Result<Storages>;
}
#[cfg(not(feature = "cuda"))]
use Operator as CudaKernel;

#[cfg(feature = "cuda")]
pub(crate) fn cuda_gradients<const N: usize>(
    buffers: [Option<candle_core::CudaStorage>; N],
) -> Storages {
    buffers.into_iter().map(|buffer| buffer.map(Storage::Cuda)).collect()
}

/// An op that can run on the CPU and on CUDA. One that is made of primitives, or whose gradients are
/// not all new storages, implements this itself. The rest get it from their kernel traits.
pub(crate) trait Kernels: Operator {
    /// What backward needs besides the inputs.
    type Saved: Send + Sync + 'static;

    fn forward(&self) -> Result<(Storage, Self::Saved)>;
    fn backward(&self, saved: &Self::Saved, grad: &Upstream) -> Result<Gradients>;
}

/// What the kernel that ran has saved.
pub(crate) enum SavedBy<O: CpuKernel<f32> + CpuKernel<f64> + CudaKernel> {
    Single(<O as CpuKernel<f32>>::Saved),
    Double(<O as CpuKernel<f64>>::Saved),
    #[cfg(feature = "cuda")]
    Cuda(Gpu, <O as CudaKernel>::Saved),
}

impl<O: CpuKernel<f32> + CpuKernel<f64> + CudaKernel> Kernels for O {
    type Saved = SavedBy<O>;

    fn forward(&self) -> Result<(Storage, SavedBy<O>)> {
        let first = self.inputs()[0];
        match (first.device(), first.dtype()) {
            #[cfg(feature = "cuda")]
            (candle_core::Device::Cuda(device), _) => {
                let gpu = Gpu::new(device)?;
                CudaKernel::forward(self, &gpu).map(|(y, saved)| (y, SavedBy::Cuda(gpu, saved)))
            }
            (_, DType::F64) => {
                CpuKernel::<f64>::forward(self).map(|(y, saved)| (y, SavedBy::Double(saved)))
            }
            _ => CpuKernel::<f32>::forward(self).map(|(y, saved)| (y, SavedBy::Single(saved))),
        }
    }

    fn backward(&self, saved: &SavedBy<O>, grad: &Upstream) -> Result<Gradients> {
        let storages = match saved {
            SavedBy::Single(saved) => CpuKernel::<f32>::backward(self, saved, grad),
            SavedBy::Double(saved) => CpuKernel::<f64>::backward(self, saved, grad),
            #[cfg(feature = "cuda")]
            SavedBy::Cuda(gpu, saved) => CudaKernel::backward(self, gpu, saved, grad),
        };
        let pairs = storages?.into_iter().zip(self.inputs());
        Ok(pairs.map(|(storage, input)| Some(Gradient::new(storage?, input.shape()))).collect())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Phase {
    Forward,
    Backward,
}

/// Runs a kernel of `op` in its `tracing` span, if there is memory for it.
pub(crate) fn run_kernel<T>(
    phase: Phase,
    op: &dyn Operator,
    kernel: impl FnOnce() -> Result<T>,
) -> Result<T> {
    require_working_room(phase, op)?;
    let span = match phase {
        Phase::Forward => tracing::trace_span!("forward", op = op.name()),
        Phase::Backward => tracing::trace_span!("backward", op = op.name()),
    };
    span.in_scope(kernel)
}

/// Results and copies of inputs are allocated with a check. The working buffers of a job cannot be, so
/// where they are large, this first asks for all that the kernel may take.
fn require_working_room(phase: Phase, op: &dyn Operator) -> Result<()> {
    let working = op.working_memory();
    if working < WORTH_ASKING || !op.inputs()[0].device().is_cpu() {
        return Ok(());
    }
    let bytes = |input: &Operand| input.elem_count() * input.dtype().size_in_bytes();
    let inputs = op.inputs();
    let strided =
        inputs.iter().filter(|input| input.values().is_some_and(|values| !values.is_contiguous()));
    let copies: usize = strided.map(|input| bytes(input)).sum();
    let results = match phase {
        Phase::Forward => op.output_shape().elem_count() * inputs[0].dtype().size_in_bytes(),
        Phase::Backward => {
            inputs.iter().filter(|input| input.is_wanted()).map(|input| bytes(input)).sum()
        }
    };
    let needed = working.saturating_add(copies + results);
    require!(
        Check(op.name()),
        require_room(needed, DType::U8).is_ok(),
        "cannot allocate the {} MiB that this call may need, expected smaller inputs or more memory",
        needed >> 20
    );
    Ok(())
}
