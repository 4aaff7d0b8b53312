use candle_core::{Result, Storage};

use super::{CrossEntropy, Reduction, Target};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::base::Operand;
use crate::cpu::{
    Input, Output, Real, Strip, Vector, Walk, map, stage, storage_from, sum, values, vectorized,
};
use crate::ops::softmax::cpu::Normalizers;
use crate::primitives::SKIPPED;

pub(crate) struct Saved<A> {
    normalizers: Normalizers<A>,
    /// Each row's Σ q.
    masses: Vec<A>,
    rows: Labels<A>,
    /// The factor of the reduction.
    scale: f64,
}

/// The targets and class weights, laid out for strips.
struct Labels<A> {
    /// Empty for soft targets.
    classes: Vec<i64>,
    /// Each class's weight, once for every fiber of a strip. Empty if q is one-hot and unweighted.
    weights: Vec<A>,
}

impl<A: Real> Labels<A> {
    /// The lane and position of the class of each row of `strip` that is not ignored.
    #[inline(always)]
    fn hits(&self, strip: Strip) -> impl Iterator<Item = (usize, usize)> {
        let classes = self.classes.get(strip.first..strip.first + strip.count).unwrap_or_default();
        let kept = classes.iter().enumerate().filter(|(_, class)| **class != SKIPPED);
        kept.map(move |(lane, &class)| (lane, class as usize * strip.step + lane))
    }

    #[inline(always)]
    fn weight(&self, position: usize) -> f64 {
        self.weights.get(position).map_or(1.0, |weight| weight.to_f64())
    }

    #[inline(always)]
    fn is_ignored(&self, row: usize) -> bool {
        self.classes.get(row) == Some(&SKIPPED)
    }
}

#[derive(Default)]
struct Partial<A> {
    normalizers: Normalizers<A>,
    masses: Vec<A>,
    losses: Vec<f64>,
    /// Σ w t over the job's rows.
    weight: f64,
}

impl CrossEntropy {
    fn rows<A: Real>(&self, step: usize) -> Result<Labels<A>> {
        let weights = match &self.options.weight {
            Some(weight) => values(weight)?,
            None if self.is_dense() => vec![A::from_f64(1.0); self.fibers().len],
            None => Vec::new(),
        };
        let classes = match &self.target {
            Target::Classes(classes) => classes.resolve_on_host()?,
            Target::Soft(_) => Vec::new(),
        };
        Ok(Labels {
            classes,
            weights: weights.iter().flat_map(|&w| std::iter::repeat_n(w, step)).collect(),
        })
    }

    /// Whether q can be nonzero in more than one class of a row.
    pub(super) fn is_dense(&self) -> bool {
        self.target.soft().is_some() || self.options.smoothing > 0.0
    }
}

impl<A: Real> CpuKernel<A> for CrossEntropy {
    type Saved = Saved<A>;

