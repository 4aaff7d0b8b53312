//! An optimizer whose steps all ranks of a [`Group`] take together.

use std::cmp::Reverse;

use candle_core::{Result, Tensor, Var};
use candle_nn::VarMap;

use super::Driver;
use super::driver::Run;
use super::ranks::Ranks;
use super::rule::Rule;
use crate::base::{compute_dtype, float_variables, require};
use crate::distributed::Group;
use crate::primitives::step::State;
use crate::primitives::{checks, home, zeros};

impl<P: Rule> Driver<P> {
    /// On every rank: makes this one optimizer of the whole group, and gives all of `vars` the values that
    /// they have on rank 0. Models that differ are an error.
    ///
    /// From then on `step`, `backward_step`, [`step_accumulated`](Self::step_accumulated), [`save`](Self::save)
    /// and [`load`](Self::load) are called on every rank. A step takes the mean gradient of all ranks' tokens,
    /// where the first two count a rank as one token. A variable with a gradient on any rank is stepped on all.
    pub fn across(mut self, group: &Group, vars: &VarMap) -> Result<Self> {
        let named = float_variables(vars);
        let model: Vec<_> = named
            .iter()
            .map(|(name, var)| (name, var.dims(), var.dtype(), var.device().is_cuda()))
            .collect();
        let names = self
            .require_can_join(group, &named)
            .and_then(|()| self.names(&format!("{}::across", P::NAME), vars));
        let mut slots: Vec<_> = group
            .meet("the model's variables", model, names)?
            .into_iter()
            .zip(self.slots)
            .collect();
        slots.sort_by(|a, b| a.0.cmp(&b.0));
        let trained: Vec<_> = slots.iter().map(|(name, _)| name).collect();
        group.require_same("the variables that are trained", trained)?;
        self.slots = slots.into_iter().map(|(_, slot)| slot).collect();
        self.ranks = Ranks {
            group: group.clone(),
            serial: group.note_optimizer(),
            sorted: self.slots.len(),
            owners: None,
        };
        self.require_same_state()?;
        group.broadcast(&named.iter().map(|(_, var)| (var.as_tensor(), 0)).collect::<Vec<_>>())?;
        Ok(self)
    }

    fn require_can_join(&self, group: &Group, named: &[(String, Var)]) -> Result<()> {
        require!(
            Self::CHECK,
            self.ranks.owners.is_none(),
            "the state is split already, expected `across` before `with_split_state`"
        );
        let mut sent = named.iter().filter(|_| group.size() > 1);
        sent.try_for_each(|(name, var)| Self::CHECK.float(name, var))
    }

    /// After [`across`](Self::across): each variable's state is kept, and its update made, by one rank, which
    /// then sends the others the new values. The results are the same, and so is a saved file.
    pub fn with_split_state(mut self) -> Self {
        let mut largest_first: Vec<usize> = (0..self.slots.len()).collect();
        largest_first.sort_by_key(|&at| Reverse(self.slots[at].var.elem_count()));
        let (mut loads, mut owners) = (vec![0; self.ranks.group.size()], vec![0; self.slots.len()]);
        for at in largest_first {
            owners[at] = (0..loads.len()).min_by_key(|&rank| loads[rank]).unwrap_or(0);
            loads[owners[at]] += self.slots[at].var.elem_count();
        }
        self.ranks.owners = Some(owners);
        let others = self.slots.iter_mut().enumerate().filter(|(at, _)| !self.ranks.updates(*at));
        others.for_each(|(_, slot)| slot.state = State::default());
        self
    }

    /// Adds up what the ranks have accumulated. `own` is the outcome of this rank's part of the step.
    pub(super) fn exchange(&mut self, own: Result<()>) -> Result<()> {
        let _span = tracing::trace_span!("step", op = "exchange").entered();
        let group = self.ranks.group.clone();
        let own = own.and_then(|()| {
            require!(
                Self::CHECK,
                self.slots.len() == self.ranks.sorted,
                "a variable was added after `across`, expected all variables to be added before it"
            );
            checks::settle()
        });
        group.meet("the optimizer's step, with its settings", self.shared_settings(), own)?;
        let has_gradient = self.slots.iter().map(|slot| f64::from(slot.accumulated.is_some()));
        let counts: Vec<f64> = has_gradient.chain([self.run.accumulated_tokens as f64]).collect();
        let counts = group.sum_of("the optimizer's counts", &counts)?;
        let mut missing = self
            .slots
            .iter_mut()
            .zip(&counts)
            .filter(|(slot, ranks)| **ranks > 0.0 && slot.accumulated.is_none());
        group.agree(missing.try_for_each(|(slot, _)| {
            let var = &slot.var;
            slot.accumulated =
                Some(zeros(var.dims(), compute_dtype(var.dtype()), home(var.device()))?);
            Ok(())
        }))?;
        self.run.accumulated_tokens = counts[self.slots.len()] as u64;
        group.sum_tensors(
            &self.slots.iter().filter_map(|slot| slot.accumulated.as_ref()).collect::<Vec<_>>(),
        )
    }

    /// With split state, sends the variables at these positions from their owners.
    pub(super) fn share_updates(&self, positions: impl Iterator<Item = usize>) -> Result<()> {
        let sent: Vec<(&Tensor, usize)> = positions
            .filter_map(|at| Some((self.slots[at].var.as_tensor(), self.ranks.owner(at)?)))
            .collect();
        self.ranks.group.broadcast(&sent)
    }

    /// Each rank may have read a file of its own, and with other state it would take other steps.
    pub(super) fn require_same_state(&self) -> Result<()> {
        if self.ranks.owners.is_some() {
            return Ok(());
        }
        let tensors = self.slots.iter().flat_map(|slot| slot.state.tensors());
        self.ranks.group.require_same_tensors("the optimizer's state", tensors)
    }

    /// All that would let the ranks drift apart if it differed.
    fn shared_settings(&self) -> String {
        let numbers: Vec<_> = self.groups.iter().map(|group| group.params.numbers()).collect();
        let slots: Vec<_> = self.slots.iter().map(|slot| (slot.group, slot.steps)).collect();
        let run = Run { accumulated_tokens: 0, last_norm: None, ..self.run.clone() };
        format!("{} {numbers:?} {slots:?} {run:?} {:?}", self.ranks.serial, self.ranks.owners)
    }
}
