//! Keeps Candle's sort of a deep graph from overflowing the stack.
//!
//! `Tensor::backward` sorts by recursion, first argument first, and skips what it has seen. So the graph is cut into
//! tiers by depth. An *entrance* is a node with an input in the tier below, and its proxy also hangs from the
//! entrances that lead to that input. The sort then descends a tier at a time, on every path.

use std::collections::HashSet;

use candle_core::Tensor;

const TIER: usize = 256;
/// A node that more entrances lead to stands in for them.
const MAX_ENTRANCES: usize = 8;

/// Where a node lies in the graph. That of a variable is the default.
#[derive(Default)]
pub(super) struct Depth {
    /// The ops on the longest path from a variable to it.
    ops: usize,
    /// The proxies of the nearest entrances of its tier that lead to it.
    entrances: Vec<Tensor>,
}

impl Depth {
    /// What the proxy of a node with these inputs should hang from before them.
    pub fn shortcuts(inputs: &[&Self]) -> Vec<Tensor> {
        let tier = Self::ops_above(inputs) / TIER;
        Self::entrances_of(inputs.iter().filter(|input| input.tier() + 1 == tier))
    }

    /// That of the node with these inputs and this proxy.
    pub fn above(inputs: &[&Self], proxy: &Tensor) -> Self {
        let ops = Self::ops_above(inputs);
        let is_entrance = inputs.iter().any(|input| input.tier() + 1 == ops / TIER);
        if !is_entrance {
            let in_tier = inputs.iter().filter(|input| input.tier() == ops / TIER);
            let inherited = Self::entrances_of(in_tier);
            if inherited.len() <= MAX_ENTRANCES {
                return Self { ops, entrances: inherited };
            }
        }
        Self { ops, entrances: vec![proxy.clone()] }
    }

    fn tier(&self) -> usize {
        self.ops / TIER
    }

    fn ops_above(inputs: &[&Self]) -> usize {
        1 + inputs.iter().map(|input| input.ops).max().unwrap_or(0)
    }

    fn entrances_of<'a>(nodes: impl Iterator<Item = &'a &'a Self>) -> Vec<Tensor> {
        let mut seen = HashSet::new();
        let entrances = nodes.flat_map(|node| &node.entrances);
        entrances.filter(|entrance| seen.insert(entrance.id())).cloned().collect()
    }
}
