//! Adam with decoupled weight decay.

use candle_core::Result;
use candle_nn::ParamsAdamW;

use super::Driver;
use super::rule::Rule;
use crate::base::{Check, require};
use crate::primitives::step::Formula;

/// PyTorch's AdamW. [`Driver`] has its methods.
pub type AdamW = Driver<ParamsAdamW>;

impl Rule for ParamsAdamW {
    type Config = Self;
    const NAME: &str = "AdamW";
    const LOAD: &str = "AdamW::load";
    const FORMAT: &str = "candle-fused.adamw";
    const MOMENTS: &[&str] = &["exp_avg", "exp_avg_sq"];

    fn from_config(config: Self) -> Self {
        config
    }

    fn lr(&self) -> f64 {
        self.lr
    }

    fn with_lr(&self, lr: f64) -> Self {
        Self { lr, ..*self }
    }

    fn numbers(&self) -> Vec<(&'static str, f64)> {
        let Self { lr, beta1, beta2, eps, weight_decay } = *self;
        vec![
            ("lr", lr),
            ("beta1", beta1),
            ("beta2", beta2),
            ("eps", eps),
            ("weight_decay", weight_decay),
        ]
    }

    fn from_numbers(number: &dyn Fn(&str) -> f64) -> Self {
        let [lr, beta1, beta2, eps, weight_decay] =
            ["lr", "beta1", "beta2", "eps", "weight_decay"].map(number);
        Self { lr, beta1, beta2, eps, weight_decay }
    }

    fn check(&self, caller: &'static str) -> Result<()> {
        let check = Check(caller);
        check.nonnegative("lr", self.lr)?;
        check.nonnegative("eps", self.eps)?;
        check.nonnegative("weight_decay", self.weight_decay)?;
        for (name, beta) in [("beta1", self.beta1), ("beta2", self.beta2)] {
            require!(
                check,
                (0.0..1.0).contains(&beta),
                "{name} is {beta}, expected 0 or more, and less than 1"
            );
        }
        Ok(())
    }

    fn formula(&self, step: u64) -> Formula {
        let correction = |beta: f64| 1.0 - beta.powf(step as f64);
        Formula::Adam {
            blend1: 1.0 - self.beta1,
            blend2: 1.0 - self.beta2,
            decay: 1.0 - self.lr * self.weight_decay,
            rate: self.lr / correction(self.beta1),
            unbias: 1.0 / correction(self.beta2).sqrt(),
            eps: self.eps,
        }
    }
}
