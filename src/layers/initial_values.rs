//! Initial values from the thread's random stream, since Candle's CPU generator takes no seed.

use std::f64::consts::TAU;

use candle_core::{DType, Device, Error, Result, Shape, Tensor, Var};
use candle_nn::init::NormalOrUniform::{self, Normal, Uniform};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};

use crate::base::{Check, is_real, random, require};
use crate::cpu::{JOB, allocate, pool};
use crate::primitives::{converted, to_host};

/// A key that no file has. The crate's own backends answer it with themselves, and note nothing.
pub(crate) const SOURCE_QUESTION: &str = "\0source";

/// The same builder, except that the variables which it creates in a `VarMap` take their initial values from the stream that
/// [`manual_seed`](crate::manual_seed) seeds.
///
/// The crate's layers do this by themselves. Use it for the parameters that you make with `get_with_hints`. Until
/// the thread's stream has been seeded or used, it changes nothing.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_fused::{Init, VarBuilder, VarMap, manual_seed, seeded};
///
/// let positions = || {
///     manual_seed(7);
///     let vb = seeded(VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu));
///     vb.get_with_hints(16, "positions", Init::Randn { mean: 0.0, stdev: 0.02 })?.to_vec1::<f32>()
/// };
/// assert_eq!(positions()?, positions()?);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn seeded(vb: VarBuilder) -> VarBuilder {
    let (dtype, device) = (vb.dtype(), vb.device().clone());
    let prefix = vb.prefix();
    let builder = VarBuilder::from_backend(Box::new(Seeding(vb.root())), dtype, device);
    if prefix.is_empty() { builder } else { builder.pp(prefix) }
}

/// A `VarMap` takes no values, only an `Init` for Candle's generator. So this replaces what that has drawn.
struct Seeding<'a>(VarBuilder<'a>);

impl SimpleBackend for Seeding<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let may_be_drawn = random::started_stream().is_some() && !self.0.contains_tensor(name);
        let tensor = self
            .0
            .clone()
            .set_device(device.clone())
            .get_with_hints_dtype(&shape, name, init, dtype)?;
        if may_be_drawn
            && tensor.is_variable()
            && Distribution::of(init, &shape).may_have_given(&tensor)?
            && is_over_a_var_map(&self.0)
        {
            Var::from_tensor(&tensor)?.set(&drawn(
                init,
                None,
                &shape,
                tensor.dtype(),
                tensor.device(),
            )?)?;
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        self.0.clone().set_device(device.clone()).get_unchecked_dtype(name, dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}

/// Candle hides a builder's backend, but a `VarMap` has an answer of its own to a request without a shape. Any other
/// backend has chosen its values: it has loaded them, or it is `Weights`, which draws from the stream itself.
fn is_over_a_var_map(vb: &VarBuilder) -> bool {
    fn refusal(vb: &VarBuilder) -> Option<String> {
        match vb.get_unchecked(SOURCE_QUESTION).err()? {
            Error::WithBacktrace { inner, .. } => Some(inner.to_string()),
            error => Some(error.to_string()),
        }
    }
    refusal(vb) == refusal(&VarBuilder::from_varmap(&VarMap::new(), vb.dtype(), vb.device()))
}

/// `offset + scale · x`, where x is standard normal, or uniform between 0 and 1.
#[derive(Clone, Copy)]
struct Distribution {
    kind: NormalOrUniform,
    offset: f64,
    scale: f64,
}

impl Distribution {
    fn of(init: Init, shape: &Shape) -> Self {
        let (kind, offset, scale) = match init {
            Init::Const(value) => (Uniform, value, 0.0),
            Init::Uniform { lo, up } => (Uniform, lo, up - lo),
            Init::Randn { mean, stdev } => (Normal, mean, stdev),
            Init::Kaiming { dist, fan, non_linearity } => {
                let deviation = non_linearity.gain() / (fan.for_shape(shape) as f64).sqrt();
                let bound = 3f64.sqrt() * deviation;
                match dist {
                    Normal => (dist, 0.0, deviation),
                    Uniform => (dist, -bound, 2.0 * bound),
                }
            }
        };
        Self { kind, offset, scale }
    }

    /// Whether this is random, and `tensor` may well be a sample of it. A backend that wraps a `VarMap` may have
    /// changed the `Init`, and that must stand. The chance of a wrong no is below 1e-7.
    fn may_have_given(self, tensor: &Tensor) -> Result<bool> {
        const MOST_SAMPLES: usize = 1 << 14;
        let (mean, deviation) = match self.kind {
            Normal => (self.offset, self.scale.abs()),
            Uniform => (self.offset + self.scale / 2.0, self.scale.abs() / 12f64.sqrt()),
        };
        let count = tensor.elem_count().min(MOST_SAMPLES);
        if deviation == 0.0 || count == 0 || !is_real(tensor.dtype()) {
            return Ok(false);
        }
        let samples = to_host(&tensor.detach().flatten_all()?.narrow(0, 0, count)?)?;
        let spread =
            (samples.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count as f64).sqrt();
        let rounding = match tensor.dtype() {
            DType::F16 | DType::BF16 => 0.01 * (mean.abs() + deviation) + 1e-7,
            _ => 1e-6 * (mean.abs() + deviation),
        };
        let is_constant = samples.iter().all(|&x| x == samples[0]) && count >= 4;
        let allowed = deviation * 6.5 / (count as f64).sqrt() + rounding;
        Ok((spread - deviation).abs() <= allowed && !(is_constant && deviation > 10.0 * rounding))
    }
}

/// Values distributed as `init` says, from the stream's next draw. Normal ones lie within `cutoff` deviations.
pub(crate) fn drawn(
    init: Init,
    cutoff: Option<f64>,
    shape: &Shape,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let (check, cutoff) = (Check("initialize"), cutoff.unwrap_or(f64::INFINITY));
    check.size("the tensor", shape.dims())?;
    require!(check, cutoff >= 0.1, "the cutoff is {cutoff}, expected at least 0.1");
    let (Distribution { kind, offset, scale }, count) =
        (Distribution::of(init, shape), shape.elem_count());
    random::with_next_draw(device, |draw| {
        let standard = |mut position: usize| loop {
            let [u, v, ..] =
                draw.words(position as u64).map(|word| (f64::from(word) + 0.5) / 2f64.powi(32));
            if matches!(kind, Uniform) {
                break u;
            }
            // Box and Muller's transform.
            let normal = (-2.0 * u.ln()).sqrt() * (TAU * v).cos();
            if normal.abs() <= cutoff {
                break normal;
            }
            position += count;
        };
        let mut values = allocate(count)?;
        values.resize(count, 0.0);
        pool::run(count, values.chunks_mut(JOB).collect(), &|job, values: &mut [f64]| {
            for (position, value) in (job * JOB..).zip(values) {
                *value = offset + scale * standard(position);
            }
        });
        converted(&Tensor::from_vec(values, shape, &Device::Cpu)?, dtype)?.to_device(device)
    })
}
