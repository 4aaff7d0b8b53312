//! Low-rank adaptation of any model that is built from a `VarBuilder`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Shape, Tensor, Var, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};

use super::files::Stored;
use super::names;
use super::seeded::seeded;
use super::weights::again;
use crate::base::{Check, compute_dtype, lock, note_change, require};
use crate::ops::adapter::Adapter;
use crate::ops::dropout::Mask;
use crate::primitives::{copy_of, leaf};

pub(super) const CHECK: Check = Check("Lora");
const FACTORS: [&str; 2] = ["lora_A", "lora_B"];

/// Which layers get an adapter, and of what kind. A layer is picked by the last dotted parts of its
/// name, as in PEFT: `q_proj` or `self_attn.q_proj`.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct LoraConfig {
    pub(super) targets: Vec<String>,
    pub(super) whole: Vec<String>,
    pub(super) rank: usize,
    pub(super) alpha: f64,
    pub(super) dropout: f32,
    /// Whether alpha is divided by the root of the rank, as PEFT's `use_rslora` asks.
    pub(super) is_rank_stabilized: bool,
    /// The base model's name, and PEFT's name for its task.
    pub(super) base: Option<[String; 2]>,
}

impl LoraConfig {
    /// Adapters for these `Linear` layers, with PEFT's defaults: rank 8, alpha 8 and no dropout.
    pub fn new(targets: &[impl AsRef<str>]) -> Self {
        Self {
            targets: names::owned(targets),
            whole: Vec::new(),
            rank: 8,
            alpha: 8.0,
            dropout: 0.0,
            is_rank_stabilized: false,
            base: None,
        }
    }

    /// Sets the rank of each update.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    /// An update is multiplied by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Drops this share of an adapter's input, inside [`training`](crate::training).
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// Layers, such as a new head, that train in full and are saved with the adapters. A head that is tied
    /// to one of them stays tied here, and PEFT by default unties it.
    pub fn modules_to_save(self, modules: &[impl AsRef<str>]) -> Self {
        Self { whole: names::owned(modules), ..self }
    }

    /// Names the base model and PEFT's `task_type`, such as `CAUSAL_LM`, in the saved config. With those,
    /// transformers loads the adapter's folder like a model's.
    pub fn for_model(self, name_or_path: &str, task_type: &str) -> Self {
        Self { base: Some([name_or_path, task_type].map(str::to_owned)), ..self }
    }

    fn scale(&self) -> f64 {
        let rank = self.rank as f64;
        self.alpha / if self.is_rank_stabilized { rank.sqrt() } else { rank }
    }
}

/// Freezes what a `VarBuilder` hands out, and adds a trainable update of low rank to some of the
/// [`Linear`](crate::Linear) layers that are built from it.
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

pub(super) struct State {
    pub config: LoraConfig,
    /// The tensors of a saved adapter, by their keys among the variables.
    pub stored: Option<BTreeMap<String, Stored>>,
    handed_out: BTreeMap<String, Tensor>,
    /// By the name of their layer.
    adapters: BTreeMap<String, Arc<Adapter>>,
    pub variables: BTreeMap<String, Var>,
    /// The base's own tensor for each key that trains in full, where it has one.
    replaced: BTreeMap<String, Option<Tensor>>,
}

impl<'a> Lora<'a> {
    /// New adapters for the model in `base`.
    pub fn new(base: VarBuilder<'a>, config: LoraConfig) -> Result<Self> {
        require!(CHECK, !config.targets.is_empty(), "there are no targets, expected some");
        require!(CHECK, config.rank > 0, "rank is 0, expected 1 or more");
        CHECK.finite("alpha", config.alpha)?;
        Mask::require_share(CHECK, "dropout", config.dropout)?;
        let (handed_out, adapters, variables, replaced) = Default::default();
        let state = State { config, stored: None, handed_out, adapters, variables, replaced };
        Ok(Self { base, state: Arc::new(Mutex::new(state)) })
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

    /// The variables to optimize. Call it once the model is built, also if it will only infer: it fails
    /// if a target or a saved tensor has found no `Linear` layer, and so would have no effect.
    pub fn trainable(&self) -> Result<VarMap> {
        let (state, vars) = (lock(&self.state), VarMap::new());
        state.require_complete()?;
        let parameters = state.variables.clone().into_iter();
        lock(vars.data()).extend(parameters.filter(|(key, _)| !names::is_statistic(key)));
        Ok(vars)
    }

    /// Adds each update into its weight, in place, and switches the adapters off. The model then gives
    /// the same results at the base's speed, and [`Weights::save`](super::Weights::save) writes it.
    pub fn merge(self) -> Result<()> {
        let state = lock(&self.state);
        state.require_complete()?;
        let mut replacements = Vec::new();
        for (key, base) in &state.replaced {
            let Some(base) = base else {
                bail!(
                    "{}: the base has no {key} of the adapter's shape to merge into; expected it there, as `Weights::initialize` would make it",
                    CHECK.0
                )
            };
            replacements.push((base, &state.variables[key]));
        }
        for adapter in state.adapters.values() {
            overwrite(&adapter.weight, &adapter.merged_weight()?)?;
            adapter.retire();
        }
        replacements.into_iter().try_for_each(|(base, values)| overwrite(base, values))
    }
}

fn overwrite(tensor: &Tensor, values: &Tensor) -> Result<()> {
    note_change(tensor);
    tensor.flatten_all()?.slice_set(&values.detach().flatten_all()?, 0, 0)
}

fn layer_of(key: &str) -> &str {
    key.rsplit_once('.').map_or("", |(layer, _)| layer)
}

impl State {
    pub fn require_complete(&self) -> Result<()> {
        let keys = || self.handed_out.keys();
        for target in &self.config.targets {
            require!(
                CHECK,
                self.adapters.keys().any(|layer| names::ends(target, layer)),
                "the target {target:?} is no layer of the model, expected one with a weight such as {}",
                names::listed(keys().filter(|key| self.handed_out[*key].rank() == 2))
            );
        }
        // PEFT lists several usual names of heads, whichever the model has.
        for module in self.config.whole.iter().filter(|_| self.stored.is_none()) {
            require!(
                CHECK,
                keys().any(|key| names::within(module, layer_of(key))),
                "the module to save {module:?} is not in the model, expected part of a key"
            );
        }
        if let Some((layer, _)) = self.adapters.iter().find(|(_, adapter)| !adapter.is_claimed()) {
            bail!("{}: {layer} is a target, expected its weight to go to a Linear layer", CHECK.0)
        }
        let mut stored = self.stored.iter().flat_map(BTreeMap::keys);
        match stored.find(|key| {
            !self.variables.contains_key(*key) && !names::ends("num_batches_tracked", key)
        }) {
            Some(key) => {
                bail!("{}: the adapter has {key}, expected only keys of the model", CHECK.0)
            }
            None => Ok(()),
        }
    }

