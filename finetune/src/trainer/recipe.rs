//! The numbers of a run.

use anyhow::{Result, ensure};
use candle_fused::Precision;
use candle_fused::optim::Schedule;
use serde_json::{Value, json};

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decay {
    /// To 0, along half a cosine wave.
    Cosine,
    /// To 0, in a straight line.
    Linear,
    /// Not at all.
    Constant,
}

/// How to train, with AdamW. Start from [`new`](Self::new), and set the fields that differ.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recipe {
    /// The step to stop after. A resumed run may have more.
    pub steps: usize,
    /// The peak learning rate.
    pub learning_rate: f64,
    /// A cosine by default.
    pub decay: Decay,
    /// Steps in which the rate rises from 0. By default they are a twentieth of all.
    pub warm_up: Option<usize>,
    /// For all variables with two or more dimensions, so not for norms and biases. It is 0 by default.
    pub weight_decay: f64,
    /// The norm to which the gradient is clipped, by default 1.
    pub max_norm: f64,
    /// Batches in a step, by default 1.
    pub accumulate: usize,
    /// Keeps AdamW's moments in a byte each.
    pub eight_bit_moments: bool,
    /// The precision of the loss's matmuls, which is full by default.
    pub precision: Precision,
    /// Steps between held-out losses. By default they are a fifth of all, and at most 500.
    pub evaluate_every: Option<usize>,
    /// Early stopping: the run ends once so many held-out losses in a row have not been the lowest.
    pub patience: Option<usize>,
    /// Steps between checkpoints, by default 500. The last step and each new best are saved too.
    pub save_every: usize,
    /// Decides dropout.
    pub seed: u64,
}

impl Recipe {
    /// So many steps at this peak learning rate.
    pub fn new(steps: usize, learning_rate: f64) -> Self {
        Self {
            steps,
            learning_rate,
            decay: Decay::Cosine,
            warm_up: None,
            weight_decay: 0.0,
            max_norm: 1.0,
            accumulate: 1,
            eight_bit_moments: false,
            precision: Precision::Full,
            evaluate_every: None,
            patience: None,
            save_every: 500,
            seed: 0,
        }
    }

    /// An error if no run can follow it.
    pub fn check(&self) -> Result<()> {
        let steps = self.steps;
        ensure!(
            (1..=1_000_000_000).contains(&steps),
            "there are {steps} steps, expected at least 1 and at most a billion"
        );
        ensure!(
            self.warm_up.is_none_or(|warm_up| warm_up < steps),
            "the warm-up must be shorter than the run, which ends at step {steps}"
        );
        ensure!(
            (1..=1 << 16).contains(&self.accumulate),
            "accumulate is {}, expected 1 to 65,536",
            self.accumulate
        );
        ensure!(
            self.save_every > 0 && ![self.evaluate_every, self.patience].contains(&Some(0)),
            "save_every, evaluate_every or patience is 0, expected 1 or more"
        );
        Ok(())
    }

    /// What a resumed run must match. Floats are text, which JSON cannot round.
    pub fn settings(&self) -> Value {
        json!({
            "lr": format!("{:e}", self.learning_rate), "schedule": format!("{:?}", self.decay),
            "warm-up": self.warm_up, "weight-decay": self.weight_decay.to_string(),
            "max-norm": self.max_norm.to_string(), "accumulate": self.accumulate,
            "eight-bit-moments": self.eight_bit_moments, "matmuls": format!("{:?}", self.precision),
            "seed": self.seed,
        })
    }

    pub(super) fn schedule(&self) -> Schedule {
        let decay = match self.decay {
            Decay::Cosine => Schedule::cosine(self.steps),
            Decay::Linear => Schedule::linear(self.steps),
            Decay::Constant => Schedule::constant(),
        };
        decay.warm_up(self.warm_up.unwrap_or(usual_warm_up(self.steps)))
    }

    /// Whether a saved schedule has this recipe's warm-up, as far as it shows.
    pub(super) fn has_warm_up_of(&self, saved: Schedule) -> bool {
        let expected = self.warm_up.or(saved.steps().map(usual_warm_up));
        expected.is_none_or(|steps| steps == saved.warm_up_steps())
    }

    /// Whether the evaluation after `step` is the last that the patience allows.
    pub(super) fn has_lost_patience(&self, step: usize, best_step: usize) -> bool {
        let period = self.steps_per_evaluation();
        self.patience.is_some_and(|patience| step / period - best_step / period >= patience)
    }

    pub(super) fn steps_per_evaluation(&self) -> usize {
        self.evaluate_every.unwrap_or((self.steps / 5).clamp(1, 500))
    }
}

fn usual_warm_up(steps: usize) -> usize {
    steps / 20
}
