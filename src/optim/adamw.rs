//! Adam with decoupled weight decay.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use crate::base::{Check, compute_dtype, require};
use crate::op::StepGradients;
use crate::primitives::update::{self, AdamStep};
use crate::primitives::{filled, leaf};

const CHECK: Check = Check("AdamW");

/// PyTorch's AdamW, in one pass over each variable, in place.
///
/// A variable without a gradient is left alone, and its step count does not advance. The moments
/// of f16 and bf16 variables are f32; the variables are rounded to their own type at each step.
#[derive(Debug)]
pub struct AdamW {
    pub(super) slots: Vec<Slot>,
    pub(super) params: ParamsAdamW,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub var: Var,
    pub steps: u64,
    /// The moving averages of the gradient and of its square. Made by the first step.
    pub moments: Option<[Var; 2]>,
}

pub(super) fn check_params(check: Check, params: &ParamsAdamW) -> Result<()> {
    for (name, value) in
        [("lr", params.lr), ("eps", params.eps), ("weight_decay", params.weight_decay)]
    {
        check.nonnegative(name, value)?;
    }
    for (name, beta) in [("beta1", params.beta1), ("beta2", params.beta2)] {
        require!(
            check,
            (0.0..1.0).contains(&beta),
            "{name} is {beta}, expected 0 or more, and less than 1"
        );
    }
    Ok(())
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        check_params(CHECK, &params)?;
        let slots =
            super::distinct(&vars).map(|var| Slot { var: var.clone(), steps: 0, moments: None });
        Ok(Self { slots: slots.collect(), params })
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        self.update(grads, |_| Ok(()))
    }

    /// The same as [`step`](Self::step) after [`backward`](crate::backward), but on the CPU a small batch
    /// takes less memory: the gradient of each `Linear` is made only when its weight is updated.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let grads = StepGradients::of(loss, self.slots.iter().map(|slot| slot.var.as_tensor()))?;
        self.update(&grads.store, |var| grads.complete(var))
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.lr = lr;
    }
}

impl AdamW {
    /// An optimizer with this learning rate, and the defaults of [`ParamsAdamW`] otherwise.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> Result<Self> {
        Self::new(vars, ParamsAdamW { lr: learning_rate, ..ParamsAdamW::default() })
    }

    /// The hyperparameters.
    pub fn params(&self) -> &ParamsAdamW {
        &self.params
    }

    /// Replaces the hyperparameters. The next step checks them.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.params = params;
    }

    /// Calls `complete` with each variable just before it reads that gradient.
    fn update(&mut self, grads: &GradStore, complete: impl Fn(&Var) -> Result<()>) -> Result<()> {
        check_params(CHECK, &self.params)?;
        // All that can fail comes before the first change.
        let mut work = Vec::new();
        for slot in &mut self.slots {
            let Some(gradient) = grads.get(&slot.var) else { continue };
            CHECK.float("a variable", &slot.var)?;
            CHECK.parameter("a gradient", gradient, &slot.var)?;
            CHECK.shape("a gradient", gradient, slot.var.dims())?;
            let (var, wide) = (&slot.var, compute_dtype(slot.var.dtype()));
            let zeros = || {
                Var::from_tensor(&leaf(
                    filled(0.0, var.elem_count(), wide, var.device())?,
                    var.shape(),
                ))
            };
            let moments = slot
                .moments
                .clone()
                .map_or_else(|| Ok::<_, candle_core::Error>([zeros()?, zeros()?]), Ok)?;
            work.push((update::readable_beside(gradient, &slot.var)?, moments, slot));
        }
        for (gradient, moments, slot) in work {
            complete(&slot.var)?;
            update::adamw(
                &slot.var,
                &moments,
                &gradient,
                AdamStep::new(&self.params, slot.steps + 1),
            )?;
            (slot.steps, slot.moments) = (slot.steps + 1, Some(moments));
        }
        Ok(())
    }
}
