//! Initial values from the thread's random stream, since Candle's CPU generator takes no seed.

use std::f64::consts::TAU;

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;

use crate::base::{Check, random, require};
use crate::cpu::allocate;

/// Values distributed as `init` says, from the stream's next draw. Normal ones lie within `cutoff` deviations.
pub(super) fn seeded(
    init: Init,
    cutoff: Option<f64>,
    shape: &Shape,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let (check, cutoff) = (Check("initialize"), cutoff.unwrap_or(f64::INFINITY));
    check.size("the tensor", shape.dims())?;
    require!(check, cutoff >= 0.1, "the cutoff is {cutoff}, expected at least 0.1");
    let (kind, offset, scale) = match init {
        Init::Const(value) => (NormalOrUniform::Uniform, value, 0.0),
        Init::Uniform { lo, up } => (NormalOrUniform::Uniform, lo, up - lo),
        Init::Randn { mean, stdev } => (NormalOrUniform::Normal, mean, stdev),
        Init::Kaiming { dist, fan, non_linearity } => {
            let deviation = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
            let bound = 3f64.sqrt() * deviation;
            match dist {
                NormalOrUniform::Normal => (dist, 0.0, deviation),
                NormalOrUniform::Uniform => (dist, -bound, 2.0 * bound),
            }
        }
    };
    let (draw, mut values) = (random::stream_for(device), allocate(shape.elem_count())?);
    let count = shape.elem_count() as u64;
    let standard = |mut position: u64| loop {
        let [u, v, ..] = draw.words(position).map(|word| (f64::from(word) + 0.5) / 2f64.powi(32));
        // Box and Muller's transform.
        let normal = (-2.0 * u.ln()).sqrt() * (TAU * v).cos();
        match kind {
            NormalOrUniform::Uniform => break u,
            NormalOrUniform::Normal if normal.abs() <= cutoff => break normal,
            NormalOrUniform::Normal => position += count,
        }
    };
    values.extend((0..count).map(|position| offset + scale * standard(position)));
    random::set_rng_state(draw.next());
    Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
}
