//! One draw of the random stream as uniform values, which are the same on every device.

use candle_core::{DType, Device, Result, Storage, Tensor};

use crate::base::random::RngState;
use crate::cpu::{JOB, Output, Real, pool};
use crate::primitives::untracked;

/// Value i is word i of the draw over 2³², cut off to the bits that `dtype` holds. So it is below 1.
pub(super) fn uniform(draw: RngState, len: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let bits = match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F32 => 24,
        _ => 32,
    };
    let storage = match device {
        _ if len == 0 => return Tensor::zeros(0, dtype, device),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => on_gpu(&crate::cuda::Gpu::new(device)?, draw, len, dtype, bits),
        _ if dtype == DType::F64 => on_cpu::<f64>(draw, len, dtype, bits),
        _ => on_cpu::<f32>(draw, len, dtype, bits),
    };
    untracked(storage?, len).to_device(device)
}

fn on_cpu<A: Real>(draw: RngState, len: usize, dtype: DType, bits: i32) -> Result<Storage> {
    let (mut output, step) = (Output::new(dtype, len)?, 0.5f64.powi(bits));
    pool::run(len, output.split::<A>(JOB), &|job, mut writer| {
        let (first, count) = (job * JOB, JOB.min(len - job * JOB));
        let four = |group: usize| {
            draw.words(group as u64).map(|word| A::from_f64(f64::from(word >> (32 - bits)) * step))
        };
        let groups: Vec<[A; 4]> = (first / 4..(first + count).div_ceil(4)).map(four).collect();
        writer.append(&groups.as_flattened()[..count]);
    });
    Ok(output.finish())
}

#[cfg(feature = "cuda")]
fn on_gpu(
    gpu: &crate::cuda::Gpu,
    draw: RngState,
    len: usize,
    dtype: DType,
    bits: i32,
) -> Result<Storage> {
    use crate::cuda::{Module, args, module};

    static KERNELS: Module = module!("noise");
    let (mut values, counter) =
        (gpu.buffer(dtype, len)?, [draw.seed, draw.draws].map(u64::cast_signed));
    let args = args![gpu; &mut values, counter, i64::from(32 - bits), 0.5f64.powi(bits)];
    gpu.over_elements(KERNELS.kernel("uniform", dtype), len, args)?;
    Ok(Storage::Cuda(values))
}
