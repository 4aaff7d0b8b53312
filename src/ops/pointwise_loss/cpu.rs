use candle_core::{Result, Storage, Tensor};

use super::{Formula, MIN_PROBABILITY, PointwiseLoss, Reduction};
use crate::autograd::{CpuKernel, Storages, Upstream};
use crate::base::Fibers;
use crate::cpu::{
    BLOCK, Input, Output, Real, Simd, Stored, Vector, Walk, map, storage_from, sum, update, values,
    vectorized, with_stored,
};

/// The loss of prediction `p`, target `t` and setting `w`, and its derivatives by `p` and `t`. Whatever
/// a caller does not use of the three is optimised away.
trait Terms {
    fn terms<S: Simd, A: Real>(
        p: Vector<S, A>,
        t: Vector<S, A>,
        w: Vector<S, A>,
    ) -> [Vector<S, A>; 3];
}

macro_rules! terms {
    ($name:ident, |$p:ident, $t:ident, $w:ident| $body:expr) => {
        struct $name;
        impl Terms for $name {
            #[inline(always)]
            fn terms<S: Simd, A: Real>(
                $p: Vector<S, A>,
                $t: Vector<S, A>,
                $w: Vector<S, A>,
            ) -> [Vector<S, A>; 3] {
                $body
            }
        }
    };
}

terms!(SquaredError, |p, t, _w| {
    let error = p - t;
    [error * error, error * 2.0, error * -2.0]
});

terms!(Binary, |p, t, _w| {
    let q = 1.0 - p;
    let (log_p, log_q) = (clamped(p).ln(), clamped(q).ln_near_one(-clamped_to(p, 0.0)));
    [(t - 1.0) * log_q - t * log_p, unless_clamped(p, (p - t) / (p * q)), log_q - log_p]
});

terms!(Categorical, |p, t, _w| {
    let surprise = -clamped(p).ln();
    [t * surprise, unless_clamped(p, -t / p), surprise]
});

terms!(Logits, |p, t, w| {
    let ([if_negative, if_positive], [yes, no]) = (p.softpluses(), p.sigmoids());
    let (positive, negative) = (w * t, 1.0 - t);
    let loss = positive.weigh(if_positive) + negative.weigh(if_negative);
    [loss, negative * yes - positive * no, w * if_positive - if_negative]
});

terms!(Huber, |p, t, delta| {
    let error = p - t;
    let clamped = error.gt(delta).select(delta, error.lt(-delta).select(-delta, error));
    [clamped * clamped.mul_add(-0.5, error), clamped, -clamped]
});

/// Comparisons let NaN through, which `max` and `min` might not.
#[inline(always)]
fn clamped_to<S: Simd, A: Real>(p: Vector<S, A>, lowest: f64) -> Vector<S, A> {
    p.lt(lowest).select(lowest, p.gt(1.0).select(1.0, p))
}

#[inline(always)]
fn clamped<S: Simd, A: Real>(p: Vector<S, A>) -> Vector<S, A> {
    clamped_to(p, MIN_PROBABILITY)
}

#[inline(always)]
fn unless_clamped<S: Simd, A: Real>(p: Vector<S, A>, gradient: Vector<S, A>) -> Vector<S, A> {
    (p.lt(MIN_PROBABILITY) | (1.0 - p).lt(MIN_PROBABILITY)).select(0.0, gradient)
}

macro_rules! with_terms {
    ($op:ident.$method:ident($($argument:expr),*)) => {
        match $op.formula {
            Formula::SquaredError => with_stored!($op.prediction.dtype(), $op.$method::<A, _, SquaredError>($($argument),*)),
            Formula::Binary => with_stored!($op.prediction.dtype(), $op.$method::<A, _, Binary>($($argument),*)),
            Formula::Categorical => with_stored!($op.prediction.dtype(), $op.$method::<A, _, Categorical>($($argument),*)),
            Formula::Logits => with_stored!($op.prediction.dtype(), $op.$method::<A, _, Logits>($($argument),*)),
            Formula::Huber { .. } => with_stored!($op.prediction.dtype(), $op.$method::<A, _, Huber>($($argument),*)),
        }
    };
}

impl<A: Real> CpuKernel<A> for PointwiseLoss {
    type Saved = ();

    fn forward(&self) -> Result<(Storage, ())> {
        Ok((with_terms!(self.loss())?, ()))
    }

    fn backward(&self, _: &(), grad: &Upstream) -> Result<Storages> {
        with_terms!(self.gradients(grad))
    }
}

