use candle_core::{CudaStorage, DType, Result, Storage, Tensor};

use super::{Mix, Resample};
use crate::autograd::{CudaKernel, Storages, cuda_gradients};
use crate::cpu::allocate;
use crate::cuda::{Gpu, Module, args, module};

static KERNELS: Module = module!("resample");

impl CudaKernel for Resample {
    type Saved = ();

    fn forward(&self, gpu: &Gpu) -> Result<(Storage, ())> {
        let size = self.scales.map(|scale| scale.inputs);
        Ok((Storage::Cuda(mixed(gpu, &self.x, size, &self.mixes()?)?), ()))
    }

    fn backward(&self, gpu: &Gpu, _: &(), grad: &Tensor) -> Result<Storages> {
        let size = self.scales.map(|scale| scale.outputs);
        Ok(cuda_gradients([Some(mixed(gpu, grad, size, &self.transposed_mixes()?)?)]))
    }
}

/// The planes of `source`, which are of this size, mixed along both axes.
fn mixed(gpu: &Gpu, source: &Tensor, size: [usize; 2], mixes: &[Mix; 2]) -> Result<CudaStorage> {
    let (dtype, outputs) = (source.dtype(), mixes.each_ref().map(Mix::outputs));
    let len = source.elem_count() / (size[0] * size[1]) * outputs[0] * outputs[1];
    let (mut target, table) = (gpu.buffer(dtype, len)?, gpu.upload(&table(mixes, dtype)?)?);
    let source = gpu.input(source)?;
    let steps = mixes.each_ref().map(|mix| [mix.step, mix.weight_step]);
    let args = args![gpu; size, outputs, steps, &table, &source, &mut target];
    gpu.over_span(KERNELS.kernel("resample", dtype), gpu.span(len, 1), args)?;
    Ok(target)
}

/// Both mixes in one upload, as resample.cu reads them.
fn table(mixes: &[Mix; 2], dtype: DType) -> Result<Vec<i64>> {
    let mut weights_start = 3 * (mixes[0].outputs() + mixes[1].outputs());
    let mut table = allocate(weights_start + mixes[0].weights.len() + mixes[1].weights.len())?;
    for mix in mixes {
        for sum in &mix.sums {
            let fields = [sum.first, sum.count, weights_start + sum.first_weight];
            table.extend(fields.map(|field| field as i64));
        }
        weights_start += mix.weights.len();
    }
    let bits = |&weight: &f64| match dtype {
        DType::F64 => weight.to_bits().cast_signed(),
        _ => (weight as f32).to_bits().into(),
    };
    table.extend(mixes.iter().flat_map(|mix| &mix.weights).map(bits));
    Ok(table)
}
