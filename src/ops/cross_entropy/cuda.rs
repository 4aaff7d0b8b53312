use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::{CrossEntropy, Reduction, Target};
use crate::autograd::{CudaKernel, Operator, Storages, cuda_gradients};
use crate::base::{Operand, compute_dtype};
use crate::cuda::{Any, Args, Gpu, Input, Module, Parameter, args, module};

static KERNELS: Module = module!("cross_entropy");

pub(crate) struct Saved {
    classes: Option<CudaStorage>,
    /// In the compute type.
    weights: Option<Tensor>,
    rows: Option<CudaStorage>,
    /// The factor of the reduction, if there is one.
    scale: Option<CudaStorage>,
}

impl CrossEntropy {
    fn operands<'a>(
        &'a self,
        gpu: &Gpu,
        weights: Option<&'a Tensor>,
    ) -> Result<[Option<Input<'a>>; 3]> {
        Ok([
            Some(gpu.input(&self.logits)?),
            gpu.optional(self.target.soft().and_then(Operand::values))?,
            gpu.optional(weights)?,
        ])
    }

    /// The fields that both kernels start with.
    fn args<'a>(
        &self,
        gpu: &'a Gpu,
        [x, soft, weights]: &'a [Option<Input>; 3],
        classes: Option<&'a CudaStorage>,
    ) -> Args<'a> {
        let (sharp, uniform) = self.smoothing();
        args![gpu; x.as_ref(), classes, soft.as_ref(), Parameter(weights.as_ref()), sharp, uniform]
    }
}

impl CudaKernel for CrossEntropy {
    type Saved = Saved;

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, Saved)> {
        let (fibers, dtype, reduction) =
            (self.fibers(), self.logits.dtype(), self.options.reduction);
        let classes = match &self.target {
            Target::Classes(classes) => Some(classes.resolve_on_gpu(gpu)?),
            Target::Soft(_) => None,
        };
        let weights = self
            .options
            .weight
            .as_ref()
            .map(|weight| weight.to_dtype(compute_dtype(dtype)))
            .transpose()?;
        let mut rows =
            gpu.buffer_if(self.is_recorded(), compute_dtype(dtype), 4 * fibers.count())?;
        let (plan, reduces, operands) = (
            gpu.fibers(KERNELS.kernel("cross_entropy_forward", dtype), fibers)?,
            reduction != Reduction::None,
            self.operands(gpu, weights.as_ref())?,
        );
        let mut results = if reduces {
            gpu.block_totals(plan.blocks)?
        } else {
            gpu.buffer(dtype, fibers.count())?
        };
        let outputs = if reduces { [None, Some(&mut results)] } else { [Some(&mut results), None] };
        let args = self.args(gpu, &operands, classes.as_ref()).with(rows.as_mut()).with(outputs);
        gpu.over_fibers(plan, args)?;
        drop(operands);
        if !reduces {
            return Ok((Storage::Cuda(results), Saved { classes, weights, rows, scale: None }));
        }
        let factor = (reduction == Reduction::Sum || classes.is_none())
            .then(|| reduction.scale(fibers.count() as f64));
        let [loss, scale] = gpu.finish_totals(&results, plan.blocks, factor, dtype)?;
        Ok((Storage::Cuda(loss), Saved { classes, weights, rows, scale: Some(scale) }))
    }

    fn backward(&self, gpu: &Gpu, saved: &Saved, grad: &Tensor) -> Result<Storages> {
        let (dtype, operands, upstream) =
            (self.logits.dtype(), self.operands(gpu, saved.weights.as_ref())?, gpu.input(grad)?);
        let [mut dx, mut dt] =
            [gpu.gradient_of(&self.logits)?, gpu.gradient_of(self.target.soft())?];
        let args = self
            .args(gpu, &operands, saved.classes.as_ref())
            .with(saved.rows.as_ref())
            .with(Any(&upstream));
        let args = args.with(saved.scale.as_ref()).with([dx.as_mut(), dt.as_mut()]);
        gpu.over_fibers(
            gpu.fibers(KERNELS.kernel("cross_entropy_backward", dtype), self.fibers())?,
            args,
        )?;
        Ok(cuda_gradients([dx, dt]))
    }
}
