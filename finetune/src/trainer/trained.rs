//! The places where a model's variables may be.

use std::path::Path;

use candle_core::Result;
use candle_fused::VarMap;
use candle_fused::pretrained::{Lora, Weights};

const VARIABLES_FILE: &str = "model.safetensors";

/// What a model was built from, which decides what trains and what a checkpoint holds.
#[derive(Clone, Copy)]
pub enum Trained<'a> {
    /// Variables, which are saved as `model.safetensors`.
    Variables(&'a VarMap),
    /// Pretrained weights, which are saved as a folder for transformers.
    Weights(&'a Weights),
    /// Adapters, which are saved for PEFT with the tokenizer of their base.
    Lora(&'a Lora<'a>, &'a Weights),
    /// Adapters, which are saved [with their base](Lora::save_with_base), as a classifier's must be.
    LoraWithBase(&'a Lora<'a>, &'a Weights),
}

impl Trained<'_> {
    pub(super) fn variables(self) -> Result<VarMap> {
        match self {
            Self::Variables(vars) => Ok(vars.clone()),
            Self::Weights(weights) => weights.trainable(),
            Self::Lora(lora, _) | Self::LoraWithBase(lora, _) => lora.trainable_as_saved(),
        }
    }

    pub(super) fn save(self, folder: &Path) -> Result<()> {
        match self {
            Self::Variables(vars) => vars.save(folder.join(VARIABLES_FILE)),
            Self::Weights(weights) => weights.save(folder),
            Self::Lora(lora, base) => lora.save(folder).and_then(|()| base.save_tokenizer(folder)),
            Self::LoraWithBase(lora, _) => lora.save_with_base(folder),
        }
    }

    pub(super) fn resume_from(self, folder: &Path) -> Result<()> {
        match self {
            Self::Variables(vars) => vars.clone().load(folder.join(VARIABLES_FILE)),
            Self::Weights(weights) => weights.resume_from(folder),
            Self::Lora(lora, _) | Self::LoraWithBase(lora, _) => lora.resume_from(folder),
        }
    }

    pub(super) fn base(&self) -> Option<&Weights> {
        match self {
            Self::Variables(_) => None,
            Self::Weights(weights) | Self::Lora(_, weights) | Self::LoraWithBase(_, weights) => {
                Some(weights)
            }
        }
    }
}
