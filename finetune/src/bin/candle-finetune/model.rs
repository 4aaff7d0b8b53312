//! The model to train or to evaluate, with or without adapters.

use anyhow::{Context, Result};
use candle_finetune::causal_lm::require_no_unused_layers;
use candle_finetune::source::Base;
use candle_finetune::trainer::Trained;
use candle_fused::pretrained::{Lora, LoraConfig, Weights};

use crate::kinds::{Kind, Lesson};
use crate::setup::{Setup, Trains};
use crate::start::Start;

pub struct Model<K: Kind> {
    pub network: K::Network,
    /// The tokens whose rows train beside new adapters.
    pub new_tokens: Vec<u32>,
    weights: Weights,
    lora: Option<Lora<'static>>,
}

impl<K: Kind> Model<K> {
    /// With the source's adapter if it has one, and otherwise with new ones if there is a config for them.
    pub fn load(
        lesson: &Lesson<K>,
        setup: &Setup,
        new_adapters: Option<LoraConfig>,
    ) -> Result<Self> {
        let (kind, source) = (&lesson.kind, &setup.source);
        let mut weights = open(&source.base, kind, setup)?;
        if let Some(folder) = &source.adapter {
            weights = weights.with_companions_of(folder)?;
        }
        // For a new head.
        candle_fused::manual_seed(setup.seed);
        let base = kind.build(weights.var_builder())?;
        require_no_unused_layers(&weights.report().unused)?;
        weights.require_finite()?;

        let (name, mut new_tokens) = (&source.base_name, Vec::new());
        let lora = match (&source.adapter, new_adapters) {
            (Some(folder), _) => {
                source.require_own_base(&weights)?;
                Lora::load(weights.var_builder(), folder)?
            }
            (None, Some(mut config)) => {
                let tokens = K::new_tokens(lesson, &base, setup)?;
                for layer in tokens.layers.iter().filter(|_| !tokens.ids.is_empty()) {
                    config = config.trainable_tokens(layer, &tokens.ids);
                }
                new_tokens = tokens.ids;
                candle_fused::manual_seed(setup.seed);
                Lora::new(weights.var_builder(), config)?
            }
            (None, None) => return Ok(Self { network: base, new_tokens, weights, lora: None }),
        };
        let lora = lora.for_model(name, K::PROFILE.peft_task);
        let network = kind.build(lora.var_builder())?;
        lora.trainable().with_context(|| {
            format!(
                "cannot adapt the model, whose blocks have the Linear layers {}",
                kind.shape().linear_layers.join(", ")
            )
        })?;
        Ok(Self { network, new_tokens, weights, lora: Some(lora) })
    }

    pub fn trained(&self) -> Trained<'_> {
        match &self.lora {
            Some(lora) if K::PROFILE.peft_task == "SEQ_CLS" => {
                Trained::LoraWithBase(lora, &self.weights)
            }
            Some(lora) => Trained::Lora(lora, &self.weights),
            None => Trained::Weights(&self.weights),
        }
    }

    /// The model before its training. Under a LoRA it shares the base's weights.
    pub fn as_it_began(&self, kind: &K, start: &Start, setup: &Setup) -> Result<K::Network> {
        let weights = match &start.base {
            Some(base) => open(base, kind, setup)?.freeze(&["*"])?,
            None => self.weights.clone(),
        };
        kind.build(match &start.adapter {
            Some(folder) => Lora::load(weights.var_builder(), folder)?.var_builder(),
            None => weights.var_builder(),
        })
    }
}

fn open(base: &Base, kind: &impl Kind, setup: &Setup) -> Result<Weights> {
    let mut weights = base.weights(setup.dtype_of_weights(setup.precision(kind)), &setup.device)?;
    if setup.trains == Trains::Everything {
        weights = weights.keep_float(&["*"])?;
    }
    if let Some(quantized) = setup.quantize {
        weights = weights.quantize(quantized)?;
    }
    kind.prepare(weights)
}
