//! One step from several micro-batches.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

use super::Driver;
use super::driver::Slot;
use super::rule::Rule;
use crate::autograd::StepGradients;
use crate::base::{compute_dtype, require};
use crate::primitives::gradients::{self, Addition};
use crate::primitives::zeros;

/// What a micro-batch's gradients are multiplied by. With no tokens, they are only those that other ranks have sent.
fn weight_of(tokens: usize) -> f64 {
    tokens.max(1) as f64
}

impl<P: Rule> Driver<P> {
    /// Runs backward, and adds the gradients to those of earlier micro-batches, in place and in f32 or f64.
    ///
    /// `loss` is a mean over `tokens` things: the targets that are not ignored, or the samples. Each
    /// micro-batch is weighted by that count, so [`step_accumulated`](Self::step_accumulated) takes the
    /// step of one large batch. A micro-batch of no tokens adds nothing. Any other must reach at least one
    /// of the optimizer's variables.
    pub fn accumulate(&mut self, loss: &Tensor, tokens: usize) -> Result<()> {
        match tokens {
            1.. => self.add_loss(loss, tokens, Self::require_some_gradient),
            // The other ranks' losses still depend on this one's samples.
            0 if self.ranks.group.shares_statistics() => {
                self.add_loss(&(loss * 0.0)?, 0, |_, _| Ok(()))
            }
            0 => Ok(()),
        }
    }

    /// Runs backward, and adds the gradients if they pass `check`.
    pub(super) fn add_loss(
        &mut self,
        loss: &Tensor,
        tokens: usize,
        check: fn(&Self, &GradStore) -> Result<()>,
    ) -> Result<()> {
        let (loss, group) = (self.scaled(loss)?, &self.ranks.group);
        let grads =
            group.weighing(weight_of(tokens), || StepGradients::of(&loss, std::iter::empty()))?;
        check(self, &grads.store)?;
        self.add(&grads.store, tokens, &|var| grads.gives_up(var), &|var| grads.complete(var))
    }

    /// Adds `grads` with the weight of `tokens`. It may keep the gradient of a variable that `is_given_up`, and
    /// calls `complete` with each variable before it reads that gradient.
    pub(super) fn add(
        &mut self,
        grads: &GradStore,
        tokens: usize,
        is_given_up: &dyn Fn(&Tensor) -> bool,
        complete: &dyn Fn(&Tensor) -> Result<()>,
    ) -> Result<()> {
        let Some(all_tokens) = self.run.accumulated_tokens.checked_add(tokens as u64) else {
            candle_core::bail!("{}: tokens is {tokens}, expected a total below 2^64", P::NAME)
        };
        let (mut positions, mut additions) = (Vec::new(), Vec::new());
        for (at, gradient) in self.checked(grads)? {
            let Slot { var, accumulated, .. } = &self.slots[at];
            let wide = compute_dtype(var.dtype());
            let (total, gradient) = match accumulated {
                Some(total) => (total.clone(), Some(gradient)),
                None if is_given_up(var) && gradient.dtype() == wide => (gradient, None),
                None => (zeros(var.dims(), wide, gradient.device())?, Some(gradient)),
            };
            positions.push(at);
            additions.push(Addition { var, gradient, total });
        }
        gradients::accumulate(&additions, weight_of(tokens), complete)?;
        let totals: Vec<Tensor> = additions.into_iter().map(|addition| addition.total).collect();
        for (at, total) in positions.into_iter().zip(totals) {
            self.slots[at].accumulated = Some(total);
        }
        self.run.accumulated_tokens = all_tokens;
        Ok(())
    }

    /// Steps by the mean gradient of the accumulated tokens, and forgets them. With none it does nothing.
    pub fn step_accumulated(&mut self) -> Result<()> {
        if self.ranks.is_parallel() { self.step_together(Ok(())) } else { self.step_by_totals() }
    }

    /// `own` is how this rank's backward went. After an error the totals may be half summed, so all ranks drop them.
    pub(super) fn step_together(&mut self, own: Result<()>) -> Result<()> {
        let outcome = self.exchange(own).and_then(|()| self.step_by_totals());
        self.clear_accumulated();
        outcome
    }

    fn step_by_totals(&mut self) -> Result<()> {
        if self.run.accumulated_tokens == 0 {
            return Ok(());
        }
        let mut totals = GradStore::default();
        for Slot { var, accumulated, .. } in &self.slots {
            accumulated.iter().for_each(|total| drop(totals.insert(var, total.clone())));
        }
        self.update(&totals, self.accumulated_factor(), &|_| Ok(()))?;
        self.clear_accumulated();
        Ok(())
    }

    /// A copy of the gradients that [`step_accumulated`](Self::step_accumulated) would use, before clipping.
    /// In a group, they are this rank's alone.
    pub fn accumulated(&self) -> Result<GradStore> {
        let (vars, mut means): (Vec<_>, Vec<_>) = self
            .slots
            .iter()
            .filter_map(|slot| Some((&slot.var, slot.accumulated.clone()?)))
            .unzip();
        gradients::scale(&mut means, self.accumulated_factor())?;
        let mut store = GradStore::default();
        for (var, mean) in vars.into_iter().zip(means) {
            store.insert(var, mean.to_device(var.device())?);
        }
        Ok(store)
    }

    /// Forgets what has been accumulated, and frees its memory.
    pub fn clear_accumulated(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.accumulated = None);
        self.run.accumulated_tokens = 0;
    }

    fn accumulated_factor(&self) -> f64 {
        1.0 / (self.run.accumulated_tokens as f64 * self.loss_scale())
    }

    pub(super) fn require_nothing_accumulated(&self) -> Result<()> {
        let tokens = self.run.accumulated_tokens;
        require!(
            Self::CHECK,
            tokens == 0,
            "the gradients of {tokens} tokens are accumulated, expected step_accumulated or clear_accumulated first"
        );
        Ok(())
    }
}
