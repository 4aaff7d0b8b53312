//! An optimizer's place in its [`Group`].

use candle_core::{Result, Tensor};

use crate::distributed::Group;
use crate::primitives::gradients::Squares;

#[derive(Clone, Debug, Default)]
pub(super) struct Ranks {
    pub group: Group,
    /// Which of the group's optimizers this is.
    pub serial: u64,
    /// How many slots were put in the order of their names.
    pub sorted: usize,
    /// With split state, the rank that updates each slot.
    pub owners: Option<Vec<usize>>,
}

impl Ranks {
    pub fn is_parallel(&self) -> bool {
        self.group.size() > 1
    }

    pub fn owner(&self, slot: usize) -> Option<usize> {
        self.owners.as_ref()?.get(slot).copied()
    }

    pub fn updates(&self, slot: usize) -> bool {
        self.owner(slot).is_none_or(|owner| owner == self.group.rank())
    }

    /// The squares of gradients that all ranks have. CPUs of different kinds add them up in different orders, so
    /// all take the norm of rank 0.
    pub fn squares<'a>(&self, gradients: impl Iterator<Item = &'a Tensor>) -> Result<Squares> {
        if !self.is_parallel() {
            return Squares::of(gradients);
        }
        let own = if self.group.rank() == 0 {
            Squares::of(gradients).and_then(|squares| squares.norm())
        } else {
            Ok(0.0)
        };
        let [norm] = self.group.sum([self.group.agree(own)?])?;
        Squares::of_norm(norm)
    }
}
