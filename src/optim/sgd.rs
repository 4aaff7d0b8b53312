//! Stochastic gradient descent.

use candle_core::{Result, Var};

use super::Driver;
use super::driver::Slot;
use super::rule::Rule;
use crate::base::{Check, require};
use crate::primitives::step::Formula;

/// PyTorch's SGD. `SGD::new` takes a learning rate, as candle-nn's does, and
/// [`with_params`](Driver::with_params) takes a [`ParamsSGD`]. [`Driver`] has the other methods.
pub type SGD = Driver<ParamsSGD>;

/// The hyperparameters of [`SGD`]. By default the learning rate is 0.001, and the rest is off.
#[derive(Clone, Debug, PartialEq)]
pub struct ParamsSGD {
    /// The learning rate.
    pub lr: f64,
    /// The share of the last update that goes into the next. At 0 the optimizer keeps no moment.
    pub momentum: f64,
    /// Whether to step along the gradient plus the next momentum. It needs a momentum above 0.
    pub nesterov: bool,
    /// This times the variable is added to its gradient.
    pub weight_decay: f64,
}

impl Default for ParamsSGD {
    fn default() -> Self {
        Self { lr: 1e-3, momentum: 0.0, nesterov: false, weight_decay: 0.0 }
    }
}

impl SGD {
    /// The variables.
    pub fn into_inner(self) -> Vec<Var> {
        self.slots.into_iter().map(|slot| slot.var).collect()
    }

    /// Adds a variable to the first group, unless the optimizer has it already.
    pub fn push(&mut self, var: &Var) {
        if self.slots.iter().all(|slot| slot.var.id() != var.id()) {
            self.slots.push(Slot::new(var, 0));
        }
    }
}

impl Rule for ParamsSGD {
    type Config = f64;
    const NAME: &str = "SGD";
    const LOAD: &str = "SGD::load";
    const FORMAT: &str = "candle-fused.sgd";
    const MOMENTS: &[&str] = &["momentum_buffer"];
    const MAY_LACK_MOMENTS: bool = true;

    fn from_config(lr: f64) -> Self {
        Self { lr, ..Self::default() }
    }

    fn lr(&self) -> f64 {
        self.lr
    }

    fn with_lr(&self, lr: f64) -> Self {
        Self { lr, ..*self }
    }

    fn numbers(&self) -> Vec<(&'static str, f64)> {
        let Self { lr, momentum, nesterov, weight_decay } = *self;
        vec![
            ("lr", lr),
            ("momentum", momentum),
            ("nesterov", nesterov.into()),
            ("weight_decay", weight_decay),
        ]
    }

    fn from_numbers(number: &dyn Fn(&str) -> f64) -> Self {
        let [lr, momentum, nesterov, weight_decay] =
            ["lr", "momentum", "nesterov", "weight_decay"].map(number);
        Self { lr, momentum, nesterov: nesterov == 1.0, weight_decay }
    }

    fn check(&self, caller: &'static str) -> Result<()> {
        let check = Check(caller);
        // candle-nn takes a negative rate, for ascent.
        check.finite("lr", self.lr)?;
        check.nonnegative("momentum", self.momentum)?;
        check.nonnegative("weight_decay", self.weight_decay)?;
        require!(
            check,
            self.momentum > 0.0 || !self.nesterov,
            "momentum is 0, expected a positive one with nesterov"
        );
        Ok(())
    }

    fn formula(&self, _: u64) -> Formula {
        let Self { lr, momentum, nesterov, weight_decay } = *self;
        if momentum == 0.0 {
            return Formula::Descent { weight_decay, rate: lr };
        }
        let (rate_of_g, rate_of_m) = if nesterov { (lr, lr * momentum) } else { (0.0, lr) };
        Formula::Momentum { weight_decay, momentum, rate_of_g, rate_of_m }
    }
}
