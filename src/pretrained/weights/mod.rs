//! A pretrained model's tensors, handed out as variables.

mod loans;
mod quantizing;
mod state;
mod tying;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};
pub use quantizing::LazyTensor;
pub(super) use state::{HEAD_KEY, State};
pub(super) use tying::{own_or_shared, tied_in_base};

use super::companions::companions;
use super::files::{self, CONFIG_FILE, Stored};
use super::question::{answer, ask, is_question};
use super::{Report, names};
use crate::base::{Check, is_real, lock, require};
use crate::distributed::Group;

pub(super) const CHECK: Check = Check("Weights");

/// The safetensors files of a model, as a source of variables. A tensor is read when the model asks
/// for it. Clones share everything.
///
/// A pattern picks the keys that have its dotted parts in a row, with `*` for any one part. So
/// `layer.1` picks `encoder.layer.1.dense.weight`, and not `encoder.layer.10.dense.weight`.
///
/// ```no_run
/// use candle_core::{DType, Device};
/// use candle_fused::pretrained::Weights;
/// use candle_fused::{AdamW, Optimizer, linear};
///
/// let weights = Weights::open("my-model", DType::F32, &Device::Cpu)?
///     .freeze(&["embeddings"])?
///     .initialize(&["classifier"])?;
/// let head = linear(384, 2, weights.var_builder().pp("classifier"))?;
/// println!("{}", weights.report());
/// let optimizer = AdamW::new_lr(weights.trainable()?.all_vars(), 3e-5)?;
/// weights.save("my-tuned-model")?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Weights {
    pub(super) state: Arc<Mutex<State>>,
    pub(super) dtype: DType,
    device: Device,
}

impl Weights {
    /// Opens a folder as transformers or timm saves it, a safetensors file, or an index of shards.
    /// Floats of any dtype will be converted to `dtype`.
    pub fn open(path: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        Self::open_all(&[path], dtype, device)
    }

    /// Opens several such paths, which have no key in common, as one model.
    pub fn open_all(paths: &[impl AsRef<Path>], dtype: DType, device: &Device) -> Result<Self> {
        let mut all = Vec::new();
        for path in paths {
            all.extend(files::weight_files(path.as_ref())?);
        }
        let stored = files::open(&all)?;
        require!(
            CHECK,
            !stored.is_empty(),
            "there are no tensors in {all:?}, expected at least one"
        );
        Self::of(stored, &all[0].with_file_name(""), dtype, device)
    }

    /// These tensors, with the config and the other files in `folder`.
    fn of(
        stored: BTreeMap<String, Stored>,
        folder: &Path,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        require!(CHECK, is_real(dtype), "dtype is {dtype:?}, expected f16, bf16, f32 or f64");
        let config = folder.join(CONFIG_FILE);
        let config = config.is_file().then(|| files::read_json(&config)).transpose()?;
        let state =
            State { config, companions: open_companions(folder)?, stored, ..State::default() };
        Ok(Self { state: Arc::new(Mutex::new(state)), dtype, device: device.clone() })
    }

    /// The weights that are the backend of `vb`, with the key that `name` has there.
    pub(super) fn behind(vb: &VarBuilder, name: &str) -> Option<(Self, String)> {
        ask(vb, name)
    }

    /// Makes constants of the tensors that these patterns pick. `*` picks all. A frozen BatchNorm still
    /// updates its running statistics when it trains, as in PyTorch.
    pub fn freeze(self, patterns: &[impl AsRef<str>]) -> Result<Self> {
        self.set_frozen(names::owned(patterns), true)
    }

    /// Makes variables again of tensors that an earlier [`freeze`](Self::freeze) picked.
    pub fn unfreeze(self, patterns: &[impl AsRef<str>]) -> Result<Self> {
        self.set_frozen(names::owned(patterns), false)
    }

