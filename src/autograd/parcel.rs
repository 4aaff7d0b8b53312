//! Carries gradients from op to op, while Candle adds only scalars.
//!
//! A parcel waits here for its token, under the id of its pass. Candle gets a scalar in its place,
//! whose graph holds the parcel's receipt. Candle keeps that graph until it has visited the token, or
//! the pass has failed; then the receipt is dropped, and discards what is left. So a failed pass
//! leaves nothing behind for the next one.
//!
//! On a GPU each of those additions would be a launch and two memsets, so tokens there are empty tensors,
//! whose addition Candle skips. It then keeps no graph either, and a [`Keeper`] holds the receipts.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use candle_core::{DType, Device, Error, Result, Tensor, TensorId};

use super::node::node;
use super::{Gradient, Gradients};
use crate::base::lock;
use crate::primitives::{filled, leaf};

/// Tells apart the calls of `Tensor::backward` that are running, nested or on other threads: each
/// lends every node its gradient from one local variable, so that address names the call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PassId(usize);

impl PassId {
    pub fn of(grad: &Tensor) -> Self {
        Self(std::ptr::from_ref(grad).addr())
    }
}

type Address = (PassId, TensorId);

struct Parcel {
    /// Tells it from a parcel of an earlier pass with the same id, whose receipt may live on.
    serial: u64,
    gradients: Gradients,
}

static WAITING: LazyLock<Mutex<HashMap<Address, Parcel>>> = LazyLock::new(Mutex::default);
static SERIALS: AtomicU64 = AtomicU64::new(0);
/// The newest of each pass.
static KEEPERS: LazyLock<Mutex<HashMap<PassId, Weak<Keeper>>>> = LazyLock::new(Mutex::default);

struct Receipt(Address, u64);

impl Drop for Receipt {
    fn drop(&mut self) {
        let mut waiting = lock(&WAITING);
        let is_left = waiting.get(&self.0).is_some_and(|parcel| parcel.serial == self.1);
        let left = is_left.then(|| waiting.remove(&self.0));
        // A gradient may hold a graph, and so another receipt.
        drop(waiting);
        drop(left);
    }
}

/// Holds the receipts for empty tokens. It must live until its pass has ended, and not outlive one that fails.
pub(super) struct Keeper {
    pass: PassId,
    receipts: Mutex<Vec<Receipt>>,
}

impl Keeper {
    /// It takes the receipts of `pass` from now on.
    pub fn new(pass: PassId) -> Arc<Self> {
        let keeper = Arc::new(Self { pass, receipts: Mutex::default() });
        lock(&KEEPERS).insert(pass, Arc::downgrade(&keeper));
        keeper
    }

    /// A scalar whose graph holds a new keeper. As the gradient of a constant, Candle has it to the end.
    pub fn in_scalar(pass: PassId, device: &Device) -> Result<Tensor> {
        let (keeper, above) = (Self::new(pass), leaf(filled(0.0, 0, DType::F32, device)?, 0));
        holding(keeper, &above, 0.0)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let mut keepers = lock(&KEEPERS);
        if keepers.get(&self.pass).is_some_and(|newest| newest.strong_count() == 0) {
            keepers.remove(&self.pass);
        }
    }
}

/// A scalar that hangs from the tracked tensor `above`, and whose graph holds `held`.
fn holding(held: impl Send + Sync + 'static, above: &Tensor, value: f64) -> Result<Tensor> {
    let scalar = (filled(value, 1, DType::F32, above.device())?, ().into());
    node("parcel", &[above], scalar, move |_, _| {
        let _held = &held;
        Ok(Vec::new())
    })
}

/// Adds `gradients` to the parcel for `token`. The first call in a pass returns the tensor that Candle
/// must get as the token's gradient.
pub(super) fn send(pass: PassId, token: &Tensor, gradients: Gradients) -> Result<Option<Tensor>> {
    let address = (pass, token.id());
    let earlier =
        lock(&WAITING).get_mut(&address).map(|parcel| std::mem::take(&mut parcel.gradients));
    if let Some(earlier) = earlier {
        let pairs = earlier.into_iter().zip(gradients);
        let mut sums = pairs.map(|(a, b)| Gradient::sum(a, b)).collect::<Result<Gradients>>()?;
        if let Some(parcel) = lock(&WAITING).get_mut(&address) {
            std::mem::swap(&mut parcel.gradients, &mut sums);
        }
        return Ok(None);
    }
    let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
    lock(&WAITING).insert(address, Parcel { serial, gradients });
    let receipt = Receipt(address, serial);
    if token.elem_count() > 0 {
        return holding(receipt, token, 1.0).map(Some);
    }
    let keeper = lock(&KEEPERS).get(&pass).and_then(Weak::upgrade);
    lock(&keeper.ok_or_else(|| lost("backward"))?.receipts).push(receipt);
    Ok(Some(token.detach()))
}

/// The parcel for `token`, whose gradient in Candle is `count`.
///
/// This is where the two things assumed of Candle are checked. If it dropped a receipt early, or lent
/// gradients from several places, the parcel would be missing, or a pass would have sent several.
pub(super) fn receive(name: &str, token: &Tensor, count: &Tensor) -> Result<Gradients> {
    let parcel = lock(&WAITING).remove(&(PassId::of(count), token.id()));
    let is_single = !count.device().is_cpu() || count.to_scalar::<f32>()? == 1.0;
    parcel.filter(|_| is_single).map(|parcel| parcel.gradients).ok_or_else(|| lost(name))
}

fn lost(name: &str) -> Error {
    Error::msg(format!(
        "{name}: its gradient did not arrive whole, so this version or build of candle-core runs backward in a way that candle-fused does not know; expected that of candle-core 0.11.1"
    ))
}

#[cfg(test)]
mod tests {
    use candle_core::Var;

    use super::*;

    /// Plays the part of a Candle that has changed.
    #[test]
    fn a_broken_assumption_is_an_error() -> Result<()> {
        let token = Var::new(0f32, &Device::Cpu)?;
        let (one, two) = (Tensor::new(1f32, &Device::Cpu)?, Tensor::new(2f32, &Device::Cpu)?);
        let sent_for = |count: &Tensor| send(PassId::of(count), &token, vec![None]);
        let is_refused = |count| {
            receive("op", &token, count)
                .is_err_and(|error| error.to_string().contains("did not arrive whole"))
        };

        let held = sent_for(&one)?;
        assert_eq!(receive("op", &token, &one)?.len(), 1);
        drop(held);
        drop(sent_for(&one)?);
        assert!(is_refused(&one), "a receipt was dropped early");
        let _from_two_places = (sent_for(&one)?, sent_for(&two)?);
        assert!(is_refused(&two), "half of the gradient is under another id");
        Ok(())
    }
}
