//! Gradients of weights that are multiplied out only when an optimizer gets to them.
//!
//! With few rows in a batch, dw = dyᵀ x is larger than dy, and the graph holds x in any case. A step
//! that makes each such gradient just before its update never holds them all, and finds each in the cache.

use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, TensorId};

use super::{Gradient, pass};
use crate::base::modes::{self, Precision};
use crate::base::storage_address;
use crate::primitives::matmul::{product, product_over};
use crate::primitives::{filled, untracked};

/// The gradient `dyᵀ · x` of the op `name`, as its two matrices.
pub(crate) struct Factors {
    name: &'static str,
    dy: Tensor,
    x: Tensor,
    /// The weight's.
    dtype: DType,
    precision: Precision,
}

impl Factors {
    /// They will be multiplied at the precision that holds now.
    pub fn new(name: &'static str, [dy, x]: [Tensor; 2], dtype: DType) -> Self {
        Self { name, dy, x, dtype, precision: modes::current().precision }
    }

    pub fn dims(&self) -> [usize; 2] {
        [self.dy.dims()[1], self.x.dims()[1]]
    }

    /// Whether holding these saves memory, and their product can be made without any more.
    pub(super) fn are_worth_holding(&self) -> bool {
        let Self { dy, x, .. } = self;
        let is_ready = x.device().is_cpu() && x.is_contiguous() && dy.is_contiguous();
        is_ready && x.dims()[0] < x.dims()[1]
    }

    pub(super) fn multiply(&self) -> Result<Tensor> {
        let storage = self.as_in_backward(|| product(&self.dy.t()?, &self.x, None, self.dtype))?;
        Ok(untracked(storage, &self.dims()))
    }

    fn as_in_backward<T>(&self, work: impl FnOnce() -> T) -> T {
        let _span = tracing::trace_span!("backward", op = self.name).entered();
        modes::with_precision(self.precision, work)
    }
}

/// The gradients for one step of an optimizer. Those that are still factors share one buffer, so
/// each has its values only from its [`complete`](Self::complete) until the next.
pub(crate) struct StepGradients {
    pub store: GradStore,
    /// The variables whose gradient has a storage that nothing else refers to.
    own: HashSet<TensorId>,
    waiting: HashMap<TensorId, Factors>,
    buffers: HashMap<DType, Tensor>,
}

impl StepGradients {
    /// Runs backward, and allocates all that the step will need. `changing` are its variables.
    pub fn of<'a>(loss: &Tensor, changing: impl Iterator<Item = &'a Tensor>) -> Result<Self> {
        let changing: HashSet<usize> = changing.map(storage_address).collect();
        let (mut store, mut own, mut waiting) =
            (GradStore::default(), HashSet::new(), HashMap::new());
        for (variable, gradient) in pass::from_loss(loss, true)? {
            if matches!(gradient, Gradient::Own(_)) {
                own.insert(variable);
            }
            match gradient {
                // An input that is itself stepped would not stay as it is.
                Gradient::Factors(factors) if !changing.contains(&storage_address(&factors.x)) => {
                    waiting.insert(variable, factors);
                }
                gradient => drop(store.insert_id(variable, gradient.into_tensor()?)),
            }
        }
        let len = |factors: &Factors| factors.dims().iter().product::<usize>();
        let mut buffers = HashMap::new();
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            let lens = waiting.values().filter(|factors| factors.dtype == dtype).map(len);
            if let Some(longest) = lens.max() {
                buffers
                    .insert(dtype, untracked(filled(0.0, longest, dtype, &Device::Cpu)?, longest));
            }
        }
        for (&variable, factors) in &waiting {
            let room = buffers[&factors.dtype].narrow(0, 0, len(factors))?;
            store.insert_id(variable, room.reshape(&factors.dims())?);
        }
        Ok(Self { store, own, waiting, buffers })
    }

    /// Whether the caller may keep the gradient of `variable`, and change it in place.
    pub fn gives_up(&self, variable: &Tensor) -> bool {
        self.own.contains(&variable.id())
    }

    /// Gives the gradient of `variable` in the store its values.
    pub fn complete(&self, variable: &Tensor) -> Result<()> {
        let Some(factors @ Factors { dy, x, dtype, .. }) = self.waiting.get(&variable.id()) else {
            return Ok(());
        };
        factors.as_in_backward(|| product_over(&self.buffers[dtype], &dy.t()?, x, false))
    }
}
