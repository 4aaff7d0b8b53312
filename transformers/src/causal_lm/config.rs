//! Picks a model's `Config` by its `model_type`.

use std::path::Path;

use candle::{Error, Result, bail};
use candle_nn::pretrained::read_json;
use serde::Deserialize;
use serde_json::Value;

use crate::models::{gemma, gemma3, llama, mistral, mixtral, phi3, qwen2, qwen3};

/// The `config.json` of a supported language model.
#[derive(Clone, Debug)]
pub struct Config {
    pub(super) family: Family,
    max_length: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Family {
    Llama(llama::Config),
    Qwen2(qwen2::Config),
    Qwen3(qwen3::Config),
    Mistral(mistral::Config),
    Mixtral(mixtral::Config),
    Gemma(gemma::Config),
    Gemma3(gemma3::Config),
    Phi3(phi3::Config),
}

impl Config {
    /// Reads the `config.json` in a model's folder.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join("config.json");
        Self::from_json(&read_json(&path)?)
            .map_err(|error| Error::msg(format!("{}: {error}", path.display())))
    }

    /// Keys that are missing have transformers' defaults. What the model could not follow is an error.
    pub fn from_json(json: &Value) -> Result<Self> {
        let family = match json["model_type"].as_str() {
            Some("llama") => llama::LlamaConfig::deserialize(json)
                .map(|config| Family::Llama(config.into_config(false))),
            Some("qwen2") => Deserialize::deserialize(json).map(Family::Qwen2),
            Some("qwen3") => Deserialize::deserialize(json).map(Family::Qwen3),
            Some("mistral") => Deserialize::deserialize(json).map(Family::Mistral),
            Some("mixtral") => Deserialize::deserialize(json).map(Family::Mixtral),
            Some("gemma") => Deserialize::deserialize(json).map(Family::Gemma),
            Some("gemma3_text") => Deserialize::deserialize(json).map(Family::Gemma3),
            Some("phi3") => Deserialize::deserialize(json).map(Family::Phi3),
            _ => bail!(
                "model_type is {}, expected one of llama, qwen2, qwen3, mistral, mixtral, gemma, gemma3_text, phi3",
                json["model_type"]
            ),
        };
        let mut family = family.map_err(Error::msg)?;
        Ok(Self { max_length: *family.positions(), family })
    }

    /// The most tokens that the model takes at once.
    pub fn max_length(&self) -> usize {
        self.max_length
    }

    /// Lowers that limit, which saves the memory of long rotary tables.
    #[must_use]
    pub fn limited_to(mut self, max_length: usize) -> Self {
        self.max_length = self.max_length.min(max_length);
        // Phi-3's rotation depends on its own limit.
        if !matches!(self.family, Family::Phi3(_)) {
            *self.family.positions() = self.max_length;
        }
        self
    }

    /// The `Linear` layers of each block, as targets for LoRA. Mixtral's experts are left out.
    pub fn linear_layers(&self) -> &'static [&'static str] {
        match self.family {
            Family::Phi3(_) => &["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
            Family::Mixtral(_) => &["q_proj", "k_proj", "v_proj", "o_proj"],
            _ => &["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        }
    }
}

impl Family {
    fn positions(&mut self) -> &mut usize {
        match self {
            Self::Llama(config) => &mut config.max_position_embeddings,
            Self::Qwen2(config) => &mut config.max_position_embeddings,
            Self::Qwen3(config) => &mut config.max_position_embeddings,
            Self::Mistral(config) => &mut config.max_position_embeddings,
            Self::Mixtral(config) => &mut config.max_position_embeddings,
            Self::Gemma(config) => &mut config.max_position_embeddings,
            Self::Gemma3(config) => &mut config.max_position_embeddings,
            Self::Phi3(config) => &mut config.max_position_embeddings,
        }
    }
}
