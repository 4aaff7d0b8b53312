//! The model to talk with, and the one to compare it with.

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device};
use candle_finetune::causal_lm::{CausalLm, Config};
use candle_finetune::source::Source;
use candle_finetune::text_encoder;
use candle_fused::VarBuilder;
use candle_fused::pretrained::read_json;

use crate::model::Model;

pub struct Models {
    tuned: Model<CausalLm>,
    /// What the run began from, unless that is the base of its adapter, and if that is to be compared.
    origin: Option<Model<CausalLm>>,
    /// The most tokens that they take.
    pub max_length: usize,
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
            let origin = Source::find(name).and_then(|own| load(&own, quantize, device));
            origin.with_context(|| format!("--compare needs {name}, which the run started from"))
        };
        let origin = (compares && (source.adapter.is_none() || earlier_adapter.is_some()))
            .then(load_origin)
            .transpose()?;
        let (origin, origin_length) = origin.unzip();
        let (tuned, length) = load(source, quantize, device)?;
        Ok(Self { tuned, origin, max_length: length.min(origin_length.unwrap_or(length)) })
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

/// The model, and the most tokens that it takes.
fn load(
    source: &Source,
    quantize: Option<GgmlDType>,
    device: &Device,
) -> Result<(Model<CausalLm>, usize)> {
    let config = Config::read(source.base.folder())?;
    let mut weights = source.base.weights(DType::F32, device)?.freeze(&["*"])?;
    match quantize.or(source.quantized_as()) {
        None | Some(GgmlDType::F32) => {}
        Some(GgmlDType::F16 | GgmlDType::BF16) => {
            bail!(
                "chat does not support --quantize f16 or bf16, expected f32 or a quantized type such as q8_0 or q4_k"
            )
        }
        Some(kind) => weights = config.with_float_routers(weights.quantize(kind)?)?,
    }
    let build = |vb: VarBuilder| Ok(CausalLm::new(&config, vb)?);
    let mut model = Model::new(weights, build)?;
    if let Some(lora) = model.saved_adapter(source)? {
        model.adapt(lora, build)?;
    }
    Ok((model, config.max_length()))
}

pub fn require_language_model(source: &Source) -> Result<()> {
    ensure!(
        !text_encoder::Config::is_of_encoder(&read_json(source.base.folder().join("config.json"))?),
        "the model is a classifier or an embedder, which writes no text; expected a language model"
    );
    Ok(())
}
