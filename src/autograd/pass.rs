//! The crate's own backward pass: a loop over the nodes, from the latest to the earliest.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

use super::adoption::{node_of, nodes_of};
use super::gradient::{Gradient, Gradients};
use super::node::Node;
use super::pending::{Delivery, Pending};
use crate::base::pauses::{Activity, Pauses};
use crate::base::{Check, Moment, modes, require};
use crate::primitives::filled_like;

/// Computes the gradient of `loss` for every variable that it depends on. Use it in place of
/// `loss.backward()`.
///
/// Each of Candle's own ops gets PyTorch's rule, also where Candle has a wrong one or none, and the rules
/// run on the crate's kernels. Other custom ops get their own `bwd`. The graph may be of any depth.
///
/// The result holds nothing for constants. Its gradients are detached, so they do not keep the graph
/// alive, unless `CANDLE_GRAD_DO_NOT_DETACH` asks for second derivatives. An optimizer's `backward_step`
/// calls this already.
///
/// ```
/// use candle_core::{Device, Var};
///
/// let x = Var::new(&[1f32, 3.0, 3.0], &Device::Cpu)?;
/// let grads = candle_fused::backward(&x.max(0)?)?;
/// assert_eq!(grads.get(&x).unwrap().to_vec1::<f32>()?, [0.0, 0.5, 0.5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    let mut store = GradStore::default();
    for (variable, gradient) in from_loss(loss, Delivery::Owned)? {
        store.insert(&variable, gradient.into_tensor()?);
    }
    Ok(store)
}

/// Each variable with its gradient.
pub(super) fn from_loss(loss: &Tensor, delivery: Delivery) -> Result<Vec<(Tensor, Gradient)>> {
    let Some(root) = node_of(loss)? else {
        let was_recorded = match loss.track_op() {
            true => Pauses::of_this_thread().activity_at(Moment::of(loss)) == Activity::Recording,
            false => !modes::current().no_grad,
        };
        require!(
            Check("backward"),
            was_recorded,
            "the loss does not require a gradient, expected one that was computed from a Var, outside no_grad"
        );
        return Ok(Vec::new());
    };
    let ones = Gradient::Own(filled_like(1.0, loss)?);
    let ends = run(vec![(root, ones)], Moment::default(), Pending::new(delivery))?;
    let variables = ends.into_iter().filter_map(|(end, sum)| Some((end.variable()?.clone(), sum)));
    Ok(variables.collect())
}

/// The gradients of `ends`, given those of some outputs. They are variables, or were made before `floor`.
pub(super) fn between(
    outputs: Vec<(Tensor, Gradient)>,
    floor: Moment,
    ends: impl IntoIterator<Item = Moment>,
) -> Result<Gradients> {
    let (tensors, upstream): (Vec<Tensor>, Vec<Gradient>) = outputs.into_iter().unzip();
    let roots = nodes_of(&tensors)?.into_iter().zip(upstream);
    let roots = roots.filter_map(|(node, gradient)| Some((node?, gradient))).collect();
    let found = run(roots, floor, Pending::default())?;
    let mut found: BTreeMap<_, _> = found.into_iter().map(|(end, sum)| (end.made, sum)).collect();
    Ok(ends.into_iter().map(|end| found.remove(&end)).collect())
}

/// Where a pass from `roots` that stops at `floor` would end.
pub(super) fn ends_below(roots: Vec<Arc<Node>>, floor: Moment) -> Vec<Arc<Node>> {
    let mut waiting: BTreeMap<_, _> = roots.into_iter().map(|root| (root.made, root)).collect();
    let mut ends = Vec::new();
    while let Some((_, node)) = waiting.pop_last() {
        if is_end(&node, floor) {
            ends.push(node);
        } else {
            waiting.extend(node.tracked_inputs().map(|input| (input.made, Arc::clone(input))));
        }
    }
    ends
}

fn is_end(node: &Node, floor: Moment) -> bool {
    node.variable().is_some() || node.made < floor
}

fn run(
    roots: Vec<(Arc<Node>, Gradient)>,
    floor: Moment,
    mut pending: Pending,
) -> Result<Vec<(Arc<Node>, Gradient)>> {
    modes::hidden(|| {
        let mut ends = Vec::new();
        for (root, upstream) in roots {
            pending.add(&root, upstream)?;
        }
        while let Some((node, gradient)) = pending.take_latest() {
            if is_end(&node, floor) {
                ends.push((node, gradient));
            } else {
                pending.pass_on(&node, gradient)?;
            }
        }
        Ok(ends)
    })
}