    fn forward(&self) -> Result<(Storage, Saved<A>)> {
        let (walk, (sharp, uniform), dense) =
            (Walk::new(self.fibers()), self.smoothing(), self.is_dense());
        let rows = self.rows::<A>(walk.step::<A>())?;
        let w = &rows.weights;
        let inputs = [
            &Input::new(&self.logits)?,
            &Input::optional(self.target.soft().and_then(Operand::values))?,
        ];
        let jobs = walk.run::<A, Partial<A>, 2, 0>(inputs, [], |block, [], job| {
            vectorized!(|simd| for (strip, [x, t]) in block.strips() {
                let max = strip.max(simd, x);
                let total = strip.sum(sum!(simd, |x| [(x - max).exp_nonpositive()])[0]);
                let log_total = total.ln();
                // Σ q and -Σ q ln p, leaving out the one-hot part of q.
                let [mass, loss] = if !t.is_empty() {
                    sum!(simd, |x, t, w| {
                        let q = t.mul_add(w * sharp, w * uniform);
                        [q, q.weigh(max - x + log_total)]
                    })
                } else if dense {
                    sum!(simd, |x, w| [w * uniform, (w * uniform).weigh(max - x + log_total)])
                } else {
                    [Vector::splat(simd, 0.0); 2]
                };
                let (mass, loss) =
                    if dense { (strip.sum(mass), strip.sum(loss)) } else { (mass, loss) };
                let first = job.losses.len();
                for lane in 0..strip.count {
                    let kept = !rows.is_ignored(strip.first + lane);
                    job.masses.push(if kept { mass.lanes()[lane] } else { A::default() });
                    job.losses.push(if kept { loss.lanes()[lane].to_f64() } else { 0.0 });
                }
                for (lane, position) in rows.hits(strip) {
                    let q = (A::from_f64(sharp) * A::from_f64(rows.weight(position))).to_f64();
                    if q != 0.0 {
                        let gap = max.lanes()[lane].to_f64() - x[position].to_f64();
                        job.losses[first + lane] += q * (gap + log_total.lanes()[lane].to_f64());
                        job.masses[first + lane] += A::from_f64(q);
                    }
                    job.weight += rows.weight(position);
                }
                strip.push(max, &mut job.normalizers.max);
                strip.push(total, &mut job.normalizers.sum);
            })
        });
        let scale = self.options.reduction.scale(match self.target {
            Target::Classes(_) => jobs.iter().map(|job| job.weight).sum(),
            Target::Soft(_) => self.fibers().count() as f64,
        });
        let dtype = self.logits.dtype();
        let output = match self.options.reduction {
            Reduction::None => {
                storage_from(dtype, jobs.iter().flat_map(|job| job.losses.iter().copied()))
            }
            _ => storage_from(
                dtype,
                [jobs.iter().map(|job| job.losses.iter().sum::<f64>()).sum::<f64>() * scale],
            ),
        };
        let masses = jobs.iter().flat_map(|job| job.masses.iter().copied()).collect();
        let normalizers = jobs.into_iter().map(|job| job.normalizers).collect();
        Ok((output, Saved { normalizers, masses, rows, scale }))
    }

    fn backward(&self, saved: &Saved<A>, grad: &Upstream) -> Result<Storages> {
        let Saved { normalizers, masses, rows, scale } = saved;
        let ((sharp, uniform), w) = (self.smoothing(), &rows.weights);
        let upstream = values::<A>(grad)?;
        let upstream: Vec<A> = (upstream.iter().cycle().take(masses.len()).enumerate())
            .map(|(row, g)| {
                A::from_f64(if rows.is_ignored(row) { 0.0 } else { g.to_f64() * scale })
            })
            .collect();
        let mut dx = Output::gradient_of(&self.logits)?;
        let mut dt = Output::optional_gradient_of(self.target.soft(), &self.logits)?;
        let wants_dt = self.target.soft().is_some_and(Operand::is_wanted);
        let inputs = [
            &Input::new(&self.logits)?,
            &Input::optional(self.target.soft().and_then(Operand::values))?,
        ];
        Walk::new(self.fibers()).run(inputs, [&mut dx, &mut dt], |block, [dx, dt], _: &mut ()| {
            vectorized!(|simd| for (strip, [x, soft]) in block.strips() {
                let (max, total) =
                    (strip.load(simd, &normalizers.max), strip.load(simd, &normalizers.sum));
                let (g, mass) = (strip.load(simd, &upstream), strip.load(simd, masses));
                // The sum of an ignored row may be NaN.
                let factor = mass.weigh(1.0 / total);
                if soft.is_empty() {
                    let (dense, []) = if uniform == 0.0 {
                        stage!(simd, dx, |x| ([factor.weigh((x - max).exp_nonpositive()) * g], []))
                    } else {
                        stage!(simd, dx, |x, w| {
                            let p = factor.weigh((x - max).exp_nonpositive());
                            ([(p - w * uniform) * g], [])
                        })
                    };
                    // The one-hot part of q changes one value of each row.
                    dense.finish_with(|dx: &mut [A]| {
                        for (lane, position) in rows.hits(strip) {
                            let q = A::from_f64(sharp) * A::from_f64(rows.weight(position));
                            dx[position] -= g.lanes()[lane] * q;
                        }
                    });
                } else if dx.is_wanted() {
                    map!(simd, [dx], |x, soft, w| {
                        [g * (factor.weigh((x - max).exp_nonpositive())
                            - soft.mul_add(w * sharp, w * uniform))]
                    });
                }
                if wants_dt {
                    let log_total = total.ln();
                    map!(simd, [dt], |x, w| [(g * w * sharp).weigh(max - x + log_total)]);
                }
            })
        });
        Ok(vec![dx.finish_optional(), dt.finish_optional()])
    }
}
