//! All of an optimizer but its update rule.

use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};
use candle_nn::Optimizer;

use super::Schedule;
use super::loss_scale::LossScale;
use super::ranks::Ranks;
use super::rule::Rule;
use crate::autograd::StepGradients;
use crate::base::{Check, require, storage_address};
use crate::primitives::step::{self, State, Update};
use crate::primitives::{copy_of, home, untracked};

/// An optimizer with the hyperparameters `P`: [`AdamW`](super::AdamW) or [`SGD`](super::SGD).
///
/// - A step changes each variable in place, in one pass. After an error nothing has changed.
/// - A variable without a gradient is left alone, and its own step count does not advance.
/// - A step in which no variable has a gradient would train nothing, and is an error.
/// - An f16 or bf16 variable has f32 moments, and 16 more bits for each value. So updates far below
///   its precision add up, as they would in an f32 copy.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_fused::optim::{AdamW, Optimizer, Schedule};
///
/// let x = Var::new(&[3f32, -4.0], &Device::Cpu)?;
/// let mut optimizer = AdamW::new_lr(vec![x.clone()], 0.1)?
///     .with_schedule(Schedule::cosine(100).warm_up(10))?
///     .with_max_norm(1.0)?;
/// optimizer.backward_step(&x.sqr()?.sum_all()?)?;
/// assert_eq!(optimizer.gradient_norm(), Some(10.0));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Driver<P> {
    pub(super) slots: Vec<Slot>,
    /// There is always a first.
    pub(super) groups: Vec<Group<P>>,
    pub(super) run: Run,
    pub(super) ranks: Ranks,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub var: Var,
    pub group: usize,
    pub steps: u64,
    pub state: State,
    /// The sum of the micro-batches' gradients, each times its tokens and the loss scale.
    pub accumulated: Option<Tensor>,
}

#[derive(Clone, Debug)]
pub(super) struct Group<P> {
    pub params: P,
    /// Its learning rate over that of the first group.
    pub lr_ratio: f64,
}

/// The options and counts that all variables share.
#[derive(Clone, Debug)]
pub(super) struct Run {
    pub schedule: Schedule,
    /// With one, even an infinite one, the norm is measured.
    pub max_norm: Option<f64>,
    pub loss_scale: Option<LossScale>,
    pub moments_in_bytes: bool,
    pub steps: u64,
    pub skipped_steps: u64,
    pub accumulated_tokens: u64,
    pub last_norm: Option<f64>,
}

/// Things of some of the slots, each with its position.
type BySlot<T> = Vec<(usize, T)>;

impl Slot {
    pub fn new(var: &Var, group: usize) -> Self {
        Self { var: var.clone(), group, steps: 0, state: State::default(), accumulated: None }
    }
}

impl<P: Rule> Optimizer for Driver<P> {
    type Config = P::Config;

    fn new(vars: Vec<Var>, config: P::Config) -> Result<Self> {
        Self::with_params(vars, P::from_config(config))
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        let is_allowed = self.require_unscaled().and_then(|()| self.require_nothing_accumulated());
        if self.ranks.is_parallel() {
            let own = is_allowed.and_then(|()| self.add(grads, 1, &|_| false, &|_| Ok(())));
            return self.step_together(own);
        }
        is_allowed?;
        self.update(grads, 1.0, &|_| Ok(()))
    }

    /// The same as [`step`](Self::step) after [`backward`](crate::backward). But on the CPU, unless the
    /// norm is measured, a small batch takes less memory: the gradient of each `Linear` is made only
    /// when its weight is updated.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        let is_allowed = self.require_nothing_accumulated();
        if self.ranks.is_parallel() {
            let own = is_allowed.and_then(|()| self.add_loss(loss, 1, |_, _| Ok(())));
            return self.step_together(own);
        }
        is_allowed?;
        let (loss, factor) = (self.scaled(loss)?, 1.0 / self.loss_scale());
        if self.run.max_norm.is_some() {
            return self.update(&crate::autograd::backward(&loss)?, factor, &|_| Ok(()));
        }
        let grads = StepGradients::of(&loss, self.slots.iter().map(|slot| slot.var.as_tensor()))?;
        self.update(&grads.store, factor, &|var| grads.complete(var))
    }

    /// That of the first group, before the schedule's factor.
    fn learning_rate(&self) -> f64 {
        self.params().lr()
    }

    /// Sets that of the first group. The other groups keep their ratios to it.
    fn set_learning_rate(&mut self, lr: f64) {
        for Group { params, lr_ratio } in &mut self.groups {
            *params = params.with_lr(lr * *lr_ratio);
        }
    }
}

impl<P: Rule> Driver<P> {
    pub(super) const CHECK: Check = Check(P::NAME);

