//! A backward pass that takes the gradients of variables straight from the crate's ops.
//!
//! Candle adds every gradient into fresh zeros. For a variable, a backward may instead return
//! nothing, so ops leave those gradients here, and they join Candle's store when the pass ends.

use std::cell::RefCell;
use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, TensorId, Var};

use super::graph;
use crate::primitives::{copy_of, update};

/// Tells apart the calls of `Tensor::backward` that are running, nested or on other threads: each
/// lends every node its gradient from one local variable, so that address names the call. Were it
/// ever to differ within a call, gradients would take Candle's route, or the pass would fail.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PassId(usize);

impl PassId {
    pub fn of(grad: &Tensor) -> Self {
        Self(std::ptr::from_ref(grad).addr())
    }
}

#[derive(Default)]
struct Pass {
    id: Option<PassId>,
    gradients: HashMap<TensorId, Tensor>,
}

thread_local! {
    static CURRENT: RefCell<Pass> = RefCell::default();
}

/// Puts the enclosing pass back, also after an error or a panic.
struct Enclosing(Pass);

impl Drop for Enclosing {
    fn drop(&mut self) {
        CURRENT.set(std::mem::take(&mut self.0));
    }
}

/// Gives every variable the gradient that `loss.backward()` would, in less time and memory.
///
/// Candle adds each gradient into a fresh tensor of zeros. Here the crate's ops hand theirs over as
/// they are. [`AdamW`](crate::AdamW)'s `backward_step` calls this already.
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    if loss.elem_count() == 0 {
        // Candle would launch kernels of no blocks, which CUDA refuses.
        let mut store = GradStore::default();
        for variable in loss.sorted_nodes().into_iter().filter(|node| node.is_variable()) {
            store.insert(variable, variable.zeros_like()?);
        }
        return Ok(store);
    }
    if graph::keeps_gradient_graphs()
        || !loss.track_op()
        || !crate::base::has_kernels(loss.device())
    {
        return loss.backward();
    }
    collecting_pass(loss)
}

/// A pass that starts with the gradient `upstream` at `output`.
pub(crate) fn backward_from(output: &Tensor, upstream: Tensor) -> Result<GradStore> {
    collecting_pass(&scalar_above(output, move |_| Ok(upstream.clone()))?)
}

/// A scalar that depends on `input` through `backward`.
fn scalar_above(
    input: &Tensor,
    backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let scalar = copy_of(&Tensor::zeros((), DType::F32, input.device())?)?;
    graph::attach_shared("backward", input, scalar, ().into(), backward)
}

fn collecting_pass(root: &Tensor) -> Result<GradStore> {
    let probe = scalar_above(Var::new(0f32, &Device::Cpu)?.as_tensor(), |grad| {
        CURRENT.with_borrow_mut(|pass| pass.id = Some(PassId::of(grad)));
        Ok(grad.clone())
    })?;
    let _enclosing = Enclosing(CURRENT.take());
    let mut store = GradStore::default();
    // Calls from one place have the same id, so a tiny pass finds it for the real one.
    for start in [&probe, root] {
        store = start.backward()?;
    }
    for (variable, gradient) in CURRENT.take().gradients {
        if let Some(from_candle) = store.get_id(variable) {
            update::add_into(&gradient, from_candle)?;
        }
        store.insert_id(variable, gradient);
    }
    Ok(store)
}

/// What the pass that lent `grad` has for `variable` so far. A kernel may add to it in place, and
/// then returns no gradient.
pub(crate) fn collected(grad: &Tensor, variable: &Tensor) -> Option<Tensor> {
    CURRENT.with_borrow(|pass| {
        pass.gradients.get(&variable.id()).filter(|_| pass.id == Some(PassId::of(grad))).cloned()
    })
}

/// Keeps `gradient` if the pass is one of ours, and returns it for Candle if not.
pub(super) fn offer(id: PassId, variable: &Tensor, gradient: Tensor) -> Result<Option<Tensor>> {
    if CURRENT.with_borrow(|pass| pass.id != Some(id)) {
        return Ok(Some(gradient));
    }
    // No borrow may span the kernel: while it waits, rayon can run another pass on this thread.
    match CURRENT.with_borrow(|pass| pass.gradients.get(&variable.id()).cloned()) {
        Some(total) => update::add_into(&total, &gradient)?,
        None => {
            drop(CURRENT.with_borrow_mut(|pass| pass.gradients.insert(variable.id(), gradient)))
        }
    }
    Ok(None)
}
