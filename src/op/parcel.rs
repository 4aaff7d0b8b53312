//! Carries gradients from op to op, while Candle adds only scalars.
//!
//! A parcel waits here for its token, under the id of its pass. Candle gets a scalar in its place,
//! whose graph holds the parcel's receipt. Candle keeps that graph until it has visited the token, or
//! the pass has failed; then the receipt is dropped, and discards what is left. So a failed pass
//! leaves nothing behind for the next one.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use candle_core::{DType, Result, Tensor, TensorId, bail};

use super::node::node;
use super::{Gradient, Gradients};
use crate::base::lock;
use crate::primitives::filled;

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

static WAITING: LazyLock<Mutex<HashMap<Address, Gradients>>> = LazyLock::new(Mutex::default);

struct Receipt(Address);

impl Drop for Receipt {
    fn drop(&mut self) {
        let left = lock(&WAITING).remove(&self.0);
        // Outside the lock, since a gradient may hold a graph.
        drop(left);
    }
}

/// Adds `gradients` to the parcel for `token`. The first call in a pass returns the scalar that Candle
/// must get as the token's gradient.
pub(super) fn send(pass: PassId, token: &Tensor, gradients: Gradients) -> Result<Option<Tensor>> {
    let address = (pass, token.id());
    let earlier = lock(&WAITING).get_mut(&address).map(std::mem::take);
    if let Some(earlier) = earlier {
        let pairs = earlier.into_iter().zip(gradients);
        let mut sums = pairs.map(|(a, b)| Gradient::sum(a, b)).collect::<Result<Gradients>>()?;
        if let Some(parcel) = lock(&WAITING).get_mut(&address) {
            std::mem::swap(parcel, &mut sums);
        }
        return Ok(None);
    }
    lock(&WAITING).insert(address, gradients);
    let receipt = Receipt(address);
    // Only the CPU reads the count. Elsewhere that would wait for the device, and a zero needs no kernel.
    let count = filled(f64::from(token.device().is_cpu()), 1, DType::F32, token.device())?;
    let scalar = node("parcel", &[token], (count, ().into()), move |_, _| {
        let _held = &receipt;
        Ok(Vec::new())
    });
    scalar.map(Some)
}

/// The parcel for `token`, whose gradient in Candle is `count`.
///
/// This is where the two things assumed of Candle are checked. If it dropped a receipt early, or lent
/// gradients from several places, the parcel would be missing, or a pass would have sent several.
pub(super) fn receive(name: &str, token: &Tensor, count: &Tensor) -> Result<Gradients> {
    let parcel = lock(&WAITING).remove(&(PassId::of(count), token.id()));
    let is_single = !count.device().is_cpu() || count.to_scalar::<f32>()? == 1.0;
    match parcel {
        Some(gradients) if is_single => Ok(gradients),
        _ => bail!(
            "{name}: its gradient did not arrive whole, so this version or build of candle-core runs backward in a way that candle-fused does not know; expected that of candle-core 0.11.1"
        ),
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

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