/// A pattern repeated for long enough that any block's share of it is one slice.
struct Repeated<A> {
    values: Vec<A>,
    period: usize,
}

impl<A: Real> Repeated<A> {
    fn new(mut values: Vec<A>, longest_block: usize) -> Self {
        let period = values.len();
        while values.len() + 1 < period + longest_block {
            values.extend_from_within(..values.len().min(period + longest_block - values.len()));
        }
        Self { values, period }
    }

    fn get(&self, start: usize, len: usize) -> &[A] {
        &self.values[start % self.period..][..len]
    }
}

impl PointwiseLoss {
    fn walk(&self) -> Walk {
        Walk::new(Fibers::rows(self.prediction.elem_count() / self.row_len(), self.row_len()))
    }

    fn repeated<A: Real>(&self, pattern: Vec<A>) -> Repeated<A> {
        Repeated::new(pattern, BLOCK.max(self.row_len()).min(self.prediction.elem_count()))
    }

    fn weights<A: Real>(&self) -> Result<Repeated<A>> {
        Ok(self.repeated(
            self.pos_weight
                .as_ref()
                .map_or(Ok(vec![A::from_f64(self.formula.setting())]), values)?,
        ))
    }

    fn loss<A: Real, T: Stored<Real = A>, F: Terms>(&self) -> Result<Storage> {
        let (weights, row_len) = (self.weights::<A>()?, self.row_len());
        let inputs = [&Input::new(&self.prediction)?, &Input::new(&self.target)?];
        if self.reduction == Reduction::None && row_len == 1 {
            let mut losses = Output::like(&self.prediction)?;
            self.walk().run::<T, (), 2, 1>(inputs, [&mut losses], |block, [losses], _| {
                let [p, t] = block.inputs;
                let w = weights.get(block.first, p.len());
                vectorized!(|simd| map!(simd, [losses], |p, t, w| [F::terms(p, t, w)[0]]))
            });
            return Ok(losses.finish());
        }
        let jobs = self.walk().run::<T, Vec<f64>, 2, 0>(inputs, [], |block, [], sums| {
            let [p, t] = block.inputs;
            let span = if self.reduction == Reduction::None { row_len } else { p.len() };
            let w = weights.get(block.first, span);
            vectorized!(|simd| for (p, t) in p.chunks(span).zip(t.chunks(span)) {
                sums.push(sum!(simd, |p, t, w| [F::terms(p, t, w)[0]])[0].total());
            })
        });
        let (sums, dtype) = (jobs.into_iter().flatten(), self.prediction.dtype());
        Ok(match self.reduction {
            Reduction::None => storage_from(dtype, sums),
            _ => storage_from(dtype, [sums.sum::<f64>() * self.scale()]),
        })
    }

    fn gradients<A: Real, T: Stored<Real = A>, F: Terms>(&self, grad: &Tensor) -> Result<Storages> {
        let (weights, row_len) = (self.weights::<A>()?, self.row_len());
        let elementwise = self.reduction == Reduction::None && row_len == 1;
        let upstream = if elementwise { Vec::new() } else { values::<A>(grad)? };
        let (mut dp, mut dt) =
            (Output::gradient_of(&self.prediction)?, Output::gradient_of(&self.target)?);
        let inputs = [
            &Input::new(&self.prediction)?,
            &Input::new(&self.target)?,
            &Input::optional(elementwise.then_some(grad))?,
        ];
        self.walk().run::<T, Vec<A>, 3, 2>(inputs, [&mut dp, &mut dt], |block, [dp, dt], g| {
            let [p, t, own] = block.inputs;
            if row_len > 1 {
                g.clear();
                let rows = &upstream[block.first..][..p.len() / row_len];
                g.extend(rows.iter().flat_map(|&g| std::iter::repeat_n(g, row_len)));
            } else if elementwise {
                // Widened, so that one loop serves all three cases.
                g.resize(p.len(), A::default());
                vectorized!(|simd| {
                    update!(simd, [g], |own| ([own], []));
                });
            } else {
                g.resize(p.len(), A::from_f64(upstream[0].to_f64() * self.scale()));
            }
            let w = weights.get(block.first, p.len());
            vectorized!(|simd| {
                if dp.is_wanted() {
                    map!(simd, [dp], |p, t, w, g| [F::terms(p, t, w)[1] * g]);
                }
                if dt.is_wanted() {
                    map!(simd, [dt], |p, t, w, g| [F::terms(p, t, w)[2] * g]);
                }
            })
        });
        Ok(vec![dp.finish_optional(), dt.finish_optional()])
    }
}
