use candle_core::{CudaDevice, DType, Result, Storage, Tensor};

use super::Addition;
use crate::cuda::{Any, Batch, Gpu, InPlace, Module, args, chunk_count, module};
use crate::primitives::untracked;

static KERNELS: Module = module!("gradients");

pub(super) fn square_sum(
    device: &CudaDevice,
    gradients: &[&Tensor],
    faults: Option<&Tensor>,
) -> Result<Tensor> {
    let gpu = &Gpu::new(device)?;
    let inputs = gradients.iter().map(|x| gpu.input(x)).collect::<Result<Vec<_>>>()?;
    let chunks: usize = gradients.iter().map(|x| chunk_count(x.elem_count())).sum();
    let (parts, mut total) = (gpu.buffer(DType::F64, chunks)?, gpu.buffer(DType::F64, 1)?);
    let (mut batch, mut first) = (Batch::default(), 0);
    for (x, input) in gradients.iter().zip(&inputs) {
        let args = args![gpu; input, Any((&parts, first))];
        batch.push(KERNELS.kernel("sum_squares", x.dtype()), x.elem_count(), args)?;
        first += chunk_count(x.elem_count());
    }
    gpu.over_batch(batch)?;
    let faults = gpu.optional(faults)?;
    let args = args![gpu; &parts, chunks, faults.as_ref(), &mut total];
    gpu.over_span(KERNELS.kernel("sum_in_any_order", DType::F64), gpu.span(1, 1), args)?;
    Ok(untracked(Storage::Cuda(total), ()))
}

pub(super) fn scale(device: &CudaDevice, gradients: Vec<&mut Tensor>, factor: f64) -> Result<()> {
    let gpu = &Gpu::new(device)?;
    let inputs = gradients.iter().map(|x| gpu.input(x)).collect::<Result<Vec<_>>>()?;
    let mut outputs = gradients.iter().map(|x| gpu.like(x)).collect::<Result<Vec<_>>>()?;
    let mut batch = Batch::default();
    for ((x, input), output) in gradients.iter().zip(&inputs).zip(&mut outputs) {
        let args = args![gpu; input, factor, output];
        batch.push(KERNELS.kernel("scaled_copy", x.dtype()), x.elem_count(), args)?;
    }
    gpu.over_batch(batch)?;
    drop(inputs);
    for (x, output) in gradients.into_iter().zip(outputs) {
        *x = untracked(Storage::Cuda(output), x.shape());
    }
    Ok(())
}

pub(super) fn accumulate(device: &CudaDevice, additions: &[&Addition], factor: f64) -> Result<()> {
    let gpu = &Gpu::new(device)?;
    let inputs = additions
        .iter()
        .map(|add| Ok((gpu.optional(add.gradient.as_ref())?, gpu.input(&add.total)?)));
    let (inputs, mut batch) = (inputs.collect::<Result<Vec<_>>>()?, Batch::default());
    for (addition, (addend, total)) in additions.iter().zip(&inputs) {
        let gradient = addition.gradient.as_ref().unwrap_or(&addition.total);
        let args = args![gpu; addend.as_ref(), factor, InPlace(total)];
        batch.push(KERNELS.kernel("accumulate", gradient.dtype()), gradient.elem_count(), args)?;
    }
    gpu.over_batch(batch)
}
