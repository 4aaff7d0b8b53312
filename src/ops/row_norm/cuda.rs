use candle_core::{CudaStorage, Result, Storage, Tensor};

use super::RowNorm;
use crate::autograd::{CudaKernel, Operator, Storages, cuda_gradients};
use crate::base::compute_dtype;
use crate::cuda::{Gpu, Module, Parameter, args, module};

static KERNELS: Module = module!("row_norm");

impl CudaKernel for RowNorm {
    /// Each row's standardizer.
    type Saved = Option<CudaStorage>;

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, Self::Saved)> {
        let (rows, dtype) = (self.rows(), self.x.dtype());
        let (x, w, b) =
            (gpu.input(&self.x)?, gpu.input(&self.weight)?, gpu.optional(self.bias.as_deref())?);
        let (mut y, mut saved) = (
            gpu.like(&self.x)?,
            gpu.buffer_if(self.is_recorded(), compute_dtype(dtype), 4 * rows.outer)?,
        );
        let args = args![gpu; &x, Parameter(&w), Parameter(b.as_ref()), &mut y, saved.as_mut(), self.centred, self.eps];
        gpu.over_fibers(gpu.fibers(KERNELS.kernel("row_norm_forward", dtype), rows)?, args)?;
        Ok((Storage::Cuda(y), saved))
    }

    fn backward(&self, gpu: &Gpu, saved: &Self::Saved, grad: &Tensor) -> Result<Storages> {
        let (rows, dtype, wide) = (self.rows(), self.x.dtype(), compute_dtype(self.x.dtype()));
        let plan = gpu.fibers(KERNELS.kernel("row_norm_backward", dtype), rows)?;
        let plan = if self.trains_parameters() { plan.summing_columns(gpu) } else { plan };
        let (x, dy, w) = (gpu.input(&self.x)?, gpu.input(grad)?, gpu.input(&self.weight)?);
        let [mut dx, mut dw, mut db] = [
            gpu.gradient_of(&self.x)?,
            gpu.gradient_of(&self.weight)?,
            gpu.gradient_of(self.bias.as_ref())?,
        ];
        let partials =
            |wanted: &Option<_>| gpu.buffer_if(wanted.is_some(), wide, plan.blocks * rows.len);
        let [mut dw_partials, mut db_partials] = [partials(&dw)?, partials(&db)?];
        let args = args![gpu; &x, &dy, Parameter(&w), saved.as_ref(), dx.as_mut(), dw_partials.as_mut(), db_partials.as_mut(), self.centred];
        gpu.over_fibers(plan, args)?;
        for (partials, sums) in
            [dw_partials.zip(dw.as_mut()), db_partials.zip(db.as_mut())].into_iter().flatten()
        {
            gpu.sum_rows(&partials, [plan.blocks, rows.len], sums)?;
        }
        Ok(cuda_gradients([dx, dw, db]))
    }
}
