//! Gives the results of one of the crate's ops their nodes.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Shape, Storage, Tensor};

use super::adoption::nodes_of;
use super::bridge;
use super::candle_graph::CandleGraph;
use super::gradient::{Gradient, Gradients};
use super::node::{Backward, Inputs};
use super::upstream::Upstream;
use crate::base::Moment;
use crate::primitives::untracked;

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
    attach_one(name, nodes_of(inputs)?, untracked(storage, shape), backward)
}

/// Maps the gradients of an op's outputs to those of its inputs. An output that the loss does not depend
/// on has none.
pub(super) type JointBackward = Box<dyn Fn(Gradients) -> Result<Gradients> + Send + Sync>;

/// The same for any number of untracked outputs, which keep their storages.
///
/// The op gets a node with no tensor, and each output a node above that. So the op's node is visited once,
/// after all its outputs.
pub(super) fn attach_all(
    name: &'static str,
    inputs: Inputs,
    mut outputs: Vec<Tensor>,
    backward: JointBackward,
) -> Result<Vec<Tensor>> {
    let count = outputs.len();
    if count == 1 {
        let backward = Box::new(move |gradient| backward(vec![Some(gradient)]));
        return Ok(vec![attach_one(name, inputs, outputs.remove(0), backward)?]);
    }
    if inputs.iter().all(Option::is_none) {
        return Ok(outputs);
    }
    let backward = Box::new(move |gradient| {
        let Gradient::Several(arrived) = gradient else {
            unreachable!("only the nodes of its outputs lead here")
        };
        // Each output is visited once.
        let mut gradients: Gradients = (0..count).map(|_| None).collect();
        arrived.into_iter().for_each(|(position, gradient)| gradients[position] = Some(gradient));
        backward(gradients)
    });
    let op = bridge::node(CandleGraph::checked()?, inputs, backward, 0, |_| Moment::now());
    let attach_output = |(position, output): (usize, Tensor)| {
        let in_its_place =
            Box::new(move |gradient| Ok(vec![Some(Gradient::Several(vec![(position, gradient)]))]));
        attach_one(name, vec![Some(Arc::clone(&op))], output, in_its_place)
    };
    outputs.into_iter().enumerate().map(attach_output).collect()
}

fn attach_one(
    name: &'static str,
    inputs: Inputs,
    result: Tensor,
    backward: Backward,
) -> Result<Tensor> {
    if inputs.iter().all(Option::is_none) || !result.dtype().is_float() {
        return Ok(result);
    }
    let (candle, slot) = (CandleGraph::checked()?, Arc::new(OnceLock::new()));
    let mut output = None;
    let node = bridge::node(candle, inputs, backward, 0, |proxy| {
        Moment::of(output.insert(bridge::output(candle, name, &result, proxy, Arc::clone(&slot))))
    });
    slot.get_or_init(|| node);
    Ok(output.expect("the node has made it"))
}
