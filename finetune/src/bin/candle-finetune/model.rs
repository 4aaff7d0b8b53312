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
    /// The base, without adapters.
    pub fn new(weights: Weights, build: impl Fn(VarBuilder) -> Result<N>) -> Result<Self> {
        let network = build(weights.var_builder())?;
        require_no_unused_layers(&weights.report().unused)?;
        weights.require_finite()?;
        Ok(Self { network, weights, lora: None, new_tokens: Vec::new() })
    }

    /// The source's adapter, if it has one. It must have been trained on this base.
    pub fn saved_adapter(&self, source: &Source) -> Result<Option<Lora<'static>>> {
        let Some(folder) = &source.adapter else { return Ok(None) };
        source.require_own_base(&self.weights)?;
        Ok(Some(Lora::load(self.weights.var_builder(), folder)?))
    }

    /// Builds the network again, with these adapters.
    pub fn adapt(
        &mut self,
        lora: Lora<'static>,
        build: impl Fn(VarBuilder) -> Result<N>,
    ) -> Result<()> {
        self.network = build(lora.var_builder())?;
        self.lora = Some(lora);
        Ok(())
    }

    pub fn trained(&self, profile: &Profile) -> Trained<'_> {
        match &self.lora {
            Some(lora) if profile.saves_base => Trained::LoraWithBase(lora, &self.weights),
            Some(lora) => Trained::Lora(lora, &self.weights),
            None => Trained::Weights(&self.weights),
        }
    }
}
