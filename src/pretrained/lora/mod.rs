//! Low-rank adaptation of any model that is built from a `VarBuilder`.

mod building;
mod config;
mod disabling;
mod merging;
mod naming;
mod peft;
mod peft_config;
mod state;

use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};
pub use config::LoraConfig;
pub(super) use state::State;

use self::building::Request;
use super::question::{answer, ask, is_question};
use super::weights::{Weights, again};
use crate::base::{lock, note_change, require};
use crate::ops::adapter::CHECK;

/// Freezes what a `VarBuilder` hands out, and adds a trainable update of low rank to some of the
/// [`Linear`](crate::Linear) layers that are built from it.
///
/// It owns all that training changes: the factors, the modules that train in full, and BatchNorm's running
/// statistics. The base stays as it is until [`merge`](Self::merge).
///
/// An adapter starts as in PEFT, with no effect, and is f32 beside half weights. Its random values
/// come from the stream that [`manual_seed`](crate::manual_seed) seeds.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_fused::pretrained::{Lora, LoraConfig};
/// use candle_fused::{VarBuilder, linear};
///
/// let base = VarBuilder::zeros(DType::F32, &Device::Cpu);
/// let lora = Lora::new(base, LoraConfig::new(&["q_proj"]).rank(4).alpha(8.0))?;
/// let layer = linear(16, 16, lora.var_builder().pp("layers.0.q_proj"))?;
/// assert_eq!(lora.trainable()?.all_vars().len(), 2);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Lora<'a> {
    base: VarBuilder<'a>,
    pub(super) state: Arc<Mutex<State>>,
}

impl<'a> Lora<'a> {
    /// New adapters for the model in `base`, which may not be another `Lora`'s builder.
    pub fn new(base: VarBuilder<'a>, config: LoraConfig) -> Result<Self> {
        config.require_valid()?;
        require!(
            CHECK,
            ask::<Arc<Mutex<State>>>(&base, "").is_none(),
            "the base is another LoRA, and stacked adapters cannot be saved; expected that LoRA to be merged first, and its base given here"
        );
        let weights = Weights::behind(&base, "").map(|(weights, _)| weights);
        Ok(Self { base, state: Arc::new(Mutex::new(State::new(config, weights))) })
    }

    /// What to build the model from.
    pub fn var_builder(&self) -> VarBuilder<'a> {
        let backend = Backend { base: self.base.root(), state: Arc::clone(&self.state) };
        let device = self.base.device().clone();
        let root = VarBuilder::from_backend(Box::new(backend), self.base.dtype(), device);
        match self.base.prefix() {
            prefix if prefix.is_empty() => root,
            prefix => root.pp(prefix),
        }
    }

    /// The variables to optimize, once the model is built. It fails if a target has found no layer.
    pub fn trainable(&self) -> Result<VarMap> {
        let (state, vars) = (lock(&self.state), VarMap::new());
        state.require_complete()?;
        if let (Some(weights), None) = (&state.weights, &state.stored) {
            lock(&weights.state).require_trainable()?;
        }
        lock(vars.data()).extend(state.variables.clone());
        Ok(vars)
    }
}

fn overwrite(tensor: &Tensor, values: &Tensor) -> Result<()> {
    note_change(tensor);
    overwrite_unnoticed(tensor, values)
}

fn overwrite_unnoticed(tensor: &Tensor, values: &Tensor) -> Result<()> {
    tensor.detach().flatten_all()?.slice_set(&values.detach().flatten_all()?, 0, 0)
}

struct Backend<'a> {
    base: VarBuilder<'a>,
    state: Arc<Mutex<State>>,
}

impl SimpleBackend for Backend<'_> {
    fn get(
        &self,
        shape: Shape,
        key: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let mut state = lock(&self.state);
        state.require_unmerged()?;
        if let Some(tensor) = state.handed_out.get(key) {
            return again(CHECK, key, tensor, &shape, dtype, device);
        }
        let base = self.base.clone().set_device(device.clone());
        state.hand_out(&Request { base, key, shape, init, dtype })
    }

    fn get_unchecked(&self, key: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        if is_question(key) {
            return answer(Arc::clone(&self.state), key);
        }
        let saved = lock(&self.state).saved(key).map(|stored| stored.info.shape.clone());
        let shape = match saved {
            Some(dims) => dims.into(),
            None => self.base.get_unchecked_dtype(key, dtype)?.shape().clone(),
        };
        self.get(shape, key, Init::default(), dtype, device)
    }

    fn contains_tensor(&self, key: &str) -> bool {
        is_question(key) || self.base.contains_tensor(key) || lock(&self.state).saved(key).is_some()
    }
}
