//! The model to talk with, and the one to compare it with.

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device};
use candle_finetune::causal_lm::{CausalLm, Config, require_no_unused_layers};
use candle_finetune::source::Source;
use candle_finetune::text_encoder;
use candle_fused::pretrained::{Lora, read_json};

pub struct Models {
    tuned: Loaded,
    /// What the run began from, unless that is the base of its adapter, and if that is to be compared.
    origin: Option<Loaded>,
    /// The most tokens that they take.
    pub max_length: usize,
}

struct Loaded {
    network: CausalLm,
    lora: Option<Lora<'static>>,
    max_length: usize,
}

impl Models {
    pub fn load(
        source: &Source,
        compares: bool,
        quantize: Option<GgmlDType>,
        device: &Device,
    ) -> Result<Self> {
        let earlier_adapter = source.settings["adapter"].as_str();
        let load_origin = || {
            let name = earlier_adapter.or(source.settings["model"].as_str()).context(
                "--compare needs a run or an adapter, and this model does not say what it was tuned from",
            )?;
            let origin = Source::find(name).and_then(|own| Loaded::new(&own, quantize, device));
            origin.with_context(|| format!("--compare needs {name}, which the run began from"))
        };
        let origin = (compares && (source.adapter.is_none() || earlier_adapter.is_some()))
            .then(load_origin)
            .transpose()?;
        let tuned = Loaded::new(source, quantize, device)?;
        let max_length = origin.iter().map(|own| own.max_length).fold(tuned.max_length, usize::min);
        Ok(Self { tuned, origin, max_length })
    }

    pub fn tuned(&self) -> &CausalLm {
        &self.tuned.network
    }

    /// Gives `work` the model as it was before its tuning. For an adapter, that is the same one with the adapter off.
    pub fn with_base(&self, work: impl FnOnce(&CausalLm) -> Result<()>) -> Result<()> {
        match (&self.origin, &self.tuned.lora) {
            (Some(origin), _) => work(&origin.network),
            (None, Some(lora)) => lora.disabled(|| Ok(work(self.tuned())))?,
            (None, None) => bail!("there is no base to compare with"),
        }
    }
}

impl Loaded {
    fn new(source: &Source, quantize: Option<GgmlDType>, device: &Device) -> Result<Self> {
        let config = Config::read(source.base.folder())?;
        let mut weights = source.base.weights(DType::F32, device)?.freeze(&["*"])?;
        match quantize.or(source.quantized_as()) {
            None | Some(GgmlDType::F32) => {}
            Some(GgmlDType::F16 | GgmlDType::BF16) => {
                bail!("--quantize is a type of 16 bits, expected f32 or one such as q8_0 or q4_k")
            }
            Some(kind) => weights = config.with_float_routers(weights.quantize(kind)?)?,
        }
        let adapter = source.adapter.as_ref();
        let lora = adapter.map(|folder| Lora::load(weights.var_builder(), folder)).transpose()?;
        let builder = lora.as_ref().map_or_else(|| weights.var_builder(), Lora::var_builder);
        let network = CausalLm::new(&config, builder)?;
        require_no_unused_layers(&weights.report().unused)?;
        source.require_own_base(&weights)?;
        Ok(Self { network, lora, max_length: config.max_length() })
    }
}

pub fn require_language_model(source: &Source) -> Result<()> {
    ensure!(
        !text_encoder::Config::is_of_encoder(&read_json(source.base.folder().join("config.json"))?),
        "the model is a classifier or an embedder, which writes no text; expected a language model"
    );
    Ok(())
}
