//! Evaluates the function under test: its backward, and its slopes along chosen directions.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use half::{bf16, f16};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::CHECK;
use crate::base::require;
use crate::primitives::to_host;

fn from_host(values: &[f64], like: &Tensor) -> Result<Tensor> {
    Tensor::from_slice(values, like.shape(), &Device::Cpu)?
        .to_dtype(like.dtype())?
        .to_device(like.device())
}

fn rounded(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::from_f64(value).into(),
        DType::BF16 => bf16::from_f64(value).into(),
        DType::F32 => (value as f32).into(),
        _ => value,
    }
}

fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::EPSILON.into(),
        DType::BF16 => bf16::EPSILON.into(),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}

pub(super) struct Random(StdRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    /// Either sign, and never so small that it would hide an element.
    pub fn signed(&mut self) -> f64 {
        self.0.random_range(0.5..1.5) * if self.0.random() { 1.0 } else { -1.0 }
    }

    pub fn upstream(&mut self, y: &Tensor) -> Result<Vec<f64>> {
        Ok((0..y.elem_count()).map(|_| rounded(self.signed(), y.dtype())).collect())
    }
}

/// Puts a variable's values back when dropped, so also after an error or a panic.
pub(super) struct Restore {
    var: Var,
    original: Tensor,
}

impl Restore {
    pub fn new(var: &Var) -> Result<Self> {
        Ok(Self { var: var.clone(), original: var.detach().copy()? })
    }

    pub fn now(&self) -> Result<()> {
        if self.var.elem_count() == 0 { Ok(()) } else { self.var.set(&self.original) }
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        // This fails only if the device has, and the check has then failed with that error.
        let _ = self.now();
    }
}

/// The scalar Σ upstream · f().
pub(super) struct Probe<'a> {
    f: &'a dyn Fn() -> Result<Tensor>,
    upstream: Vec<f64>,
    /// The output with no input moved.
    base: Vec<f64>,
    output_epsilon: f64,
}

impl<'a> Probe<'a> {
    pub fn new(
        f: &'a dyn Fn() -> Result<Tensor>,
        upstream: impl FnOnce(&Tensor) -> Result<Vec<f64>>,
    ) -> Result<Self> {
        let y = f()?;
        CHECK.float("the output of f", &y)?;
        let (base, output_epsilon) = (to_host(&y)?, epsilon(y.dtype()));
        // Sums by atomics may differ in their last bits; dropout differs by far more.
        let finite = base.iter().filter(|y| y.is_finite());
        let allowed = 16.0 * output_epsilon * finite.fold(0.0, |most, y| y.abs().max(most));
        let differs = base
            .iter()
            .zip(to_host(&f()?)?)
            .any(|(first, second)| (first - second).abs() > allowed);
        require!(
            CHECK,
            !differs,
            "f gave two results for the same input, expected a deterministic function; turn dropout off"
        );
        Ok(Self { f, upstream: upstream(&y)?, base, output_epsilon })
    }

    /// The gradients by backpropagation, or `None` if Candle gave up on a cut graph.
    pub fn backprop(&self, is_stock: bool) -> Result<Option<GradStore>> {
        let y = (self.f)()?;
        if y.elem_count() == 0 {
            return Ok(None);
        }
        let objective = (&y * from_host(&self.upstream, &y)?)?;
        if !is_stock {
            return crate::autograd::backward(&objective).map(Some);
        }
        // Candle panics when a backward returns `None` for an intermediate.
        match catch_unwind(AssertUnwindSafe(|| objective.backward())) {
            Ok(gradients) => gradients.map(Some),
            Err(panic)
                if panic
                    .downcast_ref::<String>()
                    .is_some_and(|text| text.contains("grad not populated")) =>
            {
                Ok(None)
            }
            Err(panic) => resume_unwind(panic),
        }
    }

    pub fn input(&'a self, var: &Var) -> Result<Movable<'a>> {
        Ok(Movable { probe: self, values: to_host(var)?, restore: Restore::new(var)? })
    }
}

/// One input of a probe, which can be moved.
pub(super) struct Movable<'a> {
    probe: &'a Probe<'a>,
    values: Vec<f64>,
    restore: Restore,
}

/// The probe's slopes along a direction.
pub(super) struct Slopes {
    pub central: f64,
    /// The forward slope less the backward one.
    pub bend: f64,
    /// How far the rounding of the output may have moved `central`.
    pub noise: f64,
    /// The direction's components as the dtype could hold them.
    pub taken: Vec<f64>,
}

impl Movable<'_> {
    pub fn var(&self) -> &Var {
        &self.restore.var
    }

    /// Moves by ±`step` times `direction`, which lists indices with their components.
    pub fn along(&mut self, direction: &[(usize, f64)], step: f64) -> Result<Slopes> {
        let (up, above) = self.moved(direction, step)?;
        let (down, below) = self.moved(direction, -step)?;
        let Probe { upstream, base, output_epsilon, .. } = self.probe;
        // An output that stays infinite, like a masked log-probability, has not changed.
        let change = |to: f64, from: f64| if to == from { 0.0 } else { to - from };
        let (mut rise, mut fall, mut squares) = (0.0, 0.0, 0.0);
        for (((above, below), base), weight) in above.into_iter().zip(below).zip(base).zip(upstream)
        {
            if *weight != 0.0 && (above != *base || below != *base) {
                rise += weight * change(above, *base);
                fall += weight * change(*base, below);
                squares += (weight * base).powi(2);
            }
        }
        let noise = output_epsilon * f64::sqrt(squares) / step;
        let (mut ahead, mut behind) = (step, step);
        if let [(_, component)] = direction
            && up[0] > 0.0
            && down[0] < 0.0
        {
            (ahead, behind) = (up[0] / component, -down[0] / component);
        }
        let taken = up.iter().zip(down).map(|(up, down)| (up - down) / (ahead + behind)).collect();
        Ok(Slopes {
            central: (rise + fall) / (ahead + behind),
            bend: rise / ahead - fall / behind,
            noise,
            taken,
        })
    }

    /// How far each listed element moved, and the output there.
    fn moved(&mut self, direction: &[(usize, f64)], step: f64) -> Result<(Vec<f64>, Vec<f64>)> {
        let mut values = self.values.clone();
        let distances = direction.iter().map(|&(index, component)| {
            values[index] = rounded(values[index] + step * component, self.var().dtype());
            if values[index].is_finite() { values[index] - self.values[index] } else { 0.0 }
        });
        let distances = distances.collect();
        self.var().set(&from_host(&values, self.var())?)?;
        let output = to_host(&(self.probe.f)()?)?;
        require!(
            CHECK,
            output.len() == self.probe.base.len(),
            "the output of f changed its size when an input moved, expected a fixed shape"
        );
        Ok((distances, output))
    }
}
