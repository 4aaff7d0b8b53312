//! Random tensors from the thread's stream. Each call takes one draw of it, unless the call fails.

mod indices;
mod uniform;

use std::f64::consts::TAU;

use candle_core::{DType, Device, Result, Shape, Tensor};
pub use indices::{multinomial, randperm};
use uniform::uniform;

use crate::base::random::with_next_draw;
use crate::base::{Check, compute_dtype, is_real, require};
use crate::fuse::Builtin;
use crate::primitives::converted;

/// Uniform values from 0 up to 1, as `torch.rand`, from the stream that [`manual_seed`](crate::manual_seed) seeds.
/// One seed gives the same values on every device.
pub fn rand(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    require_sound(Check("rand"), &shape, dtype)?;
    // A word has 32 bits, and an f64 takes 21 more from a second one.
    static FINER: Builtin<2> =
        Builtin::new(|[coarse, fine]| coarse + (fine * 2f64.powi(21)).floor() * 0.5f64.powi(53));
    let len = shape.elem_count();
    with_next_draw(device, |draw| match dtype {
        DType::F64 if len > 0 => {
            let both = uniform(draw, 2 * len, dtype, device)?;
            FINER
                .apply(Check("rand"), [&both.narrow(0, 0, len)?, &both.narrow(0, len, len)?], &[])?
                .reshape(shape)
        }
        _ => uniform(draw, len, dtype, device)?.reshape(shape),
    })
}

/// Standard normal values, as `torch.randn`, from the stream that [`manual_seed`](crate::manual_seed) seeds.
/// On another device, one seed gives the same values up to rounding.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_fused::{manual_seed, randn};
///
/// manual_seed(7);
/// let first = randn((2, 3), DType::F32, &Device::Cpu)?.to_vec2::<f32>()?;
/// manual_seed(7);
/// assert_eq!(randn((2, 3), DType::F32, &Device::Cpu)?.to_vec2::<f32>()?, first);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn randn(shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    normal(&shape.into(), dtype, device)
}

fn normal(shape: &Shape, dtype: DType, device: &Device) -> Result<Tensor> {
    // Box and Muller's transform.
    static NORMAL: Builtin<2> =
        Builtin::new(|[u, v]| (-2.0 * (1.0 - u).log()).sqrt() * (TAU * v).cos());
    let check = Check("randn");
    require_sound(check, shape, dtype)?;
    let len = shape.elem_count();
    with_next_draw(device, |draw| {
        if len == 0 {
            return Tensor::zeros(shape, dtype, device);
        }
        let both = uniform(draw, 2 * len, compute_dtype(dtype), device)?;
        let values =
            NORMAL.apply(check, [&both.narrow(0, 0, len)?, &both.narrow(0, len, len)?], &[])?;
        converted(&values, dtype)?.reshape(shape)
    })
}

fn require_sound(check: Check, shape: &Shape, dtype: DType) -> Result<()> {
    require!(check, is_real(dtype), "dtype is {}, expected f16, bf16, f32 or f64", dtype.as_str());
    check.size("the output", shape.dims())
}