    fn set_frozen(self, patterns: Vec<String>, is_frozen: bool) -> Result<Self> {
        let mut state = lock(&self.state);
        patterns.iter().try_for_each(|pattern| state.require_fresh_keys(pattern))?;
        state.freezing.extend(patterns.into_iter().map(|pattern| (pattern, is_frozen)));
        drop(state);
        Ok(self)
    }

    /// Makes new variables of the keys that these patterns pick, such as a head, whether or not the
    /// files have them. They get their layer's initial values, drawn from the stream that
    /// [`manual_seed`](crate::manual_seed) seeds.
    pub fn initialize(self, patterns: &[impl AsRef<str>]) -> Result<Self> {
        let (mut state, patterns) = (lock(&self.state), names::owned(patterns));
        patterns.iter().try_for_each(|pattern| state.require_unbuilt(pattern))?;
        state.new.extend(patterns);
        drop(state);
        Ok(self)
    }

    /// Names the classes of the head, for the config that [`save`](Self::save) writes. A model such as
    /// `BertForSequenceClassification` then gets a new head if the files have none.
    #[must_use]
    pub fn with_labels(self, labels: &[impl AsRef<str>]) -> Self {
        lock(&self.state).labels = Some(names::owned(labels));
        self
    }

    /// Takes the place of the folder's `config.json` in what [`save`](Self::save) writes. Call it before the
    /// model is built.
    #[must_use]
    pub fn with_config(self, config: serde_json::Value) -> Self {
        lock(&self.state).config = Some(config);
        self
    }

    /// Has the tokenizer and the other files of `folder`, such as an adapter's, take the place of the model's own
    /// files of those names in what is saved.
    pub fn with_companions_of(self, folder: impl AsRef<Path>) -> Result<Self> {
        let (newer, mut state) = (open_companions(folder.as_ref())?, lock(&self.state));
        state.companions.retain(|(name, _)| newer.iter().all(|(other, _)| other != name));
        state.companions.extend(newer);
        drop(state);
        Ok(self)
    }

    /// Lets a model that has no dropout train without it, though its config asks for some.
    #[must_use]
    pub fn allow_missing_dropout(self) -> Self {
        lock(&self.state).allows_missing_dropout = true;
        self
    }

    /// The dtype in which the files have all their floats, if that is one. Opening them in it loses nothing.
    pub fn stored_dtype(&self) -> Option<DType> {
        let state = lock(&self.state);
        let mut dtypes = state
            .stored
            .values()
            .filter(|stored| stored.is_float())
            .map(|stored| stored.info.dtype);
        let first = dtypes.next()?;
        dtypes.all(|dtype| dtype == first).then(|| first.try_into().ok())?
    }

    /// The dtype and the shape of each tensor in the files, of which none is read. A [`LazyTensor`] counts as f32.
    pub fn stored_tensors(&self) -> Result<BTreeMap<String, (DType, Vec<usize>)>> {
        let describe = |(key, stored): (&String, &Stored)| match stored.info.dtype.try_into() {
            Ok(dtype) => Ok((key.clone(), (dtype, stored.info.shape.clone()))),
            Err(error) => Err(files::about(stored.path(), format!("{key}: {error}"))),
        };
        lock(&self.state).stored.iter().map(describe).collect()
    }

