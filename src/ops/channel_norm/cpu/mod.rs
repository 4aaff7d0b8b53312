//! What the two CPU forms share: the coefficients of each pass, and the running statistics.

mod by_row;
mod by_set;

use candle_core::{Result, Storage, Var};

use super::{ChannelNorm, Running, Sets};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::cpu::{Input, Output, Real, gradient_from, storage_from, values, with_stored};
use crate::ops::moments::{Moments, Standardizer};

/// Planes shorter than this are too short to stream from memory, so BatchNorm goes by whole samples.
pub(super) const MIN_PLANE: usize = 128;

/// One call's inputs, ready for the kernels.
struct Call<'a> {
    op: &'a ChannelNorm,
    x: Input<'a>,
    weight: Vec<f64>,
    /// Empty in backward, unless a ReLU is fused.
    bias: Vec<f64>,
    /// The running statistics, if they stand in for those of the input.
    frozen: Option<Vec<Moments>>,
}

/// Σ dy and Σ dy (x - mean) over some values of one channel.
#[derive(Clone, Copy, Default)]
struct Sums {
    dy: f64,
    dy_centred: f64,
}

impl Sums {
    fn add(&mut self, other: Self, weight: f64) {
        self.dy += other.dy * weight;
        self.dy_centred += other.dy_centred * weight;
    }
}

impl<'a> Call<'a> {
    fn new(op: &'a ChannelNorm) -> Result<Self> {
        let channels = op.extent().len;
        let (weight, bias) = match &op.affine {
            Some([weight, bias]) => {
                (values(weight)?, bias.values().map_or(Ok(Vec::new()), values)?)
            }
            None => (vec![1.0; channels], vec![0.0; channels]),
        };
        let frozen = op.frozen().map(|running| -> Result<_> {
            let pairs = values::<f64>(&running.mean)?.into_iter().zip(values(&running.variance)?);
            Ok(pairs.map(|(mean, squares)| Moments { count: 1.0, mean, squares }).collect())
        });
        Ok(Self { op, x: Input::new(&op.x)?, weight, bias, frozen: frozen.transpose()? })
    }

    fn goes_by_row(&self) -> bool {
        matches!(self.op.sets, Sets::Channels(_)) && self.op.extent().inner < MIN_PLANE
    }

    fn adjusted(&self, measured: Moments) -> Moments {
        if self.op.is_centred() { measured } else { measured.uncentred() }
    }

    /// The slope and offset in dx = r w dy + slope (x - mean) + offset, from a set's weighted sums.
    fn correction(&self, standard: Standardizer, weighted: Sums) -> (f64, f64) {
        let factor = -standard.scale / self.op.set_size() as f64;
        let offset = if self.op.is_centred() { factor * weighted.dy } else { 0.0 };
        (factor * standard.scale * standard.scale * weighted.dy_centred, offset)
    }
}

impl Running {
    fn absorb(&self, batch: &[Moments]) -> Result<()> {
        let blend = |old: &Var, new: fn(&Moments) -> f64| -> Result<Storage> {
            let pairs = values::<f64>(old)?.into_iter().zip(batch.iter().map(new));
            Ok(storage_from(
                old.dtype(),
                pairs.map(|(old, new)| old * (1.0 - self.momentum) + new * self.momentum),
            ))
        };
        self.replace(
            blend(&self.mean, |set| set.mean)?,
            blend(&self.variance, |set| set.squares / (set.count - 1.0))?,
        )
    }
}

impl<A: Real> CpuKernel<A> for ChannelNorm {
    type Saved = Vec<Standardizer>;

    fn forward(&self) -> Result<(Storage, Self::Saved)> {
        let (mut y, call) = (Output::like(&self.x)?, Call::new(self)?);
        let moments = match call.goes_by_row() {
            true => with_stored!(self.x.dtype(), by_row::forward::<A, _>(&call, &mut y)),
            false => with_stored!(self.x.dtype(), by_set::forward::<A, _>(&call, &mut y)),
        };
        drop(call);
        if let Some(running) = self.running().filter(|running| running.training) {
            running.absorb(&moments)?;
        }
        Ok((y.finish(), moments.iter().map(|set| set.standardizer::<A>(self.eps)).collect()))
    }

    fn backward(&self, saved: &Self::Saved, grad: &Upstream) -> Result<Storages> {
        let (mut dx, call, dy) =
            (Output::gradient_of(&self.x)?, Call::new(self)?, Input::new(grad)?);
        // For each channel, or each sample and channel: db, and dw as the centred sum times r.
        let sums = match call.goes_by_row() {
            true => {
                with_stored!(self.x.dtype(), by_row::backward::<A, _>(&call, saved, &dy, &mut dx))
            }
            false => {
                with_stored!(self.x.dtype(), by_set::backward::<A, _>(&call, saved, &dy, &mut dx))
            }
        };
        let channels = self.extent().len;
        let mut totals = vec![Sums::default(); channels];
        for sample in sums.chunks(channels) {
            totals.iter_mut().zip(sample).for_each(|(total, sums)| total.add(*sums, 1.0));
        }
        let mut gradients = vec![dx.finish_optional()];
        if let Some([weight, bias]) = &self.affine {
            gradients.push(gradient_from(weight, || {
                totals.iter().map(|total| total.dy_centred).collect()
            }));
            gradients.push(gradient_from(bias, || totals.iter().map(|total| total.dy).collect()));
        }
        Ok(gradients)
    }
}
