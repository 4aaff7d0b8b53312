//! What tools/pytorch/make_transformers_fixtures.py wrote, and the weights that it used.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, ensure};
use candle::backprop::GradStore;
use candle::{DType, Device, Result, Tensor, Var};
use candle_fused_transformers::Options;
use candle_nn::{VarBuilder, VarMap, loss};

pub const SEED: u64 = 7;
const PERIOD: usize = 65521;

/// These have fused attention, and take [`Options`].
const DECODERS: [&str; 8] =
    ["llama", "qwen2", "qwen3", "mistral", "mixtral", "gemma", "gemma3", "phi3"];
/// So have the families whose names start with one of these.
const OTHER_TRANSFORMERS: [&str; 11] = [
    "bert",
    "distilbert",
    "modernbert",
    "xlm_roberta",
    "debertav2",
    "t5",
    "whisper",
    "vit",
    "clip",
    "siglip",
    "dinov2",
];
/// The simulator is too slow for more.
const ON_CUDA: [&str; 6] = ["llama-lora", "gemma3-window", "bert", "t5", "whisper", "vit"];

#[derive(serde::Deserialize)]
pub struct Fixture {
    #[serde(skip)]
    pub name: String,
    pub family: String,
    pub config: serde_json::Value,
    pub padded: bool,
    pub has_adapter: bool,
    ids: Vec<Vec<u32>>,
    mask: Vec<Vec<u32>>,
    targets: Vec<i64>,
    image: Option<Vec<usize>>,
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub held_out_loss: f64,
    pub loss: f64,
    /// The norm of each, and its product with a probe.
    pub statistics: BTreeMap<String, [f64; 2]>,
    pub gradients: BTreeMap<String, [f64; 2]>,
}

#[derive(Clone)]
pub struct Inputs {
    pub ids: Tensor,
    /// What an encoder takes, while a decoder goes through `ids`.
    pub source: Tensor,
    pub mask: Tensor,
    pub image: Tensor,
    pub offset: usize,
}

pub type Model = Box<dyn FnMut(&Inputs) -> Result<Tensor>>;

pub fn device() -> Device {
    thread_local! {
        static DEVICE: Device = Device::cuda_if_available(0).unwrap();
    }
    DEVICE.with(Device::clone)
}

pub fn folder() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// Runs `check` on each fixture that `is_wanted`, and names all that fail.
pub fn for_each(
    is_wanted: impl Fn(&Fixture) -> bool,
    check: impl Fn(&Fixture) -> anyhow::Result<()>,
) {
    let paths = std::fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path());
    let names =
        paths.filter(|path| path.is_file()).map(|path| path.file_stem().unwrap().to_owned());
    let mut fixtures: Vec<_> = names.map(|name| Fixture::read(name.to_str().unwrap())).collect();
    fixtures.retain(|fixture| {
        is_wanted(fixture) && (!cfg!(feature = "cuda") || ON_CUDA.contains(&&*fixture.name))
    });
    assert!(!fixtures.is_empty());
    let failure =
        |fixture: &Fixture| Some(format!("{}: {:#}", fixture.name, check(fixture).err()?));
    let failures: Vec<String> = fixtures.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Numbers from -1 to 1 that depend on the name, in f64 on the CPU.
pub fn noise(name: &str, dims: &[usize]) -> Result<Tensor> {
    static TABLE: LazyLock<Vec<f64>> = LazyLock::new(|| {
        let split_mix = |position: u64| {
            let state = position.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            (state >> 44) as f64 / f64::from(1 << 19) - 1.0
        };
        (1..=PERIOD as u64).map(split_mix).collect()
    });
    let mut start = name.bytes().fold(0, |start, byte| (start * 257 + usize::from(byte)) % PERIOD);
    let len = dims.iter().product();
    let mut values = Vec::with_capacity(len);
    while values.len() < len {
        values.extend_from_slice(&TABLE[start..PERIOD.min(start + len - values.len())]);
        start = 0;
    }
    Tensor::from_vec(values, dims, &Device::Cpu)
}

pub fn weight(name: &str, dims: &[usize], dtype: DType) -> Result<Tensor> {
    let is_scale = name.ends_with("weight") || name.ends_with("running_var");
    let (scale, shift) = match dims {
        [_, fan_in @ ..] if dims.len() > 1 => {
            ((3.0 / fan_in.iter().product::<usize>() as f64).sqrt(), 0.0)
        }
        _ => (0.25, f64::from(u8::from(is_scale))),
    };
    noise(name, dims)?.affine(scale, shift)?.to_dtype(dtype)?.to_device(&device())
}

pub fn number(tensor: &Tensor) -> Result<f64> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.sum_all()?.to_scalar()
}

/// The norm of the difference, relative to that of `expected`.
pub fn gap(actual: &Tensor, expected: &Tensor) -> Result<f64> {
    let [actual, expected] =
        [actual, expected].map(|x| x.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64));
    let (actual, expected) = (actual?, expected?);
    Ok((number(&(actual - &expected)?.sqr()?)? / number(&expected.sqr()?)?).sqrt())
}

