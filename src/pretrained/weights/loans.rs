//! The adapters that have been put on a model's weights. Until one is merged, the weights alone are not
//! the model that was trained.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use candle_core::{Result, Tensor};

use super::CHECK;
use crate::base::{Moment, has_changed_since, require};
use crate::ops::adapter::AdapterSet;

#[derive(Default)]
pub(crate) struct Loans {
    borrowers: Vec<Weak<AdapterSet>>,
    /// Also true if that adapter has been dropped.
    latest_is_unmerged: bool,
    /// The variables of the latest merge, whose values were copied at that moment.
    copied: Option<(Moment, Vec<Tensor>)>,
}

impl Loans {
    pub fn lend(&mut self, set: &Arc<AdapterSet>) {
        self.borrowers.retain(|borrower| borrower.strong_count() > 0);
        self.borrowers.push(Arc::downgrade(set));
        self.latest_is_unmerged = true;
    }

    /// The weights are to train by themselves, so an adapter that is gone no longer counts.
    pub fn forget_dropped(&mut self) {
        self.latest_is_unmerged &=
            self.borrowers.last().is_some_and(|latest| latest.strong_count() > 0);
    }

    pub fn note_merge(&mut self, copied: Vec<Tensor>) {
        self.latest_is_unmerged = false;
        self.copied = Some((Moment::now(), copied));
    }

    pub fn require_all_merged(&self) -> Result<()> {
        let mut alive = self.borrowers.iter().filter_map(Weak::upgrade);
        require!(
            CHECK,
            !self.latest_is_unmerged && alive.all(|set| set.is_merged.load(Ordering::SeqCst)),
            "these weights have a LoRA that is not merged into them, expected `Lora::merge` first; `Lora::save` writes the adapter alone"
        );
        let has_moved = |(moment, copied): &(Moment, Vec<Tensor>)| {
            copied.iter().any(|variable| has_changed_since(*moment, variable))
        };
        require!(
            CHECK,
            !self.copied.as_ref().is_some_and(has_moved),
            "a LoRA's modules have changed since its merge, expected a model that is built again from these weights for further training"
        );
        Ok(())
    }
}
