//! Initial values from the thread's random stream, since Candle's CPU generator takes no seed.

use std::f64::consts::TAU;

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;

use crate::base::{Check, random};
use crate::cpu::allocate;

/// Values distributed as `init` says, from the stream's next draw.
pub(super) fn seeded(init: Init, shape: &Shape, dtype: DType, device: &Device) -> Result<Tensor> {
    Check("initialize").size("the tensor", shape.dims())?;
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
    values.extend((0..shape.elem_count() as u64).map(|position| {
        let [u, v, ..] = draw.words(position).map(|word| (f64::from(word) + 0.5) / 2f64.powi(32));
        let standard = match kind {
            NormalOrUniform::Uniform => u,
            // Box and Muller's transform.
            NormalOrUniform::Normal => (-2.0 * u.ln()).sqrt() * (TAU * v).cos(),
        };
        offset + scale * standard
    }));
    random::set_rng_state(draw.next());
    Tensor::from_vec(values, shape, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)
}
