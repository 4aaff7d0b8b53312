//! A network with its weights and adapters, to train, evaluate or chat with.

use anyhow::Result;
use candle_finetune::causal_lm::require_no_unused_layers;
use candle_finetune::source::Source;
use candle_finetune::trainer::Trained;
use candle_fused::VarBuilder;
use candle_fused::pretrained::{Lora, Weights};

use crate::profile::Profile;

pub struct Model<N> {
    pub network: N,
    pub weights: Weights,
    pub lora: Option<Lora<'static>>,
    /// The tokens whose embeddings train beside new adapters.
    pub new_tokens: Vec<u32>,
}

impl<N> Model<N> {
    /// Builds the network from the base's `weights`, with the source's adapter if it has one.
    pub fn load(
        source: &Source,
        weights: Weights,
        build: impl Fn(VarBuilder) -> Result<N>,
    ) -> Result<Self> {
        let mut network = build(weights.var_builder())?;
        require_no_unused_layers(&weights.report().unused)?;
        weights.require_finite()?;
        let mut lora = None;
        if let Some(folder) = &source.adapter {
            source.require_own_base(&weights)?;
            let saved = Lora::load(weights.var_builder(), folder)?;
            network = build(saved.var_builder())?;
            lora = Some(saved);
        }
        Ok(Self { network, weights, lora, new_tokens: Vec::new() })
    }

    pub fn trained(&self, profile: &Profile) -> Trained<'_> {
        match &self.lora {
            Some(lora) if profile.saves_base => Trained::LoraWithBase(lora, &self.weights),
            Some(lora) => Trained::Lora(lora, &self.weights),
            None => Trained::Weights(&self.weights),
        }
    }
}
