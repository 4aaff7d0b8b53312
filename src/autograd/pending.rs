//! The gradients that a pass has found and not yet passed on.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Result;

use super::gradient::Gradient;
use super::node::{Node, Source};
use crate::base::Moment;

#[derive(Default)]
pub(super) struct Pending {
    sums: BTreeMap<Moment, (Arc<Node>, Gradient)>,
    /// Whether the caller takes the gradients of variables as [`Factors`](super::Factors).
    holds_factors: bool,
}

impl Pending {
    pub fn new(holds_factors: bool) -> Self {
        Self { sums: BTreeMap::new(), holds_factors }
    }

    /// Adds `gradient` to what `node` has. The first is taken as it is, with no zeros to add it to.
    pub fn add(&mut self, node: &Arc<Node>, gradient: Gradient) -> Result<()> {
        let is_variable = node.variable().is_some();
        let sum = match (self.take(node), gradient) {
            (Some(earlier), gradient) => earlier.plus(gradient)?,
            (None, Gradient::Factors(factors))
                if is_variable && self.holds_factors && factors.are_worth_holding() =>
            {
                Gradient::Factors(factors)
            }
            // A variable waits until the end, and must not hold a larger tensor meanwhile.
            (None, gradient) if is_variable => gradient.into_own()?,
            (None, gradient @ (Gradient::Factors(_) | Gradient::Sparse(_))) => gradient.dense()?,
            (None, gradient) => gradient,
        };
        self.sums.insert(node.made, (Arc::clone(node), sum));
        Ok(())
    }

    pub fn take(&mut self, node: &Node) -> Option<Gradient> {
        self.sums.remove(&node.made).map(|(_, gradient)| gradient)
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
