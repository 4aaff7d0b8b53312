use candle_core::{CudaStorage, DType, Result, Storage, Tensor};

use super::{Mix, Resample};
use crate::cuda::{Gpu, Module, args, module};
use crate::op::{CudaKernel, Storages, cuda_gradients};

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
    let (mut target, table) = (gpu.buffer(dtype, len)?, gpu.upload(&table(mixes, dtype))?);
    let source = gpu.input(source)?;
    let args = args![gpu; size, outputs, &table, &source, &mut target];
    gpu.over_span(KERNELS.kernel("resample", dtype), gpu.span(len, 1), args)?;
    Ok(target)
}

/// Both mixes in one upload, as resample.cu reads them.
fn table(mixes: &[Mix; 2], dtype: DType) -> Vec<i64> {
    let (mut table, mut first) = (Vec::new(), mixes[0].starts.len() + mixes[1].starts.len());
    for mix in mixes {
        table.extend(mix.starts.iter().map(|start| (first + 2 * start) as i64));
        first += 2 * mix.terms.len();
    }
    for &(input, weight) in mixes.iter().flat_map(|mix| &mix.terms) {
        let bits = match dtype {
            DType::F64 => weight.to_bits().cast_signed(),
            _ => (weight as f32).to_bits().into(),
        };
        table.extend([input as i64, bits]);
    }
    table
}
