//! A job takes a band of positions and a block of channels. It copies what the band's windows cover,
//! with the padding, and multiplies the patches where they lie in that copy. Nothing is unfolded.

mod bands;
mod blocks;
mod copying;
mod correlate;
mod pair;
mod phases;
mod scatter;
mod stage;

use candle_core::{DType, Result, Storage, Tensor};

use super::{Conv, Direction, Geometry};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::base::Axis;
use crate::base::modes::allows_bf16;
use crate::cpu::{
    BLOCK, Input, JOB, PRODUCTS_PER_ELEMENT, Real, pool, storage_from, sum, vectorized,
};

/// Every job looks at every phase, so there should not be too many.
const MAX_LONE_KERNEL: usize = 64;

impl<A: Real> CpuKernel<A> for Conv {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        let plan = Plan::<A>::new(self, self.direction);
        Ok((plan.run(&self.x, &self.weight, self.bias.as_deref())?, ()))
    }

    fn backward(&self, _: &(), dy: &Upstream) -> Result<Storages> {
        let geometry = self.geometry.simplified();
        let dx = self
            .x
            .is_wanted()
            .then(|| Plan::<A>::new(self, self.direction.reversed()).run(dy, &self.weight, None));
        let dw = self.weight.is_wanted().then(|| {
            let [images, features] = self.images_and_features::<&Tensor>(&self.x, dy);
            pair::Plan::<A>::new(geometry).run(images, features, self.weight.dtype())
        });
        let bias = self.bias.as_ref().filter(|bias| bias.is_wanted());
        let db = bias.map(|bias| channel_sums::<A>(dy, bias.dtype()));
        [dx, dw, db].into_iter().map(Option::transpose).collect()
    }
}

/// How the images become features, or the features images.
enum Plan<A> {
    Correlate(correlate::Plan<A>),
    Scatter(scatter::Plan<A>),
}

impl<A: Real> Plan<A> {
    fn new(op: &Conv, direction: Direction) -> Self {
        let (geometry, rounds) =
            (op.geometry.simplified(), allows_bf16([op.x.dtype(), op.weight.dtype()]));
        if let Direction::Spread = direction
            && let Some(plan) = scatter::Plan::new(geometry, rounds)
        {
            return Self::Scatter(plan);
        }
        Self::Correlate(correlate::Plan::new(geometry, direction, rounds))
    }

    fn run(&self, source: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Storage> {
        match self {
            Self::Correlate(plan) => plan.run(source, weight, bias),
            Self::Scatter(plan) => plan.run(source, weight, bias),
        }
    }

    fn memory(&self) -> f64 {
        match self {
            Self::Correlate(plan) => plan.memory(),
            Self::Scatter(plan) => plan.memory(),
        }
    }
}

impl Geometry {
    /// The same convolution in the form that takes the least work.
    fn simplified(self) -> Self {
        // A 1 × 1 window sees a plane as one long row, which is quicker to copy.
        if self.rows.is_pointwise() && self.columns.is_pointwise() {
            let columns = Axis::pointwise(self.image_plane());
            return Self { rows: Axis::pointwise(1), columns, ..self };
        }
        // A lone window may have any stride. With this one, spreading gives each tap a phase of its own,
        // where it would multiply all the other taps by zeros.
        let [rows, columns] = [self.rows, self.columns].map(|axis| match axis {
            Axis { outputs: 1, kernel: ..=MAX_LONE_KERNEL, .. } => {
                Axis { stride: axis.kernel * axis.dilation, ..axis }
            }
            _ => axis,
        });
        Self { rows, columns, ..self }
    }

    /// The cost of one product, in elements of a memory-bound kernel.
    fn work(&self) -> usize {
        let products = (self.batch * self.feature_plane()).saturating_mul(self.weight_len());
        let [images, features] =
            [self.image_dims(), self.feature_dims()].map(|dims| dims.iter().product::<usize>());
        products / PRODUCTS_PER_ELEMENT + images + features
    }
}

pub(super) fn working_memory(op: &Conv) -> usize {
    fn bytes<A: Real>(op: &Conv) -> usize {
        let geometry = op.geometry.simplified();
        let correlating = |direction| Plan::<A>::new(op, direction).memory();
        let mut most = correlating(op.direction);
        if op.x.is_wanted() {
            most = most.max(correlating(op.direction.reversed()));
        }
        if op.weight.is_wanted() {
            most = most.max(pair::Plan::<A>::new(geometry).memory());
        }
        // A tensor has at most 2^48 elements, so nothing that could be allocated is larger.
        most.min((1u64 << 52) as f64) as usize
    }
    if op.x.wide_size() == 8 { bytes::<f64>(op) } else { bytes::<f32>(op) }
}

/// The sum of each channel of `[batch, channels, ..]`.
fn channel_sums<A: Real>(tensor: &Tensor, dtype: DType) -> Result<Storage> {
    let (input, batch, channels) = (Input::new(tensor)?, tensor.dim(0)?, tensor.dim(1)?);
    let plane = tensor.elem_count() / (batch * channels);
    let (mut sums, per_job) = (vec![0.0; channels], JOB.div_ceil(batch * plane));
    pool::run(tensor.elem_count(), sums.chunks_mut(per_job).collect(), &|job, sums: &mut [f64]| {
        let mut input = input.reader::<A>();
        vectorized!(|simd| for sample in 0..batch {
            for (channel, total) in (job * per_job..).zip(&mut *sums) {
                let start = (sample * channels + channel) * plane;
                for at in (0..plane).step_by(BLOCK) {
                    let values = input.read(start + at, BLOCK.min(plane - at));
                    *total += sum!(simd, |values| [values])[0].total();
                }
            }
        })
    });
    Ok(storage_from(dtype, sums))
}
