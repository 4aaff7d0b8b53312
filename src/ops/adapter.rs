//! A low-rank update of a frozen weight w. With the factors a and b:
//!
//! ```text
//! y = x wᵀ + bias + scale (dropout(x) aᵀ) bᵀ
//! ```
//!
//! A model gets only tensors from its `VarBuilder`, so a layer finds its adapter by the weight's id.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use candle_core::{Result, Tensor, TensorId, Var};

use super::add::add;
use super::dropout::dropout;
use super::linear::linear;
use crate::base::lock;
use crate::base::modes::{Mode, Precision, mode, with_precision};
use crate::primitives::{converted, widened};

static BY_WEIGHT: LazyLock<Mutex<HashMap<TensorId, Weak<Adapter>>>> = LazyLock::new(Mutex::default);

#[derive(Debug)]
pub(crate) struct Adapter {
    pub weight: Tensor,
    /// `[rank, inputs]` and `[outputs, rank]`, of the weight's compute type.
    pub factors: [Var; 2],
    scale: f64,
    dropout: f32,
    is_claimed: AtomicBool,
    is_retired: AtomicBool,
}

impl Adapter {
    pub fn attach(weight: Tensor, factors: [Var; 2], scale: f64, dropout: f32) -> Arc<Self> {
        let (is_claimed, is_retired) = Default::default();
        let adapter = Arc::new(Self { weight, factors, scale, dropout, is_claimed, is_retired });
        lock(&BY_WEIGHT).insert(adapter.weight.id(), Arc::downgrade(&adapter));
        adapter
    }

    /// The adapter of `weight`, for a caller that will apply it.
    pub fn claim(weight: &Tensor) -> Option<Arc<Self>> {
        let adapter = lock(&BY_WEIGHT).get(&weight.id())?.upgrade()?;
        adapter.is_claimed.store(true, Ordering::Relaxed);
        Some(adapter)
    }

    pub fn exists_for(weight: &Tensor) -> bool {
        lock(&BY_WEIGHT).contains_key(&weight.id())
    }

    pub fn is_claimed(&self) -> bool {
        self.is_claimed.load(Ordering::Relaxed)
    }

    pub fn forward(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let y = linear(x, &self.weight, bias)?;
        if self.is_retired.load(Ordering::Relaxed) {
            return Ok(y);
        }
        let share = if mode() == Mode::Training { self.dropout } else { 0.0 };
        let [a, b] = &self.factors;
        let narrow = linear(&dropout(&widened(x)?, share)?, a, None)?;
        let update = converted(&linear(&(narrow * self.scale)?, b, None)?, y.dtype())?;
        // A bias may have broadcast the output.
        if y.dims() == update.dims() { add(&y, &update) } else { y.broadcast_add(&update) }
    }

    /// `w + scale b a`
    pub fn merged_weight(&self) -> Result<Tensor> {
        let [a, b] = self.factors.each_ref().map(Var::as_detached_tensor);
        let update = with_precision(Precision::Full, || linear(&(b * self.scale)?, &a.t()?, None))?;
        converted(&add(&widened(&self.weight)?, &update)?, self.weight.dtype())
    }

    /// Call this once the weight holds the update.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::Relaxed);
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        lock(&BY_WEIGHT).remove(&self.weight.id());
    }
}
