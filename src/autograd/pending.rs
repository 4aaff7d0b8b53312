//! The gradients that a pass has found and not yet passed on.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Result;

use super::gradient::Gradient;
use super::node::{Node, Source};
use crate::base::Moment;

/// How the caller takes the gradients of variables.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Delivery {
    /// In any tensor, which it only reads.
    #[default]
    Lent,
    /// Each in a storage of its own.
    Owned,
    /// The same, or as [`Factors`](super::Factors) where that saves memory.
    OwnedOrFactors,
}

#[derive(Default)]
pub(super) struct Pending {
    sums: BTreeMap<Moment, (Arc<Node>, Gradient)>,
    delivery: Delivery,
}

impl Pending {
    pub fn new(delivery: Delivery) -> Self {
        Self { sums: BTreeMap::new(), delivery }
    }

    /// Adds `gradient` to what `node` has. The first is taken as it is, with no zeros to add it to.
    pub fn add(&mut self, node: &Arc<Node>, gradient: Gradient) -> Result<()> {
        let delivery = if node.variable().is_some() { self.delivery } else { Delivery::Lent };
        let sum = match (self.take(node.made), gradient) {
            (Some(earlier), gradient) => earlier.plus(gradient)?,
            (None, Gradient::Factors(factors))
                if delivery == Delivery::OwnedOrFactors && factors.are_worth_holding() =>
            {
                Gradient::Factors(factors)
            }
            (None, gradient) if delivery != Delivery::Lent => gradient.into_own()?,
            (None, gradient @ (Gradient::Factors(_) | Gradient::Sparse(_))) => gradient.dense()?,
            (None, gradient) => gradient,
        };
        self.sums.insert(node.made, (Arc::clone(node), sum));
        Ok(())
    }

    pub fn take(&mut self, made: Moment) -> Option<Gradient> {
        self.sums.remove(&made).map(|(_, gradient)| gradient)
    }

    /// Only later nodes can add to a node's gradient, so that of the latest is complete.
    pub fn take_latest(&mut self) -> Option<(Arc<Node>, Gradient)> {
        self.sums.pop_last().map(|(_, latest)| latest)
    }

    /// Runs the backward of `node`, and gives each input its share.
    pub fn pass_on(&mut self, node: &Node, gradient: Gradient) -> Result<()> {
        let Source::Op(backward) = &node.source else { return Ok(()) };
        for (input, share) in node.inputs.0.iter().zip(backward(gradient)?) {
            if let (Some(input), Some(share)) = (input, share) {
                self.add(input, share)?;
            }
        }
        Ok(())
    }
}