    /// What to build the model from. A key that is missing or misshapen, and not new, is an error.
    pub fn var_builder(&self) -> VarBuilder<'static> {
        let backend = Backend(self.clone());
        VarBuilder::from_backend(Box::new(backend), self.dtype, self.device.clone())
    }

    /// The variables to optimize, once the model is built: all but frozen tensors and running statistics. It is an
    /// error if a quantized matrix has not been [frozen](Self::freeze) by name, since that cannot train.
    pub fn trainable(&self) -> Result<VarMap> {
        let (mut state, vars) = (lock(&self.state), VarMap::new());
        require!(
            CHECK,
            !state.handed_out.is_empty(),
            "no tensor is in use, expected the model to be built from `var_builder` first"
        );
        for pattern in &state.new {
            require!(
                CHECK,
                state.handed_out.keys().any(|key| names::within(pattern, key))
                    || state.ties.keys().any(|key| names::within(pattern, key)),
                "{pattern:?} was to be initialized, expected the model to have such a key"
            );
        }
        state.require_trainable()?;
        state.require_quantized_frozen()?;
        state.loans.forget_dropped();
        for (key, tensor) in &state.handed_out {
            if tensor.is_variable() && !names::is_statistic(key) {
                lock(vars.data()).insert(key.clone(), Var::from_tensor(tensor)?);
            }
        }
        Ok(vars)
    }

    /// On every rank, once the model is built: an error unless all have read the same values from their files.
    /// An optimizer's `across` sends only what is [`trainable`](Self::trainable), and not what is frozen.
    pub fn require_same(&self, group: &Group) -> Result<()> {
        let state = lock(&self.state);
        let loaded = state.handed_out.iter().filter(|(key, _)| !state.is_new(key));
        group.require_same_tensors("the model's weights", loaded.map(|(_, tensor)| tensor))
    }

    /// How the files differ from what the model has asked for so far.
    pub fn report(&self) -> Report {
        let state = lock(&self.state);
        let new: Vec<_> =
            state.handed_out.keys().filter(|key| state.is_new(key)).cloned().collect();
        let is_unused = |key: &&String| !state.is_in_use(key) && !state.misshapen.contains(*key);
        Report {
            loaded: state.handed_out.len() - new.len(),
            new,
            missing: state.missing.iter().cloned().collect(),
            misshapen: state.misshapen.iter().cloned().collect(),
            unused: state.stored.keys().filter(is_unused).cloned().collect(),
        }
    }
}

fn open_companions(folder: &Path) -> Result<Vec<(String, Arc<File>)>> {
    let open = |name: String| match File::open(folder.join(&name)) {
        Ok(file) => Ok((name, Arc::new(file))),
        Err(error) => Err(files::about(&folder.join(name), error)),
    };
    companions(&folder)?.into_iter().map(open).collect()
}

struct Backend(Weights);

impl SimpleBackend for Backend {
    fn get(
        &self,
        shape: Shape,
        key: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let mut state = lock(&self.0.state);
        let key = &state.settle_name(key);
        match state.handed_out.get(key) {
            Some(tensor) => again(CHECK, key, tensor, &shape, dtype, device),
            None => state.hand_out(key, shape, init, dtype, device),
        }
    }

    fn get_unchecked(&self, key: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        if is_question(key) {
            return answer(self.0.clone(), key);
        }
        let mut state = lock(&self.0.state);
        let key = &state.settle_name(key);
        let shape = match (state.handed_out.get(key), state.stored.get(key)) {
            (Some(tensor), _) => tensor.shape().clone(),
            (None, Some(stored)) if !state.is_new(key) => stored.info.shape.clone().into(),
            _ => return state.lacks(key),
        };
        drop(state);
        self.get(shape, key, Init::default(), dtype, device)
    }

    fn contains_tensor(&self, key: &str) -> bool {
        let state = lock(&self.0.state);
        let has = |key: &str| state.stored.contains_key(key) || state.handed_out.contains_key(key);
        is_question(key) || has(key) || state.without_base_prefix(key).is_some_and(has)
    }
}

/// A tensor that is asked for a second time. A converted copy would miss every later step.
pub(super) fn again(
    check: Check,
    key: &str,
    tensor: &Tensor,
    shape: &Shape,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    check.shape(key, tensor, shape.dims())?;
    require!(
        check,
        tensor.dtype() == dtype && tensor.device().same_device(device),
        "{key} is in use as {:?} on {:?}, expected the same dtype and device again, not {dtype:?} on {device:?}",
        tensor.dtype(),
        tensor.device()
    );
    Ok(tensor.clone())
}
