//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device};

use crate::llama::{Config, Llama};

pub struct ModelFiles {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    weights: PathBuf,
}

impl ModelFiles {
    pub fn find(model: &str) -> Result<Self> {
        let file = |name: &str| {
            if !Path::new(model).is_dir() {
                return download(model, name);
            }
            let path = Path::new(model).join(name);
            ensure!(path.is_file(), "the folder {model} has no {name}");
            Ok(path)
        };
        Ok(Self {
            config: file("config.json")?,
            tokenizer: file("tokenizer.json")?,
            weights: file("model.safetensors")?,
        })
    }

    pub fn load(&self, lora_rank: Option<usize>, dtype: DType, device: &Device) -> Result<Llama> {
        let config = Config::parse(&std::fs::read_to_string(&self.config)?)
            .with_context(|| format!("cannot use {}", self.config.display()))?;
        // SAFETY: nothing is meant to change a model's file while it loads.
        let file = unsafe { MmapedSafetensors::new(&self.weights) }?;
        let weights = file
            .tensors()
            .into_iter()
            .map(|(name, _)| Ok((name.clone(), file.load(&name, &Device::Cpu)?.to_dtype(dtype)?)));
        Llama::new(config, weights, lora_rank, device)
            .with_context(|| format!("cannot use {}", self.weights.display()))
    }
}

#[cfg(feature = "hub")]
fn download(model: &str, name: &str) -> Result<PathBuf> {
    let (owner, repository) = model
        .split_once('/')
        .with_context(|| format!("{model} is neither a folder nor a name like owner/model"))?;
    let fetch = || {
        hf_hub::HFClientSync::new()?.model(owner, repository).download_file().filename(name).send()
    };
    fetch().with_context(|| format!("{model} is no folder, and its {name} could not be downloaded"))
}

#[cfg(not(feature = "hub"))]
fn download(model: &str, _: &str) -> Result<PathBuf> {
    anyhow::bail!("{model} is no folder; to download it, run cargo with `--features hub`")
}
