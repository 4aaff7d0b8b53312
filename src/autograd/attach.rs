//! Gives the result of one of the crate's ops its node.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Shape, Storage, Tensor};

use super::adoption::nodes_of;
use super::bridge;
use super::candle_graph::CandleGraph;
use super::gradient::Gradients;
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
    let node = bridge::node(candle, inputs, backward, 0, |proxy| {
        Moment::of(output.insert(bridge::output(candle, name, result, proxy, Arc::clone(&slot))))
    });
    slot.get_or_init(|| node);
    Ok(output.expect("the node has made it"))
}