impl Fixture {
    pub fn read(name: &str) -> Self {
        let text = std::fs::read_to_string(folder().join(format!("{name}.json"))).unwrap();
        Self { name: name.to_owned(), ..serde_json::from_str(&text).unwrap() }
    }

    pub fn is_convolutional(&self) -> bool {
        self.config.as_object().is_some_and(|config| config.is_empty())
    }

    pub fn takes_options(&self) -> bool {
        DECODERS.contains(&&*self.family)
            || OTHER_TRANSFORMERS.iter().any(|start| self.family.starts_with(start))
    }

    pub fn generates(&self) -> bool {
        DECODERS.contains(&&*self.family)
            || self.family == "t5"
            || !(self.takes_options() || self.is_convolutional())
    }

    /// Deep networks of ReLUs and small batches magnify roundings, and some transformers take no f64.
    pub fn dtype(&self) -> DType {
        if self.is_convolutional() { DType::F64 } else { DType::F32 }
    }

    pub fn tolerance(&self) -> f64 {
        if self.is_convolutional() { 1e-7 } else { 5e-5 }
    }

    pub fn tensors(&self, dtype: DType) -> Result<HashMap<String, Tensor>> {
        self.shapes
            .iter()
            .map(|(name, dims)| Ok((name.clone(), weight(name, dims, dtype)?)))
            .collect()
    }

    /// The weights as variables, behind a builder that cannot make any more.
    pub fn variables(&self, dtype: DType) -> Result<(VarMap, VarBuilder<'static>)> {
        let (vars, mut tensors) = (VarMap::new(), self.tensors(dtype)?);
        for (name, tensor) in &mut tensors {
            let var = Var::from_tensor(tensor)?;
            *tensor = var.as_tensor().clone();
            vars.data().lock().unwrap().insert(name.clone(), var);
        }
        Ok((vars, VarBuilder::from_tensors(tensors, dtype, &device())))
    }

    pub fn inputs(&self, dtype: DType) -> Result<Inputs> {
        let (ids, mask) =
            (Tensor::new(self.ids.clone(), &device())?, Tensor::new(self.mask.clone(), &device())?);
        let image = noise("image", self.image.as_deref().unwrap_or_default())?;
        Ok(Inputs {
            source: ids.clone(),
            ids,
            mask,
            image: image.to_dtype(dtype)?.to_device(&device())?,
            offset: 0,
        })
    }

    /// What the config and the inputs ask for, where the model has no argument for it.
    pub fn options(&self, inputs: &Inputs) -> Options {
        let mut options = Options::new();
        if self.padded && self.generates() {
            options = options.padding_mask(&inputs.mask);
        }
        if self.family == "clip" {
            options =
                options.attention_dropout(self.config["attention_dropout"].as_f64().unwrap_or(0.0));
        }
        options
    }

    pub fn targets(&self) -> Result<Tensor> {
        let targets = Tensor::new(&self.targets[..], &device())?;
        if self.targets.len() == self.ids.concat().len() {
            targets.reshape((self.ids.len(), ()))
        } else {
            Ok(targets)
        }
    }

    /// From plain logits.
    pub fn loss_of(&self, model: &mut Model, inputs: &Inputs) -> Result<Tensor> {
        loss::cross_entropy(&self.options(inputs).run(|| model(inputs))?, &self.targets()?)
    }

    pub fn check_loss(&self, loss: &Tensor, expected: f64) -> anyhow::Result<()> {
        let loss = number(loss)?;
        ensure!(
            (loss - expected).abs() <= self.tolerance() * expected,
            "the loss is {loss}, expected {expected}"
        );
        Ok(())
    }

    /// Every variable has the reference's gradient, or like there none.
    pub fn check_gradients(&self, vars: &VarMap, grads: &GradStore) -> anyhow::Result<()> {
        let vars = vars.data().lock().unwrap();
        let found = |(name, var): (&String, &Var)| Some((name.clone(), grads.get(var)?.clone()));
        let found: HashMap<_, _> = vars.iter().filter_map(found).collect();
        let extra = found.keys().find(|name| !self.gradients.contains_key(*name));
        ensure!(extra.is_none(), "{extra:?} has a gradient");
        self.check_summaries(&self.gradients, &found)
    }

    pub fn check_summaries(
        &self,
        expected: &BTreeMap<String, [f64; 2]>,
        actual: &HashMap<String, Tensor>,
    ) -> anyhow::Result<()> {
        // Some gradients are zero but for roundings, such as that of the keys' bias.
        let floor = expected.values().map(|[norm, _]| norm / 100.0).fold(0.0, f64::max);
        for (name, &[norm, product]) in expected {
            let tensor = actual.get(name).with_context(|| format!("{name} is missing"))?;
            let tensor = tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?;
            let probe = noise(&format!("probe {name}"), tensor.dims())?;
            let ours = [number(&tensor.sqr()?)?.sqrt(), number(&(tensor * probe)?)?];
            let allowed = self.tolerance() * norm.max(floor);
            ensure!(
                (ours[0] - norm).abs() <= allowed && (ours[1] - product).abs() <= allowed,
                "{name} has {ours:?}, expected {:?}",
                [norm, product]
            );
        }
        Ok(())
    }
}
