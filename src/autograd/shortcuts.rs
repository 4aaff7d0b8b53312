//! Keeps Candle's sort of a deep graph from overflowing the stack.
//!
//! `Tensor::backward` sorts by recursion, first argument first, and skips what it has seen. So the graph is cut
//! into tiers by depth, and the first proxy of a tier on any path also hangs from one that begins the tier below.
//! The sort then descends a tier at a time, and recurses about `depth / TIER + TIER` deep.

use candle_core::Tensor;

const TIER: usize = 256;

/// Where a node lies in the graph. That of a variable is the default.
#[derive(Default)]
pub(super) struct Depth {
    /// The ops on the longest path from a variable to it.
    ops: usize,
    /// The proxy with which that path enters the node's tier, unless that is the lowest.
    entrance: Option<Tensor>,
}

impl Depth {
    /// What the proxy of a node with these inputs should hang from before them.
    pub fn shortcut<'a>(inputs: &[&'a Self]) -> Option<&'a Tensor> {
        let tier = Self::ops_above(inputs) / TIER;
        inputs.iter().find(|input| input.ops / TIER + 1 == tier)?.entrance.as_ref()
    }

    /// That of the node with these inputs and this proxy.
    pub fn above(inputs: &[&Self], proxy: &Tensor) -> Self {
        let ops = Self::ops_above(inputs);
        let deepest = inputs.iter().find(|input| input.ops + 1 == ops);
        let entrance = match ops % TIER {
            0 => Some(proxy.clone()),
            _ => deepest.and_then(|input| input.entrance.clone()),
        };
        Self { ops, entrance }
    }

    fn ops_above(inputs: &[&Self]) -> usize {
        1 + inputs.iter().map(|input| input.ops).max().unwrap_or(0)
    }
}
