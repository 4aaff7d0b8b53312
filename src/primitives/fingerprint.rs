//! One number that tells whether a tensor's bits have changed.

use candle_core::{DType, Device, Result, Tensor};

use super::untracked;
use crate::cpu::{Input, Real, Walk, storage_from, vectorized};

#[cfg(feature = "cuda")]
static KERNELS: crate::cuda::Module = crate::cuda::module!("fingerprint");

/// The sum of a 32-bit hash of each element's bits and position, as an f64 scalar. It stays on a
/// CUDA device, so that nothing waits for it.
pub(crate) fn fingerprint(tensor: &Tensor) -> Result<Tensor> {
    let total = match tensor.device() {
        _ if tensor.elem_count() == 0 => 0.0,
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => return on_gpu(&crate::cuda::Gpu::new(device)?, tensor),
        _ if tensor.dtype() == DType::F64 => on_cpu::<f64>(&tensor.to_device(&Device::Cpu)?)?,
        _ => on_cpu::<f32>(&tensor.to_device(&Device::Cpu)?)?,
    };
    Ok(untracked(storage_from(DType::F64, [total]), ()))
}

/// Fails with `error` unless two fingerprints are equal. On a GPU this is one of the [`checks`](super::checks).
pub(crate) fn require_same(pair: [Tensor; 2], error: fn() -> Result<()>) -> Result<()> {
    let [a, b] = pair.clone();
    let compare =
        move || if a.to_scalar::<f64>()? == b.to_scalar::<f64>()? { Ok(()) } else { error() };
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = pair[0].device()
        && pair[1].device().same_device(pair[0].device())
    {
        use crate::cuda::{Gpu, InPlace, args};
        let launch = |faults: &Tensor| {
            let gpu = &Gpu::new(device)?;
            let [a, b, faults] = [gpu.input(&pair[0])?, gpu.input(&pair[1])?, gpu.input(faults)?];
            let args = args![gpu; &a, &b, InPlace(&faults)];
            gpu.over_span(KERNELS.kernel("count_difference", DType::F64), gpu.span(1, 1), args)
        };
        return super::checks::on_gpu(pair[0].device(), launch, compare);
    }
    compare()
}

/// One to one in `bits`. fingerprint.cu has the same.
#[inline(always)]
fn mix(bits: u32, salt: u32) -> u32 {
    let spread = (bits ^ salt.wrapping_mul(0x9e37_79b9)).wrapping_mul(0x85eb_ca6b);
    (spread ^ spread >> 15).wrapping_mul(0xc2b2_ae35)
}

fn on_cpu<A: Real>(tensor: &Tensor) -> Result<f64> {
    let walk = Walk::elements(tensor.elem_count());
    let jobs = walk.run::<A, u64, 1, 0>([&Input::new(tensor)?], [], |block, [], total| {
        let mut sum = 0;
        vectorized!(|_simd| for (at, &value) in block.inputs[0].iter().enumerate() {
            let position = (block.first + at) as u32;
            let hash = if A::IS_DOUBLE {
                let bits = value.to_f64().to_bits();
                mix(bits as u32, mix((bits >> 32) as u32, position))
            } else {
                mix(value.to_f32().to_bits(), position)
            };
            sum += u64::from(hash);
        });
        *total += sum;
    });
    // An f64 holds 53 bits, and the lowest ones matter as much as any.
    Ok((jobs.into_iter().fold(0, u64::wrapping_add) % (1 << 53)) as f64)
}

#[cfg(feature = "cuda")]
fn on_gpu(gpu: &crate::cuda::Gpu, tensor: &Tensor) -> Result<Tensor> {
    use crate::cuda::{args, pack_len};

    let (kernel, input) = (KERNELS.kernel("sum_hashes", tensor.dtype()), gpu.input(tensor)?);
    let span = gpu.span(tensor.elem_count(), pack_len(tensor.dtype())).summing(gpu, kernel)?;
    let mut totals = gpu.block_totals(span.blocks)?;
    gpu.over_span(kernel, span, args![gpu; &input, &mut totals])?;
    let [total, _] = gpu.finish_totals(&totals, span.blocks, Some(1.0), DType::F64)?;
    Ok(untracked(candle_core::Storage::Cuda(total), ()))
}
