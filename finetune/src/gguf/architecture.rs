//! llama.cpp's architectures, and the families that they stand for.

use anyhow::{Context, Result};

use super::container::{Metadata, quoted};
use crate::causal_lm::Config;

pub(crate) const KEY: &str = "general.architecture";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Architecture {
    /// Also Mistral and Mixtral.
    Llama,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma,
    Gemma2,
    Gemma3,
    Olmo2,
    Phi3,
    SmolLm3,
}

use Architecture::*;

/// In the order of the variants: each one's name, and transformers' `model_type`s. A file is read as the first.
const NAMES: [(Architecture, &str, &[&str]); 10] = [
    (Llama, "llama", &["llama", "mistral", "mixtral"]),
    (Qwen2, "qwen2", &["qwen2"]),
    (Qwen3, "qwen3", &["qwen3"]),
    (Qwen3Moe, "qwen3moe", &["qwen3_moe"]),
    (Gemma, "gemma", &["gemma"]),
    (Gemma2, "gemma2", &["gemma2"]),
    (Gemma3, "gemma3", &["gemma3_text", "gemma3"]),
    (Olmo2, "olmo2", &["olmo2"]),
    (Phi3, "phi3", &["phi3"]),
    (SmolLm3, "smollm3", &["smollm3"]),
];

impl Architecture {
    pub fn in_file(metadata: &Metadata) -> Result<Self> {
        let name: &str = metadata.required(KEY)?;
        NAMES.iter().find(|(_, own, _)| *own == name).map(|(found, ..)| *found).with_context(|| {
            let names = NAMES.map(|(_, name, _)| name).join(", ");
            format!("{KEY} is {}, expected one of {names}", quoted(name))
        })
    }

    pub fn of(config: &Config) -> Result<Self> {
        let found = NAMES.iter().find(|(.., types)| types.contains(&config.family.model_type()));
        found
            .map(|(found, ..)| *found)
            .with_context(|| format!("llama.cpp has no {}", config.class))
    }

    pub fn name(self) -> &'static str {
        NAMES[self as usize].1
    }

    pub fn model_type(self) -> &'static str {
        NAMES[self as usize].2[0]
    }

    /// The full name of one of its keys.
    pub fn key(self, name: &str) -> String {
        format!("{}.{name}", self.name())
    }

    /// Whether llama.cpp rotates neighbouring features, where transformers pairs the two halves of a head.
    pub fn interleaves_pairs(self) -> bool {
        matches!(self, Llama | SmolLm3)
    }

    /// Every so many layers, one has no window. It is `None` where llama.cpp has no sliding windows.
    pub fn usual_window_period(self) -> Option<usize> {
        match self {
            Gemma2 => Some(2),
            Gemma3 => Some(6),
            _ => None,
        }
    }

    /// Whether llama.cpp takes the table for a missing head.
    pub fn may_tie_head(self) -> bool {
        self != Olmo2
    }

    pub fn may_have_own_head(self) -> bool {
        !matches!(self, Gemma | Gemma2)
    }
}
