//! A pretrained Llama with what is to be trained of it, and its part of a checkpoint.

use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device};
use candle_fused::pretrained::{Lora, LoraConfig, Weights};
use candle_fused::{AdamW, VarMap};

use crate::{Config, Llama};

const OPTIMIZER_FILE: &str = "optimizer.safetensors";

pub struct Trainee {
    pub model: Llama,
    /// Every weight, or with LoRA the adapters alone.
    pub vars: VarMap,
    weights: Weights,
    lora: Option<Lora<'static>>,
}

/// Adapters on the queries and values of the model that has this name.
pub fn adapters(rank: usize, model: &str) -> LoraConfig {
    LoraConfig::new(&["q_proj", "v_proj"])
        .rank(rank)
        .alpha(rank as f64)
        .for_model(model, "CAUSAL_LM")
}

impl Trainee {
    pub fn load(
        folder: &Path,
        lora: Option<LoraConfig>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let path = folder.join("config.json");
        let config = std::fs::read_to_string(&path)
            .map_err(Into::into)
            .and_then(|json| Config::parse(&json));
        let config = config.with_context(|| format!("cannot use {}", path.display()))?;
        let weights = Weights::open(folder, dtype, device)?;
        let lora = lora.map(|config| Lora::new(weights.var_builder(), config)).transpose()?;
        let model =
            Llama::new(config, lora.as_ref().map_or(weights.var_builder(), Lora::var_builder))?;
        let vars = lora.as_ref().map_or_else(|| weights.trainable(), Lora::trainable_as_saved)?;
        Ok(Self { model, vars, weights, lora })
    }

    /// Writes a folder that transformers or PEFT loads, with the optimizer's state beside it.
    pub fn save(&self, optimizer: &AdamW, folder: &Path) -> candle_core::Result<()> {
        match &self.lora {
            Some(lora) => lora.save(folder).and_then(|()| self.weights.save_tokenizer(folder))?,
            None => self.weights.save(folder)?,
        }
        optimizer.save(&self.vars, folder.join(OPTIMIZER_FILE))
    }

    pub fn restore(&mut self, optimizer: &mut AdamW, folder: &Path) -> candle_core::Result<()> {
        let name =
            if self.lora.is_some() { "adapter_model.safetensors" } else { "model.safetensors" };
        self.vars.load(folder.join(name))?;
        optimizer.load(&self.vars, folder.join(OPTIMIZER_FILE))
    }
}
