//! Moves what an adapter has learnt into its base.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use candle_core::{Result, Tensor, bail};

use super::{Lora, State, overwrite};
use crate::base::quantized::type_of;
use crate::base::{compute_dtype, lock, require, storage_address};
use crate::no_grad;
use crate::ops::adapter::{Adapter, CHECK};
use crate::pretrained::Weights;
use crate::primitives::gradients::Squares;
use crate::primitives::{converted, widened};

/// The most that rounding to a half type may add to the updates, as a share of their norm.
const MAX_ROUNDING: f64 = 0.25;

impl Lora<'_> {
    /// Adds each update into the base's weight, in place, and copies the modules that trained in full. The
    /// model then gives the same results at the base's speed, and [`Weights::save`](crate::pretrained::Weights::save)
    /// writes it. To train further, build the model again from the base.
    ///
    /// A tied head that was adapted apart from its table gets a weight of its own. It is an error, which
    /// changes nothing, if another `Lora` still uses the base, or if half weights are too coarse for the update.
    pub fn merge(&self) -> Result<()> {
        let state = lock(&self.state);
        state.require_complete()?;
        let (apart, copied) = (state.heads_apart(), state.keys_to_copy()?);
        let mut new_homes = Vec::new();
        for &key in &apart {
            let Some(home) = Weights::behind(&self.base.root(), key) else {
                bail!(
                    "{}: {key} no longer equals the table that it is tied to, expected a `Weights` as the base, which can give it a tensor of its own",
                    CHECK.0
                )
            };
            new_homes.push((key, home));
        }
        state.require_float_weights(&apart, &copied)?;
        state.require_sole_user(&copied)?;
        no_grad(|| state.require_fine_weights())?;

        // First those that need their table as it is now.
        for (key, (weights, key_there)) in new_homes {
            let adapter = state.adapters.get(key);
            let values =
                adapter.map_or(Ok(state.handed_out[key].clone()), |adapter| rounded(adapter))?;
            let untied = lock(&weights.state).untie(&key_there, &values)?;
            if let Some(adapter) = adapter.filter(|adapter| !adapter.weight.is_variable()) {
                adapter.retire(&untied.detach());
            }
        }
        for (key, adapter) in &state.adapters {
            if adapter.has_updates() && !apart.contains(&key) {
                overwrite(&adapter.weight, &rounded(adapter)?)?;
            }
            adapter.retire(&adapter.weight);
        }
        for &key in copied.iter().filter(|key| !apart.contains(key)) {
            overwrite(&state.borrowed[key], &state.handed_out[key])?;
        }
        state.set.is_merged.store(true, Ordering::SeqCst);
        if let Some(weights) = &state.weights {
            let own = state.own.keys().map(|key| state.handed_out[key].clone());
            lock(&weights.state).loans.note_merge(own.collect());
        }
        Ok(())
    }
}

fn rounded(adapter: &Adapter) -> Result<Tensor> {
    converted(&no_grad(|| adapter.merged_weight())?, adapter.weight.dtype())
}

impl State {
    /// The keys that are tied in the base, and not in the adapted model.
    fn heads_apart(&self) -> Vec<&String> {
        let is_apart = |key: &&String| {
            self.borrowed.contains_key(*key) && self.table_of(key).is_some() && !self.is_shared(key)
        };
        self.ties.keys().filter(is_apart).collect()
    }

    fn keys_to_copy(&self) -> Result<Vec<&String>> {
        let keys: Vec<_> = self.own.keys().filter(|key| self.differs_from_base(key)).collect();
        match keys.iter().find(|key| !self.borrowed.contains_key(**key)) {
            Some(key) => bail!(
                "{}: the base has no {key} of the adapter's shape to merge into; expected it there, as `Weights::initialize` would make it",
                CHECK.0
            ),
            None => Ok(keys),
        }
    }

    fn require_float_weights(&self, apart: &[&String], copied: &[&String]) -> Result<()> {
        let adapted = self.adapters.iter().filter(|(_, adapter)| adapter.has_updates());
        let mut written = adapted.map(|(key, _)| key).chain(apart.iter().chain(copied).copied());
        match written.find(|key| self.borrowed.get(*key).and_then(type_of).is_some()) {
            Some(key) => bail!(
                "{}: {key} is quantized, which would round the update away; expected the adapter saved and merged into a base in floats",
                CHECK.0
            ),
            None => Ok(()),
        }
    }

    fn require_sole_user(&self, copied: &[&String]) -> Result<()> {
        let adapted = self.adapters.values().filter(|adapter| adapter.has_updates());
        let keys = adapted.map(|adapter| &adapter.key).chain(copied.iter().copied());
        let written: Vec<&Tensor> = keys.filter_map(|key| self.borrowed.get(key)).collect();
        require!(
            CHECK,
            written.iter().all(|tensor| tensor.is_contiguous()),
            "a weight of the base is a strided view, expected contiguous weights to merge into"
        );
        let written: BTreeSet<usize> = written.into_iter().map(storage_address).collect();
        let other = Adapter::all().into_iter().find(|other| {
            !Arc::ptr_eq(&other.set, &self.set)
                && !other.set.is_merged.load(Ordering::SeqCst)
                && written.contains(&storage_address(&other.weight))
        });
        match other {
            Some(other) => bail!(
                "{}: another LoRA uses {} of this base, and would change with it; expected that LoRA and its model to be dropped first",
                CHECK.0,
                other.key
            ),
            None => Ok(()),
        }
    }

    fn require_fine_weights(&self) -> Result<()> {
        let (mut updates, mut roundings) = (0.0, 0.0);
        for adapter in self.adapters.values().filter(|adapter| adapter.has_updates()) {
            let dtype = adapter.weight.dtype();
            if dtype == compute_dtype(dtype) {
                continue;
            }
            let exact = adapter.merged_weight()?;
            let squared_distance = |other: &Tensor| -> Result<f64> {
                Ok(Squares::of([&(&exact - widened(other)?)?])?.norm()?.powi(2))
            };
            updates += squared_distance(&adapter.weight)?;
            roundings += squared_distance(&converted(&exact, dtype)?)?;
        }
        require!(
            CHECK,
            roundings <= MAX_ROUNDING.powi(2) * updates,
            "rounding to half weights would change the update by {:.0}%, expected at most {:.0}%; save the adapter, and merge it into a base in f32",
            100.0 * (roundings / updates).sqrt(),
            100.0 * MAX_ROUNDING
        );
        Ok(())
    }
}
