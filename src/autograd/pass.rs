//! A backward pass that takes the gradients of variables straight from the crate's ops.
//!
//! Candle adds every gradient into fresh zeros. For a variable, a backward may instead return
//! nothing, so ops leave those gradients here, and they join Candle's when the pass ends.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

use super::parcel::{Keeper, PassId};
use super::{Gradient, graph};
use crate::base::{Check, is_real, modes, require};
use crate::primitives::filled_like;

/// Gradients, by the id of a variable or a token.
pub(super) type Collected = HashMap<TensorId, Gradient>;

#[derive(Default)]
pub(super) struct Options {
    /// Tokens that leave their gradients with the pass, instead of running their backwards.
    pub stops: HashSet<TensorId>,
    /// Whether the caller takes gradients as [`Factors`](super::Factors).
    pub holds_factors: bool,
}

#[derive(Default)]
struct Pass {
    /// The first node that Candle visits takes the gradient, and sets the id.
    upstream: Option<Gradient>,
    id: Option<PassId>,
    keeper: Option<Arc<Keeper>>,
    options: Options,
    gradients: Collected,
}

thread_local! {
    static CURRENT: RefCell<Pass> = RefCell::default();
}

/// Puts the enclosing pass back, also after an error or a panic.
struct Enclosing(Pass);

impl Drop for Enclosing {
    fn drop(&mut self) {
        drop(CURRENT.replace(std::mem::take(&mut self.0)));
    }
}

/// Gives every variable the gradient that `loss.backward()` would, in less time and memory.
///
/// Candle adds each variable's gradient into a fresh tensor of zeros; here the crate's ops hand theirs
/// over as they are. The result holds nothing for constants, and its gradients are untracked, so they
/// do not keep the graph alive, unless `CANDLE_GRAD_DO_NOT_DETACH` asks for that. A graph with many of
/// the crate's ops gets a larger stack. [`AdamW`](crate::AdamW)'s `backward_step` calls this already.
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    let mut store = GradStore::default();
    for (variable, gradient) in from_loss(loss, false)? {
        store.insert_id(variable, gradient.into_tensor()?);
    }
    Ok(store)
}

pub(super) fn from_loss(loss: &Tensor, holds_factors: bool) -> Result<Collected> {
    if !loss.track_op() {
        require!(
            Check("backward"),
            !modes::current().no_grad,
            "the loss is not tracked, expected one that was computed outside no_grad"
        );
        Ok(Collected::new())
    } else if loss.elem_count() == 0 {
        // Candle would launch kernels of no blocks, which CUDA refuses.
        let zeros =
            |variable: &Tensor| Ok((variable.id(), Gradient::Own(filled_like(0.0, variable)?)));
        variables_of(loss).iter().map(zeros).collect()
    } else if graph::keeps_gradient_graphs() || !is_real(loss.dtype()) {
        let mut all = with_room_to_recurse(|| loss.backward())?;
        let found =
            |variable: &Tensor| Some((variable.id(), Gradient::Shared(all.remove(variable)?)));
        Ok(variables_of(loss).iter().filter_map(found).collect())
    } else {
        run(
            loss,
            Gradient::Own(filled_like(1.0, loss)?),
            Options { holds_factors, ..Options::default() },
        )
    }
}

/// A pass that starts with the gradient `upstream` at `output`.
pub(super) fn run(output: &Tensor, upstream: Gradient, options: Options) -> Result<Collected> {
    let root = graph::start_for(output)?;
    let _enclosing =
        Enclosing(CURRENT.replace(Pass { upstream: Some(upstream), options, ..Pass::default() }));
    let mut from_candle = modes::hidden(|| with_room_to_recurse(|| root.backward()))?;
    let mut gradients = CURRENT.take().gradients;
    // Candle's store also has the gradients of constants, and all of its own hold their graphs.
    if from_candle.get_ids().next().is_some() {
        for variable in variables_of(&root) {
            let theirs =
                from_candle.remove(&variable).map(|gradient| Gradient::Shared(gradient.detach()));
            let sum = Gradient::sum(gradients.remove(&variable.id()), theirs)?;
            gradients.extend(sum.map(|sum| (variable.id(), sum)));
        }
    }
    Ok(gradients)
}

/// The gradient that [`run`] starts with, if this is the first visit of its pass.
pub(super) fn begin(id: PassId) -> Option<Gradient> {
    CURRENT.with_borrow_mut(|pass| {
        let upstream = pass.upstream.take()?;
        (pass.id, pass.keeper) = (Some(id), Some(Keeper::new(id)));
        Some(upstream)
    })
}

/// Whether [`run`] started this pass, so that it may [`collect`].
pub(super) fn is_ours(id: PassId) -> bool {
    CURRENT.with_borrow(|pass| pass.id == Some(id))
}

pub(super) fn stops_at(id: PassId, token: &Tensor) -> bool {
    CURRENT.with_borrow(|pass| pass.id == Some(id) && pass.options.stops.contains(&token.id()))
}

/// Adds `gradient` to what the pass has for `node`.
pub(super) fn collect(node: &Tensor, gradient: Gradient) -> Result<()> {
    // No borrow may span the kernel: while it waits, rayon can run another pass on this thread.
    let (earlier, holds_factors) = CURRENT
        .with_borrow_mut(|pass| (pass.gradients.remove(&node.id()), pass.options.holds_factors));
    let sum = match (earlier, gradient) {
        (Some(earlier), gradient) => earlier.plus(gradient)?,
        (None, Gradient::Factors(factors)) if holds_factors && factors.are_worth_holding() => {
            Gradient::Factors(factors)
        }
        (None, gradient) => gradient.into_own()?,
    };
    CURRENT.with_borrow_mut(|pass| pass.gradients.insert(node.id(), sum));
    Ok(())
}

/// The variables that a pass from `output` would reach.
fn variables_of(output: &Tensor) -> Vec<Tensor> {
    let nodes = with_room_to_recurse(|| output.sorted_nodes());
    nodes.into_iter().filter(|node| node.is_variable()).cloned().collect()
}

/// Candle sorts a graph by recursion, with a frame of about 250 bytes for each node on a path. Its own
/// nodes cannot be counted, so this allows for 250,000, and several more beside each of the crate's.
pub(super) fn with_room_to_recurse<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(any(target_arch = "x86_64", all(unix, target_arch = "aarch64")))]
    if let nodes @ 1024.. = graph::live_nodes() {
        // Only the pages that are used take memory. Without the room, the thread's stack may still do.
        if let Ok(stack) = corosensei::stack::DefaultStack::new((64 << 20) + 2048 * nodes) {
            return corosensei::on_stack(stack, work);
        }
    }
    work()
}
