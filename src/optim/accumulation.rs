//! One step from several micro-batches.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

use super::Driver;
use super::driver::Slot;
use super::rule::Rule;
use crate::base::{compute_dtype, require};
use crate::op::StepGradients;
use crate::primitives::gradients::{self, Addition};
use crate::primitives::zeros;

impl<P: Rule> Driver<P> {
    /// Runs backward, and adds the gradients to those of earlier micro-batches, in place and in f32 or f64.
    ///
    /// `loss` is a mean over `tokens` things: the targets that are not ignored, or the samples. Each
    /// micro-batch is weighted by that count, so [`step_accumulated`](Self::step_accumulated) takes the
    /// step of one large batch. A micro-batch of no tokens adds nothing.
    pub fn accumulate(&mut self, loss: &Tensor, tokens: usize) -> Result<()> {
        // Shared statistics mix the ranks' gradients within backward, so each must have its weight by then.
        let weighs_first = self.ranks.group.shares_statistics();
        if tokens == 0 && !weighs_first {
            return Ok(());
        }
        let (loss, weight) = match weighs_first {
            true => ((self.scaled(loss)? * tokens as f64)?, 1.0),
            false => (self.scaled(loss)?, tokens as f64),
        };
        let grads = StepGradients::of(&loss, std::iter::empty())?;
        self.add(&grads.store, weight, tokens, &|var| grads.complete(var))
    }

    /// Adds `weight` times `grads`, and calls `complete` with each variable before it reads that gradient.
    pub(super) fn add(
        &mut self,
        grads: &GradStore,
        weight: f64,
        tokens: usize,
        complete: &dyn Fn(&Tensor) -> Result<()>,
    ) -> Result<()> {
        let Some(all_tokens) = self.run.accumulated_tokens.checked_add(tokens as u64) else {
            candle_core::bail!("{}: tokens is {tokens}, expected a total below 2^64", P::NAME)
        };
        let (mut positions, mut additions) = (Vec::new(), Vec::new());
        for (at, gradient) in self.checked(grads)? {
            let Slot { var, accumulated, .. } = &self.slots[at];
            let new = || zeros(var.dims(), compute_dtype(var.dtype()), gradient.device());
            let total = accumulated.clone().map_or_else(new, Ok)?;
            positions.push(at);
            additions.push(Addition { var, gradient, total });
        }
        gradients::accumulate(&additions, weight, complete)?;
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
