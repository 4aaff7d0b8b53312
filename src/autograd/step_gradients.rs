//! The gradients of one step of an optimizer, some of which are still [`Factors`].

use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, TensorId};

use super::pending::Delivery;
use super::{Factors, Gradient, pass};
use crate::base::storage_address;
use crate::primitives::{filled, untracked};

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
        for (variable, gradient) in pass::from_loss(loss, Delivery::OwnedOrFactors)? {
            let variable = variable.id();
            if matches!(gradient, Gradient::Own(_)) {
                own.insert(variable);
            }
            match gradient {
                // An input that is itself stepped would not stay as it is.
                Gradient::Factors(factors)
                    if !factors.storage_addresses().iter().any(|at| changing.contains(at)) =>
                {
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
        let Some(factors) = self.waiting.get(&variable.id()) else { return Ok(()) };
        factors.write_over(&self.buffers[&factors.dtype])
    }
}
