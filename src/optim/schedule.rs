//! How the learning rate changes over a run.

use std::f64::consts::PI;

use candle_core::Result;

use crate::base::{Check, require};

/// A factor for the learning rate at each step, as in transformers' `get_*_schedule_with_warmup`.
///
/// ```
/// use candle_fused::optim::Schedule;
///
/// let schedule = Schedule::linear(100).warm_up(20);
/// assert_eq!([0, 10, 20, 60, 100].map(|step| schedule.factor(step)), [0.0, 0.5, 1.0, 0.5, 0.0]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    pub(super) decay: Decay,
    pub(super) warm_up: u64,
    pub(super) total: u64,
    pub(super) floor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Decay {
    Constant,
    Linear,
    Cosine,
}

impl Schedule {
    /// A factor of 1.
    pub fn constant() -> Self {
        Self { decay: Decay::Constant, warm_up: 0, total: 0, floor: 0.0 }
    }

    /// From 1 down to 0 in a straight line. `steps` includes the warm-up, and after it the factor stays.
    pub fn linear(steps: usize) -> Self {
        Self { decay: Decay::Linear, total: steps as u64, ..Self::constant() }
    }

    /// The same along half a cosine wave.
    pub fn cosine(steps: usize) -> Self {
        Self { decay: Decay::Cosine, ..Self::linear(steps) }
    }

    /// Rises from 0 in a straight line over the first `steps`.
    pub fn warm_up(self, steps: usize) -> Self {
        Self { warm_up: steps as u64, ..self }
    }

    /// Ends at `factor`, from 0 to 1, in place of 0.
    pub fn floor(self, factor: f64) -> Self {
        Self { floor: factor, ..self }
    }

    /// How many steps the warm-up takes.
    pub fn warm_up_steps(&self) -> usize {
        self.warm_up as usize
    }

    /// After how many steps the decay ends, if there is one.
    pub fn steps(&self) -> Option<usize> {
        (self.decay != Decay::Constant).then_some(self.total as usize)
    }

    /// The factor of the step that follows `steps` others.
    pub fn factor(&self, steps: usize) -> f64 {
        let steps = steps as u64;
        if steps < self.warm_up {
            return steps as f64 / self.warm_up as f64;
        }
        let length = self.total.saturating_sub(self.warm_up);
        let progress = ((steps - self.warm_up) as f64 / length as f64).min(1.0);
        let height = match self.decay {
            Decay::Constant => return 1.0,
            Decay::Linear => 1.0 - progress,
            Decay::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        };
        self.floor + (1.0 - self.floor) * height
    }

    pub(super) fn check(&self, check: Check) -> Result<()> {
        let Self { decay, warm_up, total, floor } = *self;
        require!(
            check,
            decay == Decay::Constant || total >= warm_up.max(1),
            "the schedule has {total} steps, expected at least one, and no fewer than the {warm_up} of its warm-up"
        );
        check.fraction("the schedule's floor", floor)
    }
}
