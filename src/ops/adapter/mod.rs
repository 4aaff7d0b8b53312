//! What a LoRA adds to a frozen matrix w. Every update is a pair of thin matmuls:
//!
//! ```text
//! y = x wᵀ + bias + Σ narrow(x) wideᵀ
//! ```
//!
//! A model gets only tensors from its `VarBuilder`, so a layer finds its adapter by the weight's id.

mod fused;
mod low_rank;
mod rows;
mod set;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

use candle_core::{Result, Tensor, TensorId, bail};
pub(crate) use low_rank::LowRank;
pub(crate) use rows::Rows;
pub(crate) use set::AdapterSet;

use super::add::add;
use super::embedding::lookup;
use super::linear::linear;
use crate::autograd::attach;
use crate::base::modes::is_grad_enabled;
use crate::base::{Check, compute_dtype, lock, require};
use crate::primitives::quantized::to_floats;
use crate::primitives::{converted, filled};

pub(crate) const CHECK: Check = Check("Lora");

static BY_WEIGHT: LazyLock<Mutex<HashMap<TensorId, Weak<Adapter>>>> = LazyLock::new(Mutex::default);

/// Every matrix that a `Lora` hands out has one, most of them with no update.
#[derive(Debug)]
pub(crate) struct Adapter {
    pub key: String,
    pub weight: Tensor,
    pub updates: Updates,
    pub set: Arc<AdapterSet>,
    is_multiplied: AtomicBool,
    is_looked_up: AtomicBool,
    /// The weight with the updates in it.
    merged: OnceLock<Tensor>,
}

#[derive(Debug, Default)]
pub(crate) struct Updates {
    pub low_rank: Option<LowRank>,
    /// A tied head shares its table's.
    pub rows: Option<Arc<Rows>>,
    /// Whether a head that is tied to this table was trained without its changes.
    pub leaves_head_alone: bool,
}

/// The operands of the formula above.
pub(crate) struct Terms {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    /// Each `narrow(x)` with its `wide`, in the weight's compute type.
    pub updates: Vec<[Tensor; 2]>,
}

impl Adapter {
    pub fn attach(
        key: &str,
        weight: &Tensor,
        updates: Updates,
        set: &Arc<AdapterSet>,
    ) -> Arc<Self> {
        let adapter = Arc::new(Self {
            key: key.to_owned(),
            weight: weight.clone(),
            updates,
            set: Arc::clone(set),
            is_multiplied: AtomicBool::new(false),
            is_looked_up: AtomicBool::new(false),
            merged: OnceLock::new(),
        });
        if adapter.has_updates() {
            let layer = key.strip_suffix(".weight").unwrap_or(key);
            set.await_use(
                key,
                format!("{layer} is a target, expected its weight to be used by a Linear layer"),
            );
        }
        lock(&BY_WEIGHT).insert(weight.id(), Arc::downgrade(&adapter));
        adapter
    }

    /// The adapter of `weight`, for a caller that will multiply by it.
    pub fn claim(weight: &Tensor) -> Option<Arc<Self>> {
        let adapter = lock(&BY_WEIGHT).get(&weight.id())?.upgrade()?;
        adapter.is_multiplied.store(true, Ordering::Relaxed);
        adapter.set.note_use(&adapter.key);
        Some(adapter)
    }

    /// The adapter of `table`, for a caller that will look up its rows.
    pub fn claim_table(table: &Tensor) -> Option<Arc<Self>> {
        let adapter = lock(&BY_WEIGHT).get(&table.id())?.upgrade()?;
        adapter.is_looked_up.store(true, Ordering::Relaxed);
        if adapter.suits_a_table() {
            adapter.set.note_use(&adapter.key);
        }
        Some(adapter)
    }

    /// Those of every `Lora` and model that is alive.
    pub fn all() -> Vec<Arc<Self>> {
        lock(&BY_WEIGHT).values().filter_map(Weak::upgrade).collect()
    }

    pub fn has_updates(&self) -> bool {
        self.updates.low_rank.is_some() || self.updates.rows.is_some()
    }

    /// Whether an `Embedding` and a `Linear` share the weight.
    pub fn is_table_and_head(&self) -> bool {
        self.is_looked_up.load(Ordering::Relaxed) && self.is_multiplied.load(Ordering::Relaxed)
    }

    fn suits_a_table(&self) -> bool {
        self.updates.low_rank.as_ref().is_none_or(|low_rank| low_rank.is_of_table)
    }

