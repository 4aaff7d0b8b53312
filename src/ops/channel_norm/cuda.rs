use candle_core::{CudaStorage, DType, Result, Storage, Tensor};

use super::{ChannelNorm, Sets};
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::base::{Fibers, Operand, compute_dtype};
use crate::cuda::{Any, FiberPlan, Gpu, Module, args, module};

static KERNELS: Module = module!("channel_norm");

/// BatchNorm sums planes shorter than this down the batch instead, a slab of samples at a time.
const MIN_PLANE: usize = 128;
const SLAB: usize = 256;
const WARP: usize = 32;

/// The fibers of the first stage.
struct Partials {
    plan: FiberPlan,
    count: usize,
    /// The fields of `Sets`.
    sets: [usize; 6],
}

impl ChannelNorm {
    fn partials(&self, gpu: &Gpu, kernel: &'static str) -> Result<Partials> {
        let Fibers { outer: samples, len: channels, inner: plane } = self.extent();
        let group = match self.sets {
            Sets::Groups(groups) => channels / groups,
            Sets::Channels(_) => 0,
        };
        let (fibers, total_len, slabs, per_channel) = if group == 0 && plane < MIN_PLANE {
            let slabs = samples.div_ceil(SLAB);
            (
                Fibers { outer: slabs, len: samples.div_ceil(slabs), inner: channels * plane },
                samples,
                slabs,
                plane,
            )
        } else {
            let pieces = gpu.pieces_of_rows(samples * channels, plane);
            let rows = Fibers::rows(samples * channels * pieces, plane / pieces);
            (rows, self.x.elem_count(), samples, pieces)
        };
        let plan = gpu.fibers(KERNELS.kernel(kernel, self.x.dtype()), fibers)?.ending_at(total_len);
        Ok(Partials {
            plan,
            count: fibers.count(),
            sets: [channels, plane, group, self.set_size(), slabs, per_channel],
        })
    }

    fn parameter(&self, which: usize) -> Option<&Operand> {
        self.affine.as_ref().map(|affine| &affine[which])
    }
}

impl CudaKernel for ChannelNorm {
    /// Each set's standardizer.
    type Saved = CudaStorage;

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, CudaStorage)> {
        let (dtype, wide, Partials { plan, count, sets }) =
            (self.x.dtype(), compute_dtype(self.x.dtype()), self.partials(gpu, "channel_moments")?);
        let (mut y, mut standards) = (gpu.like(&self.x)?, gpu.buffer(wide, 4 * self.set_count())?);
        let updated = self.running().filter(|running| running.training);
        let mut next = updated
            .map(|running| {
                Ok::<_, candle_core::Error>([
                    gpu.like(&running.mean)?,
                    gpu.like(&running.variance)?,
                ])
            })
            .transpose()?;
        {
            let (x, weight, bias) = (
                gpu.input(&self.x)?,
                gpu.optional(self.parameter(0).and_then(Operand::values))?,
                gpu.optional(self.parameter(1).and_then(Operand::values))?,
            );
            let mut partials = gpu.buffer_if(self.frozen().is_none(), DType::F64, 3 * count)?;
            if let Some(partials) = &mut partials {
                gpu.over_fibers(plan, args![gpu; &x, partials])?;
            }
            let mean = gpu.optional(self.running().map(|running| running.mean.as_tensor()))?;
            let variance =
                gpu.optional(self.running().map(|running| running.variance.as_tensor()))?;
            let next =
                next.as_mut().map_or([None, None], |next| next.each_mut().map(Some)).map(Any);
            let momentum = updated.map_or(0.0, |running| running.momentum);
            let args = args![gpu; sets, partials.as_ref(), &mut standards, Any(mean.as_ref()), Any(variance.as_ref()), next, self.is_centred(), momentum, self.eps];
            gpu.over_span(
                KERNELS.kernel("merge_moments", wide),
                gpu.span(WARP * self.set_count(), 1),
                args,
            )?;
            let args = args![gpu; sets, &x, &standards, Any(weight.as_ref()), Any(bias.as_ref()), self.rectifies(), &mut y];
            gpu.over_elements(
                KERNELS.kernel("channel_norm_forward", dtype),
                self.x.elem_count(),
                args,
            )?;
        }
        if let Some((running, [mean, variance])) = updated.zip(next) {
            running.replace(Storage::Cuda(mean), Storage::Cuda(variance))?;
        }
        Ok((Storage::Cuda(y), standards))
    }

    fn backward(&self, gpu: &Gpu, standards: &CudaStorage, grad: &Tensor) -> Result<Storages> {
        let (dtype, wide, Partials { plan, count, sets }) = (
            self.x.dtype(),
            compute_dtype(self.x.dtype()),
            self.partials(gpu, "channel_gradient_sums")?,
        );
        let (x, dy, weight) = (
            gpu.input(&self.x)?,
            gpu.input(grad)?,
            gpu.optional(self.parameter(0).and_then(Operand::values))?,
        );
        let bias = gpu.optional(self.parameter(1).and_then(Operand::values))?;
        let layer = || args![gpu; sets, &x, &dy, standards, Any(weight.as_ref()), Any(bias.as_ref()), self.rectifies()];
        let [mut dx, mut dw, mut db] = [
            gpu.gradient_of(&self.x)?,
            gpu.gradient_of(self.parameter(0))?,
            gpu.gradient_of(self.parameter(1))?,
        ];
        let mut corrections =
            gpu.buffer_if(dx.is_some() && self.frozen().is_none(), wide, 2 * self.set_count())?;
        if corrections.is_some() || dw.is_some() || db.is_some() {
            let mut partials = gpu.buffer(wide, 2 * count)?;
            gpu.over_fibers(plan, layer().with(&mut partials))?;
            let warps =
                self.extent().len + if corrections.is_some() { self.set_count() } else { 0 };
            let args = args![gpu; sets, &partials, standards, Any(weight.as_ref()), Any(dw.as_mut()), Any(db.as_mut()), corrections.as_mut(), self.is_centred()];
            gpu.over_span(
                KERNELS.kernel("merge_gradient_sums", wide),
                gpu.span(WARP * warps, 1),
                args,
            )?;
        }
        if let Some(dx) = &mut dx {
            let args = layer().with(corrections.as_ref()).with(dx);
            gpu.over_elements(
                KERNELS.kernel("channel_norm_backward", dtype),
                self.x.elem_count(),
                args,
            )?;
        }
        Ok(cuda_gradients([dx, dw, db]))
    }
}