    fn saved(&self, key: &str) -> Option<&Stored> {
        self.stored.as_ref()?.get(key)
    }

    /// A variable with its saved values, or else with `initial` ones.
    fn variable(
        &mut self,
        key: String,
        (shape, dtype, device): (&Shape, DType, &Device),
        initial: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Var> {
        let values = match (self.saved(&key), &self.stored) {
            (Some(stored), _) => stored.load(dtype, device)?,
            (None, None) => initial()?,
            (None, Some(_)) => bail!("{}: the adapter lacks {key}, expected it", CHECK.0),
        };
        CHECK.shape(&key, &values, shape.dims())?;
        let variable = Var::from_tensor(&leaf(copy_of(&values)?, shape))?;
        self.variables.insert(key, variable.clone());
        Ok(variable)
    }

    fn adapt(&mut self, layer: &str, weight: &Tensor) -> Result<()> {
        let Ok((outputs, inputs)) = weight.dims2() else {
            bail!(
                "{}: the target {layer} has a weight of shape {:?}, expected a Linear layer's",
                CHECK.0,
                weight.dims()
            )
        };
        let (rank, dtype, device) =
            (self.config.rank, compute_dtype(weight.dtype()), weight.device());
        let bound = 1.0 / (inputs as f64).sqrt();
        let mut factor = |name: &str, shape: Shape, init| {
            let initial = || seeded(init, &shape, dtype, device);
            self.variable(format!("{layer}.{name}.weight"), (&shape, dtype, device), initial)
        };
        let factors = [
            factor(FACTORS[0], (rank, inputs).into(), Init::Uniform { lo: -bound, up: bound })?,
            factor(FACTORS[1], (outputs, rank).into(), Init::Const(0.0))?,
        ];
        let (scale, dropout) = (self.config.scale(), self.config.dropout);
        let adapter = Adapter::attach(weight.clone(), factors, scale, dropout);
        self.adapters.insert(layer.to_owned(), adapter);
        Ok(())
    }

    /// What the model gets for `key`, of which the base has `original`.
    fn make(
        &mut self,
        key: &str,
        kind: (&Shape, DType, &Device),
        original: Result<Tensor>,
    ) -> Result<Tensor> {
        let layer = layer_of(key);
        let is_whole = match self.stored {
            Some(_) => self.saved(key).is_some(),
            None => self.config.whole.iter().any(|module| names::within(module, layer)),
        };
        if names::is_statistic(key) && !is_whole {
            return original;
        }
        // A view has an id of its own, so other models that share the base's tensor get no adapter.
        let frozen = original.and_then(|tensor| tensor.detach().reshape(kind.0));
        if is_whole {
            let base = frozen.as_ref().ok().cloned();
            let variable = self.variable(key.to_owned(), kind, || frozen)?;
            self.replaced.insert(key.to_owned(), base);
            return Ok(variable.into_inner());
        }
        let is_target = match self.stored {
            Some(_) => self.saved(&format!("{layer}.{}.weight", FACTORS[0])).is_some(),
            None => self.config.targets.iter().any(|target| names::ends(target, layer)),
        };
        let frozen = frozen?;
        if is_target && names::ends("weight", key) {
            self.adapt(layer, &frozen)?;
        }
        Ok(frozen)
    }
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
        if let Some(tensor) = state.handed_out.get(key) {
            return again(CHECK, key, tensor, &shape, dtype, device);
        }
        let base = self.base.clone().set_device(device.clone());
        let original = base.get_with_hints_dtype(&shape, key, init, dtype);
        let tensor = state.make(key, (&shape, dtype, device), original)?;
        state.handed_out.insert(key.to_owned(), tensor.clone());
        Ok(tensor)
    }

    fn get_unchecked(&self, key: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let shape = self.base.get_unchecked_dtype(key, dtype)?.shape().clone();
        self.get(shape, key, Init::default(), dtype, device)
    }

    fn contains_tensor(&self, key: &str) -> bool {
        self.base.contains_tensor(key) || lock(&self.state).saved(key).is_some()
    }
}
