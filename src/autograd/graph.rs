//! Builds the crate's graph. Its own ops add their nodes as they run. Candle's ops are adopted when one
//! of the crate's ops takes their result, or when a pass starts from it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use candle_core::{Result, Shape, Storage, Tensor};

use super::bridge;
use super::candle_graph::CandleGraph;
use super::gradient::Gradients;
use super::node::{Backward, InputChain, Inputs, Listing, Node, Source};
use super::rules::{Reader, Rule, SpotChecks};
use super::upstream::Upstream;
use crate::base::Moment;
use crate::base::pauses::{self, Activity, Pauses};
use crate::primitives::untracked;

/// Candle frees a chain of its ops by recursion. From this depth on, a node holds its tensor, so that the
/// chain is freed with the nodes, a link at a time.
const DEEP: usize = 128;

/// Makes `storage` a tensor that depends on `inputs`. `backward` maps its gradient to theirs. If all are
/// constants, `backward` is dropped with all that it holds.
pub(crate) fn attach(
    name: &'static str,
    inputs: &[Tensor],
    storage: Storage,
    shape: Shape,
    backward: impl Fn(&Upstream) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let backward = Box::new(move |gradient| backward(&Upstream::new(gradient)?));
    attach_to_nodes(name, nodes_of(inputs)?, (storage, shape), backward)
}

pub(super) fn attach_to_nodes(
    name: &'static str,
    inputs: Inputs,
    result: (Storage, Shape),
    backward: Backward,
) -> Result<Tensor> {
    if inputs.iter().all(Option::is_none) {
        return Ok(untracked(result.0, result.1));
    }
    let (candle, slot) = (CandleGraph::checked()?, Arc::new(OnceLock::new()));
    let mut output = None;
    let node = new_node(candle, inputs, backward, 0, |proxy| {
        Moment::of(output.insert(bridge::output(candle, name, result, proxy, Arc::clone(&slot))))
    });
    pauses::note_recorded(node.made);
    slot.get_or_init(|| node);
    Ok(output.expect("the node has made it"))
}

/// `made` gets the node's proxy, and tells when the node's tensor was made.
fn new_node(
    candle: CandleGraph,
    inputs: Inputs,
    backward: Backward,
    candle_depth: usize,
    made: impl FnOnce(&Tensor) -> Moment,
) -> Arc<Node> {
    let node = Arc::new_cyclic(|node| {
        let proxy = bridge::proxy(candle, node.clone(), &inputs, candle_depth > 0);
        let made = made(&proxy);
        Node {
            made,
            candle_depth,
            proxy: proxy.into(),
            source: Source::Op(backward),
            inputs: InputChain(inputs),
            _listing: Listing(made),
        }
    });
    node.listed()
}

/// The node of `tensor`, or `None` if it is a constant.
pub(super) fn node_of(tensor: &Tensor) -> Result<Option<Arc<Node>>> {
    Ok(nodes_of(std::slice::from_ref(tensor))?.pop().flatten())
}

fn nodes_of(tensors: &[Tensor]) -> Result<Inputs> {
    let reader = Reader { candle: CandleGraph::checked()?, pauses: Pauses::of_this_thread() };
    let mut adoption = Adoption { reader, nodes: BTreeMap::new(), rules: BTreeMap::new() };
    adoption.explore(tensors.to_vec());
    adoption.give_nodes();
    Ok(adoption.nodes_of(tensors))
}

/// One walk through Candle's graph, down to the tensors that have nodes already.
struct Adoption {
    reader: Reader,
    nodes: BTreeMap<Moment, Arc<Node>>,
    /// The results of Candle's ops that have no node yet.
    rules: BTreeMap<Moment, (Tensor, Rule)>,
}

impl Adoption {
    fn explore(&mut self, mut tensors: Vec<Tensor>) {
        while let Some(tensor) = tensors.pop() {
            let made = Moment::of(&tensor);
            let is_seen = self.nodes.contains_key(&made) || self.rules.contains_key(&made);
            if is_seen || !tensor.track_op() || !tensor.dtype().is_float() {
                continue;
            }
            if let Some(node) = Node::find(made) {
                self.nodes.insert(made, node);
            } else if tensor.is_variable() {
                self.nodes.insert(made, Node::of_variable(tensor));
            } else if let Some(rule) = self.reader.rule_for(&tensor) {
                tensors.extend(rule.inputs());
                self.rules.insert(made, (tensor, rule));
            }
        }
    }

    /// From the earliest on, so that inputs come first.
    fn give_nodes(&mut self) {
        let mut checks = SpotChecks::default();
        while let Some((made, (tensor, rule))) = self.rules.pop_first() {
            let inputs = self.nodes_of(&rule.inputs());
            let below = inputs.iter().flatten().map(|input| input.candle_depth).max();
            let Some(below) = below.filter(|_| !self.was_made_under_no_grad(made)) else {
                continue;
            };
            let wanted: Vec<bool> = inputs.iter().map(Option::is_some).collect();
            let mut backward = rule.into_backward(&self.reader, &mut checks, &tensor, &wanted);
            if below >= DEEP {
                backward = Box::new(move |gradient| {
                    let _held = &tensor;
                    backward(gradient)
                });
            }
            let node = new_node(self.reader.candle, inputs, backward, below + 1, |_| made);
            self.nodes.insert(made, node);
        }
    }

    /// This thread makes no node while it has paused. So if the graph has one of that time, another thread
    /// has built that part.
    fn was_made_under_no_grad(&self, made: Moment) -> bool {
        match self.reader.pauses.activity_at(made) {
            Activity::PausedBesideOthers(span) => {
                self.nodes.range(span).all(|(_, node)| node.variable().is_some())
            }
            activity => activity == Activity::Paused,
        }
    }

    fn nodes_of(&self, tensors: &[Tensor]) -> Inputs {
        tensors.iter().map(|tensor| self.nodes.get(&Moment::of(tensor)).cloned()).collect()
    }
}