    /// An optimizer with these hyperparameters. A variable that is listed twice is stepped once.
    pub fn with_params(vars: Vec<Var>, params: P) -> Result<Self> {
        params.check(P::NAME)?;
        Ok(Self {
            slots: super::distinct(&vars).map(|var| Slot::new(var, 0)).collect(),
            groups: vec![Group { params, lr_ratio: 1.0 }],
            run: Run {
                schedule: Schedule::constant(),
                max_norm: None,
                loss_scale: None,
                moments_in_bytes: false,
                steps: 0,
                skipped_steps: 0,
                accumulated_tokens: 0,
                last_norm: None,
            },
            ranks: Ranks::default(),
        })
    }

    /// An optimizer with this learning rate, and default hyperparameters otherwise.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> Result<Self> {
        Self::with_params(vars, P::default().with_lr(learning_rate))
    }

    /// Adds a parameter group: `vars`, with hyperparameters of their own. A variable that is in another
    /// group already moves to this one, and keeps its state.
    pub fn add_group(&mut self, vars: Vec<Var>, params: P) -> Result<()> {
        params.check(P::NAME)?;
        let (lr, first_lr) = (params.lr(), self.learning_rate());
        let lr_ratio = if lr == first_lr { 1.0 } else { lr / first_lr };
        require!(
            Self::CHECK,
            lr_ratio.is_finite(),
            "a group's learning rate is kept as a ratio to the first group's, which is {first_lr}; expected each group's peak learning rate here, and a Schedule for the warm-up"
        );
        let known: HashMap<_, _> = self.slots.iter().map(|slot| slot.var.id()).zip(0..).collect();
        for var in super::distinct(&vars) {
            match known.get(&var.id()).copied() {
                Some::<usize>(at) => self.slots[at].group = self.groups.len(),
                None => self.slots.push(Slot::new(var, self.groups.len())),
            }
        }
        self.groups.push(Group { params, lr_ratio });
        Ok(())
    }

    /// Multiplies every group's learning rate by the schedule's factor for [`steps`](Self::steps).
    pub fn with_schedule(mut self, schedule: Schedule) -> Result<Self> {
        schedule.check(Self::CHECK)?;
        self.run.schedule = schedule;
        Ok(self)
    }

    /// Clips the gradients as [`clip_grad_norm`](super::clip_grad_norm) does, but within the update, so
    /// with no copy of them. It also turns on [`skipping_non_finite`](Self::skipping_non_finite).
    pub fn with_max_norm(mut self, max_norm: f64) -> Result<Self> {
        require!(Self::CHECK, max_norm >= 0.0, "max_norm is {max_norm}, expected 0 or more");
        self.run.max_norm = Some(max_norm);
        Ok(self)
    }

    /// Skips each step whose gradient has no finite norm. Such a step counts in
    /// [`skipped_steps`](Self::skipped_steps), and the schedule waits for the next.
    pub fn skipping_non_finite(mut self) -> Self {
        self.run.max_norm.get_or_insert(f64::INFINITY);
        self
    }

    /// For f16, whose small gradients underflow: `backward_step` and [`accumulate`](Self::accumulate)
    /// multiply the loss by [`loss_scale`](Self::loss_scale), and the update divides by it.
    ///
    /// The scale starts at 2¹⁵. A step that overflows is skipped and halves it, and 2,000 that do not
    /// double it. Plain `step` is then an error.
    pub fn with_loss_scaling(mut self) -> Result<Self> {
        if self.run.loss_scale.is_none() {
            self.require_nothing_accumulated()?;
            self.run.loss_scale = Some(LossScale::START);
        }
        Ok(self.skipping_non_finite())
    }

    /// Keeps each new moment in a byte for each value, in place of four. That of an f64 variable, or of one
    /// with fewer than 4,096 values, stays whole, and so does one that exists already.
    pub fn with_8_bit_moments(mut self) -> Self {
        self.run.moments_in_bytes = true;
        self
    }

    /// The hyperparameters of the first group.
    pub fn params(&self) -> &P {
        &self.groups[0].params
    }

    /// Replaces the hyperparameters of the first group. The next step checks them.
    pub fn set_params(&mut self, params: P) {
        self.groups[0].params = params;
    }

    /// The schedule of the learning rate, which is constant unless one was set or loaded.
    pub fn schedule(&self) -> Schedule {
        self.run.schedule
    }

    /// How many steps it has taken, without the skipped ones.
    pub fn steps(&self) -> usize {
        self.run.steps as usize
    }

    /// How many steps it has skipped.
    pub fn skipped_steps(&self) -> usize {
        self.run.skipped_steps as usize
    }

    /// The learning rate that the first group will have in the next step.
    pub fn scheduled_learning_rate(&self) -> f64 {
        self.learning_rate() * self.run.schedule.factor(self.steps())
    }

    /// The norm of the last step's gradient before clipping, if an option had it measured.
    pub fn gradient_norm(&self) -> Option<f64> {
        self.run.last_norm
    }

    /// What the next loss is multiplied by: 1 without [`with_loss_scaling`](Self::with_loss_scaling).
    pub fn loss_scale(&self) -> f64 {
        self.run.loss_scale.map_or(1.0, |scale| scale.factor)
    }

    fn require_unscaled(&self) -> Result<()> {
        require!(
            Self::CHECK,
            self.run.loss_scale.is_none(),
            "step cannot tell whether these gradients were scaled; with loss scaling, expected backward_step or accumulate"
        );
        Ok(())
    }

    pub(super) fn require_some_gradient(&self, grads: &GradStore) -> Result<()> {
        require!(
            Self::CHECK,
            !self.slots.is_empty(),
            "the optimizer has no variables, so a step would train nothing; expected it to be made after the model, which fills the VarMap"
        );
        require!(
            Self::CHECK,
            self.slots.iter().any(|slot| grads.get(&slot.var).is_some()),
            "none of the optimizer's {} variables has a gradient, so a step would train nothing; expected a loss that is computed from them, outside no_grad and with no detach in between",
            self.slots.len()
        );
        Ok(())
    }

    pub(super) fn scaled(&self, loss: &Tensor) -> Result<Tensor> {
        self.run.loss_scale.map_or(Ok(loss.clone()), |scale| loss * scale.factor)
    }

    /// The position of each slot that has a gradient, and that gradient as kernels can read it while
    /// they change the variables.
    pub(super) fn checked(&self, grads: &GradStore) -> Result<BySlot<Tensor>> {
        let changing: HashSet<_> =
            self.slots.iter().map(|slot| storage_address(&slot.var)).collect();
        let mut gradients = Vec::new();
        for (at, Slot { var, accumulated, .. }) in self.slots.iter().enumerate() {
            let Some(gradient) = grads.get(var) else { continue };
            if accumulated.as_ref().is_none_or(|total| total.id() != gradient.id()) {
                Self::CHECK.float("a variable", var)?;
                Self::CHECK.parameter("a gradient", gradient, var)?;
                Self::CHECK.shape("a gradient", gradient, var.dims())?;
            }
            let mut gradient = gradient.detach().to_device(home(var.device()))?;
            if !gradient.is_contiguous() || changing.contains(&storage_address(&gradient)) {
                gradient = untracked(copy_of(&gradient)?, var.shape());
            }
            gradients.push((at, gradient));
        }
        Ok(gradients)
    }

    /// Steps by `factor` times `grads`, and calls `complete` with each variable before it reads that gradient.
    pub(super) fn update(
        &mut self,
        grads: &GradStore,
        factor: f64,
        complete: &dyn Fn(&Tensor) -> Result<()>,
    ) -> Result<()> {
        // All that can fail comes before the first change.
        let (gradients, updates) = self.ranks.group.agree(self.prepare(grads))?;
        let own: Vec<&Update> = updates.iter().map(|(_, update)| update).collect();
        let applied = match self.run.max_norm {
            Some(max_norm) => {
                let squares = self.ranks.squares(gradients.iter().map(|(_, gradient)| gradient))?;
                step::apply_clipped(&own, &squares, factor, max_norm).map(Some)
            }
            None => step::apply(&own, factor, complete).map(|()| None),
        };
        // A device may fail even so, and the others must not wait for that rank's values.
        self.run.last_norm = self.ranks.group.agree_or_part("the optimizer's update", applied)?;
        let is_skipped = self.run.last_norm.is_some_and(|norm| !norm.is_finite());
        self.run.loss_scale = self.run.loss_scale.map(|scale| scale.after_step(is_skipped));
        if is_skipped {
            self.run.skipped_steps += 1;
            return Ok(());
        }
        updates.into_iter().for_each(|(at, update)| self.slots[at].state = update.state);
        gradients.iter().for_each(|(at, _)| self.slots[*at].steps += 1);
        self.run.steps += 1;
        self.share_updates(gradients.iter().map(|(at, _)| *at))
    }

    /// The checked gradients, and the updates that this rank makes of them.
    fn prepare(&self, grads: &GradStore) -> Result<(BySlot<Tensor>, BySlot<Update>)> {
        self.groups.iter().try_for_each(|group| group.params.check(P::NAME))?;
        self.require_some_gradient(grads)?;
        let (gradients, scheduled) = (self.checked(grads)?, self.run.schedule.factor(self.steps()));
        let mut updates = Vec::new();
        for (at, gradient) in gradients.iter().filter(|(at, _)| self.ranks.updates(*at)).cloned() {
            let Slot { var, group, steps, state, .. } = &self.slots[at];
            let params = &self.groups[*group].params;
            let formula = params.with_lr(params.lr() * scheduled).formula(steps + 1);
            let state = state.completed(var, formula.moment_count(), self.run.moments_in_bytes)?;
            updates
                .push((at, Update { var: var.clone(), gradient, state, formula, step: steps + 1 }));
        }
        Ok((gradients, updates))
    }
}
