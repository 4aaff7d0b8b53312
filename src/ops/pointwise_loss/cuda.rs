use candle_core::{Result, Storage, Tensor};

use super::{Formula, PointwiseLoss, Reduction};
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::base::Fibers;
use crate::cuda::{Any, Args, Gpu, Input, Module, args, module, pack_len};

static KERNELS: Module = module!("pointwise_loss");

impl PointwiseLoss {
    fn operands(&self, gpu: &Gpu) -> Result<[Option<Input<'_>>; 3]> {
        Ok([
            Some(gpu.input(&self.prediction)?),
            Some(gpu.input(&self.target)?),
            gpu.optional(self.pos_weight.as_ref())?,
        ])
    }

    /// The fields of `Operands`.
    fn args<'a>(&self, gpu: &'a Gpu, [p, t, weights]: &'a [Option<Input>; 3]) -> Args<'a> {
        // The places in the kernel's enum.
        let code: usize = match self.formula {
            Formula::SquaredError => 0,
            Formula::Binary => 1,
            Formula::Categorical => 2,
            Formula::Logits => 3,
            Formula::Huber { .. } => 4,
        };
        args![gpu; code, self.formula.setting(), p.as_ref(), t.as_ref(), Any(weights.as_ref()), self.pos_weight.as_ref().map_or(1, Tensor::elem_count)]
    }
}

impl CudaKernel for PointwiseLoss {
    type Saved = ();

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, ())> {
        let (dtype, operands) = (self.prediction.dtype(), self.operands(gpu)?);
        let (kernel, span) = (
            KERNELS.kernel("pointwise_loss_forward", dtype),
            gpu.span(self.prediction.elem_count(), pack_len(dtype)),
        );
        if self.reduction != Reduction::None {
            let span = span.summing(gpu, kernel)?;
            let mut totals = gpu.block_totals(span.blocks)?;
            gpu.over_span(kernel, span, self.args(gpu, &operands).with([None, Some(&mut totals)]))?;
            let [loss, _] = gpu.finish_totals(&totals, span.blocks, Some(self.scale()), dtype)?;
            return Ok((Storage::Cuda(loss), ()));
        }
        let mut losses = gpu.buffer(dtype, self.term_count())?;
        if self.row_len() == 1 {
            gpu.over_span(kernel, span, self.args(gpu, &operands).with([Some(&mut losses), None]))?;
        } else {
            let plan = gpu.fibers(
                KERNELS.kernel("categorical_loss_rows", dtype),
                Fibers::rows(self.term_count(), self.row_len()),
            )?;
            let args = args![gpu; operands[0].as_ref(), operands[1].as_ref(), &mut losses];
            gpu.over_fibers(plan, args)?;
        }
        Ok((Storage::Cuda(losses), ()))
    }

    fn backward(&self, gpu: &Gpu, _: &(), grad: &Tensor) -> Result<Storages> {
        let (dtype, operands, upstream) =
            (self.prediction.dtype(), self.operands(gpu)?, gpu.input(grad)?);
        let [mut dp, mut dt] = [gpu.gradient_of(&self.prediction)?, gpu.gradient_of(&self.target)?];
        let row_len = if self.reduction == Reduction::None { self.row_len() } else { 0 };
        let span = gpu
            .span(self.prediction.elem_count(), pack_len(dtype))
            .in_rows_of(if row_len > 1 { row_len } else { 0 });
        let args = self
            .args(gpu, &operands)
            .with(&upstream)
            .with(row_len)
            .with(self.scale())
            .with([dp.as_mut(), dt.as_mut()]);
        gpu.over_span(KERNELS.kernel("pointwise_loss_backward", dtype), span, args)?;
        Ok(cuda_gradients([dp, dt]))
    }
}