    pub fn require_fitting_layers(&self) -> Result<()> {
        require!(
            CHECK,
            !(self.updates.leaves_head_alone && self.is_table_and_head()),
            "the adapter changes {} and not the head that is tied to it, expected the model to get that head from `pretrained::tied_weight`",
            self.key
        );
        Ok(())
    }

    pub fn terms(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Terms> {
        self.require_fitting_layers()?;
        let mut terms =
            Terms { weight: self.weight.clone(), bias: bias.cloned(), updates: Vec::new() };
        if let Some(merged) = self.merged.get() {
            terms.weight = merged.clone();
            terms.bias = self.bias_after_merge(x, bias)?;
        } else if self.set.is_on()? {
            if let Some(rows) = &self.updates.rows {
                terms.updates.push(rows.term(x, &self.weight)?);
            }
            if let Some(low_rank) = &self.updates.low_rank {
                terms.updates.push(low_rank.term(x)?);
            }
        }
        Ok(terms)
    }

    pub fn forward(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let is_plain = |bias: &Tensor| !bias.track_op() && bias.dims() == &self.weight.dims()[..1];
        let is_alone = self.updates.rows.is_none() && self.merged.get().is_none();
        match &self.updates.low_rank {
            Some(low_rank) if is_alone && bias.is_none_or(is_plain) && self.set.is_on()? => {
                self.require_fitting_layers()?;
                low_rank.layer(x, &self.weight, bias)
            }
            _ => self.terms(x, bias)?.sum(x),
        }
    }

    pub fn look_up(&self, width: usize, ids: &Tensor, padding: Option<usize>) -> Result<Tensor> {
        require!(
            Check("embedding"),
            self.suits_a_table(),
            "weight is a target of LoRA, expected targets that only Linear layers use; `trainable_tokens` trains rows of a table"
        );
        if let Some(merged) = self.merged.get() {
            return lookup(merged, width, ids, padding);
        }
        let mut found = lookup(&self.weight, width, ids, padding)?;
        if self.set.is_on()? {
            if let Some(rows) = &self.updates.rows {
                found = rows.replace(&found, ids, padding)?;
            }
            if let Some(low_rank) = &self.updates.low_rank {
                found = add(&found, &converted(&low_rank.look_up(ids, padding)?, found.dtype())?)?;
            }
        }
        Ok(found)
    }

    /// The weight with its updates, in the compute type.
    pub fn merged_weight(&self) -> Result<Tensor> {
        let mut weight = to_floats(&self.weight.detach(), compute_dtype(self.weight.dtype()))?;
        if let Some(rows) = &self.updates.rows {
            let all = Tensor::arange(0, weight.dim(0)? as u32, weight.device())?;
            weight = rows.replace(&weight, &all, None)?;
        }
        if let Some(low_rank) = &self.updates.low_rank {
            weight = add(&weight, &low_rank.update()?)?;
        }
        Ok(weight.detach())
    }

    /// From now on the layers use `merged` alone.
    pub fn retire(&self, merged: &Tensor) {
        self.merged.get_or_init(|| merged.clone());
    }

    /// The modules that a merged model trained in full are still variables, and a step would move them
    /// alone. So the bias gains a zero whose backward is an error.
    fn bias_after_merge(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
        let tracked = [&self.weight, x].into_iter().find(|tensor| tensor.track_op());
        let Some(tracked) = tracked.filter(|_| self.set.has_modules() && is_grad_enabled()) else {
            return Ok(bias.cloned());
        };
        let (outputs, dtype) = (self.weight.dim(0)?, bias.unwrap_or(&self.weight).dtype());
        let zeros = filled(0.0, outputs, dtype, x.device())?;
        let zeros = attach(CHECK.0, std::slice::from_ref(tracked), zeros, outputs.into(), |_| {
            bail!(
                "{}: the adapter has been merged, expected a model that is built again from the base for further training",
                CHECK.0
            )
        })?;
        match bias {
            Some(bias) => bias.broadcast_add(&zeros).map(Some),
            None => Ok(Some(zeros)),
        }
    }
}

impl Terms {
    pub fn sum(&self, x: &Tensor) -> Result<Tensor> {
        let mut y = linear(x, &self.weight, self.bias.as_ref())?;
        for [narrow, wide] in &self.updates {
            let update = converted(&linear(narrow, wide, None)?, y.dtype())?;
            // A bias may have broadcast the output.
            y = if y.dims() == update.dims() {
                add(&y, &update)?
            } else {
                y.broadcast_add(&update)?
            };
        }
        Ok(y)
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        lock(&BY_WEIGHT).remove(&self.weight.id());
    }
}
