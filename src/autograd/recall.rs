//! What a thread remembers from one adoption to the next, so that a loop does not walk its whole history at
//! every step.
//!
//! Nodes live only as long as an output of the crate's ops needs them. A loop that samples from an RNN drops
//! that output at each step and keeps the state, so its nodes would be made again and again. A chain of masks
//! is tracked by Candle, but has no nodes at all.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use candle_core::Tensor;

use super::candle_graph::CandleGraph;
use super::node::Node;
use crate::base::Moment;

/// A walk over fewer tensors is cheap enough to repeat.
const LONG_WALK: usize = 64;
/// A training step may well adopt its graph a few times. It must not keep that into the next step.
const REPEATS: usize = 8;
const MOST_WALKS: usize = 16;
const MOST_KEPT: usize = 64;
const MOST_CONSTANTS: usize = 4096;

#[derive(Default)]
pub(super) struct Recall {
    constants: BTreeSet<Moment>,
    /// Long walks, each by the tensor in its middle.
    walks: BTreeMap<Moment, Walk>,
    kept: BTreeMap<Moment, (Held, Arc<Node>)>,
}

struct Walk {
    latest: Moment,
    /// How many earlier walks went over the same tensors.
    repeats: usize,
}

/// The tensor of a node, and how many references to it the node has.
pub(super) struct Held {
    pub tensor: Tensor,
    pub by_node: usize,
}

thread_local! {
    static OF_THIS_THREAD: RefCell<Recall> = RefCell::default();
}

impl Recall {
    /// Lends `work` this thread's, after letting go of the nodes whose tensors the user has dropped.
    pub fn with<T>(candle: CandleGraph, work: impl FnOnce(&mut Self) -> T) -> T {
        // No borrow may span the work, since freeing a node can run users' code.
        let mut recall = OF_THIS_THREAD.try_with(RefCell::take).unwrap_or_default();
        // The latest first, since those hold the earlier ones.
        for made in recall.kept.keys().rev().copied().collect::<Vec<_>>() {
            let (Held { tensor, by_node }, _) = &recall.kept[&made];
            if candle.references_to(tensor) <= 1 + by_node {
                recall.kept.remove(&made);
            }
        }
        let outcome = work(&mut recall);
        drop(OF_THIS_THREAD.try_with(|own| own.replace(recall)));
        outcome
    }

    pub fn is_constant(&self, made: Moment) -> bool {
        self.constants.contains(&made)
    }

    /// Takes those of one walk, the earliest first.
    pub fn note_constants(&mut self, constants: &[Moment]) {
        let latest = &constants[constants.len().saturating_sub(MOST_CONSTANTS)..];
        if self.constants.len() + latest.len() > MOST_CONSTANTS {
            self.constants.clear();
        }
        self.constants.extend(latest);
    }

    /// Notes a walk over `tensors`. If it has been made too often, this returns where the last such walk began.
    pub fn note_walk<T>(&mut self, tensors: &BTreeMap<Moment, T>) -> Option<Moment> {
        if tensors.len() < LONG_WALK {
            return None;
        }
        let repeated = self.walks.keys().copied().rfind(|middle| tensors.contains_key(middle));
        let repeats = match repeated.and_then(|middle| self.walks.remove(&middle)) {
            Some(earlier) if earlier.repeats == REPEATS => return Some(earlier.latest),
            Some(earlier) => earlier.repeats + 1,
            None => 0,
        };
        let (middle, latest) =
            (tensors.keys().nth(tensors.len() / 2)?, tensors.keys().next_back()?);
        self.walks.insert(*middle, Walk { latest: *latest, repeats });
        if self.walks.len() > MOST_WALKS {
            self.walks.pop_first();
        }
        None
    }

    /// Keeps these nodes alive for as long as their tensors are.
    pub fn keep(&mut self, nodes: Vec<(Arc<Node>, Held)>) {
        self.kept.extend(nodes.into_iter().map(|(node, held)| (node.made, (held, node))));
        while self.kept.len() > MOST_KEPT {
            self.kept.pop_first();
        }
    }
}
