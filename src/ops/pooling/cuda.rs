use candle_core::{CudaStorage, DType, Result, Storage, Tensor};

use super::{Score, Selection};
use crate::autograd::{CudaKernel, Operator, Storages, cuda_gradients};
use crate::base::compute_dtype;
use crate::cuda::{Any, Args, Gpu, Module, args, module, pack_len};

static KERNELS: Module = module!("pooling");

/// As in runs.cuh.
const RUN_SHARE: usize = 4;

impl Selection {
    /// The fields of `Windows`, up to the winners.
    fn windows<'a>(&self, gpu: &'a Gpu) -> Args<'a> {
        args![gpu; self.rows.fields(), self.columns.fields(), self.sharing()]
    }
}

impl CudaKernel for Selection {
    /// The winners.
    type Saved = Option<CudaStorage>;

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, Self::Saved)> {
        let (dtype, len, x) =
            (self.x.dtype(), self.output_shape().elem_count(), gpu.input(&self.x)?);
        let (mut y, by_sum) = (gpu.buffer(dtype, len)?, self.score == Score::LowChannelSum);
        let winner_dtype = if self.has_byte_winners() { DType::U8 } else { DType::U32 };
        let mut winners =
            gpu.buffer_if(self.is_recorded() || by_sum, winner_dtype, len / self.sharing())?;
        if by_sum {
            let (wide, positions) = (compute_dtype(dtype), self.batch * self.input_plane());
            let (mut scores, span) = (
                gpu.buffer(wide, positions)?,
                gpu.span(positions, pack_len(dtype)).in_rows_of(self.input_plane()),
            );
            gpu.over_span(
                KERNELS.kernel("pool_channel_scores", dtype),
                span,
                args![gpu; &x, self.channels, self.input_plane(), &mut scores],
            )?;
            let args = self
                .windows(gpu)
                .with(Any(winners.as_mut()))
                .with(&scores)
                .with(false)
                .with(0.0)
                .with(None::<&CudaStorage>);
            gpu.over_span(
                KERNELS.kernel("pool_select", wide),
                gpu.span(len / self.channels, RUN_SHARE),
                args,
            )?;
            gpu.over_span(
                KERNELS.kernel("pool_gather", dtype),
                gpu.span(len, RUN_SHARE),
                self.windows(gpu).with(Any(winners.as_ref())).with(&x).with(&mut y),
            )?;
        } else {
            let target =
                if let Score::Closeness(target) = self.score { Some(target) } else { None };
            let args = self
                .windows(gpu)
                .with(Any(winners.as_mut()))
                .with(&x)
                .with(target.is_some())
                .with(target.unwrap_or(0.0))
                .with(&mut y);
            gpu.over_span(KERNELS.kernel("pool_select", dtype), gpu.span(len, RUN_SHARE), args)?;
        }
        Ok((Storage::Cuda(y), winners))
    }

    fn backward(&self, gpu: &Gpu, winners: &Self::Saved, grad: &Tensor) -> Result<Storages> {
        let (dy, mut dx) = (gpu.input(grad)?, gpu.gradient_of(&self.x)?);
        let args = self.windows(gpu).with(Any(winners.as_ref())).with(&dy).with(dx.as_mut());
        gpu.over_span(
            KERNELS.kernel("pool_backward", self.x.dtype()),
            gpu.span(self.x.elem_count(), RUN_SHARE),
            args,
        )?;
        Ok(cuda_gradients([dx]))
    }
}
