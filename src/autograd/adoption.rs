//! Gives Candle's ops nodes in the crate's graph, when one of the crate's ops takes their result or a pass
//! starts from it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::bridge;
use super::candle_graph::CandleGraph;
use super::node::{Inputs, Node};
use super::recall::{Held, Recall};
use super::rules::{Reader, Rule, SpotChecks};
use crate::base::Moment;
use crate::base::pauses::{Activity, Pauses};

/// Candle frees a chain of its ops by recursion. From this depth on, a node holds its tensor, so that the
/// chain is freed with the nodes, a link at a time.
const DEEP: usize = 128;

/// The node of `tensor`, or `None` if it is a constant.
pub(super) fn node_of(tensor: &Tensor) -> Result<Option<Arc<Node>>> {
    Ok(nodes_of(std::slice::from_ref(tensor))?.pop().flatten())
}

pub(super) fn nodes_of(tensors: &[Tensor]) -> Result<Inputs> {
    let reader = Reader { candle: CandleGraph::checked()?, pauses: Pauses::of_this_thread() };
    Ok(Recall::with(reader.candle, |recall| {
        let mut adoption = Adoption { reader, nodes: BTreeMap::new(), rules: BTreeMap::new() };
        adoption.explore(tensors.to_vec(), recall);
        adoption.give_nodes(recall);
        adoption.nodes_of(tensors)
    }))
}

/// One walk through Candle's graph, down to the tensors that have nodes already.
struct Adoption {
    reader: Reader,
    nodes: BTreeMap<Moment, Arc<Node>>,
    /// The results of Candle's ops that have no node yet.
    rules: BTreeMap<Moment, (Tensor, Rule)>,
}

impl Adoption {
    fn explore(&mut self, mut tensors: Vec<Tensor>, recall: &Recall) {
        while let Some(tensor) = tensors.pop() {
            let made = Moment::of(&tensor);
            let is_seen = self.nodes.contains_key(&made) || self.rules.contains_key(&made);
            if is_seen
                || !tensor.track_op()
                || !tensor.dtype().is_float()
                || recall.is_constant(made)
            {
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
    fn give_nodes(&mut self, recall: &mut Recall) {
        let adopted_often = recall.note_walk(&self.rules);
        let (mut checks, mut constants) = (SpotChecks::default(), Vec::new());
        let (mut old, mut worth_keeping) = (BTreeMap::new(), Vec::new());
        while let Some((made, (tensor, rule))) = self.rules.pop_first() {
            let inputs = self.nodes_of(&rule.inputs());
            let Some(rule) = self.unless_constant(rule, &tensor, &inputs) else {
                constants.push(made);
                continue;
            };
            let depth =
                1 + inputs.iter().flatten().map(|input| input.candle_depth).max().unwrap_or(0);
            match adopted_often {
                Some(until) if made <= until => {
                    let by_node = rule.references_to(&tensor) + usize::from(depth > DEEP);
                    old.insert(made, Held { tensor: tensor.clone(), by_node });
                }
                _ => worth_keeping.extend(
                    inputs
                        .iter()
                        .flatten()
                        .filter_map(|input| Some((Arc::clone(input), old.remove(&input.made)?))),
                ),
            }
            let wanted: Vec<bool> = inputs.iter().map(Option::is_some).collect();
            let mut backward = rule.into_backward(&self.reader, &mut checks, &tensor, &wanted);
            if depth > DEEP {
                backward = Box::new(move |gradient| {
                    let _held = &tensor;
                    backward(gradient)
                });
            }
            let node = bridge::node(self.reader.candle, inputs, backward, depth, |_| made);
            self.nodes.insert(made, node);
        }
        recall.note_constants(&constants);
        recall.keep(worth_keeping);
    }

    /// `rule`, unless `tensor` comes from constants alone, or was made under `no_grad`.
    fn unless_constant(&self, rule: Rule, tensor: &Tensor, inputs: &Inputs) -> Option<Rule> {
        if inputs.iter().all(Option::is_none) {
            return None;
        }
        let Activity::Paused(span) = self.reader.pauses.activity_at(Moment::of(tensor)) else {
            return Some(rule);
        };
        // This thread records nothing while it has paused, so a node of that time shows another at work.
        let mut ops = inputs.iter().flatten().filter(|input| input.variable().is_none());
        if ops.clone().any(|input| span.contains(&input.made)) {
            return Some(rule);
        }
        let is_in_doubt =
            ops.any(|input| input.maker != Some(self.reader.pauses.owner)) || self.has_op_in(span);
        is_in_doubt.then(|| {
            let why = format!(
                "a tensor of shape {:?} that requires a gradient was made while this thread was in no_grad, in a graph that another thread has worked on, so it may or may not be a constant; expected detach() on it if it is one, and otherwise backward on the thread that made it",
                tensor.dims()
            );
            Rule::refused("backward", rule.inputs(), why)
        })
    }

    fn has_op_in(&self, span: Range<Moment>) -> bool {
        self.nodes.range(span).any(|(_, node)| node.variable().is_none())
    }

    fn nodes_of(&self, tensors: &[Tensor]) -> Inputs {
        tensors.iter().map(|tensor| self.nodes.get(&Moment::of(tensor)).cloned()).collect()
    }
}
