//! Where a model's files are: on the Hub, in a folder, in a GGUF file, or under an adapter.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_fused::pretrained::{self, Checkpoints, Weights};
use serde_json::Value;

use crate::causal_lm::Config;
use crate::gguf::{self, GgufModel};

const ADAPTER_CONFIG: &str = "adapter_config.json";

/// A whole model.
pub enum Base {
    /// In transformers' format.
    Folder(PathBuf),
    /// In llama.cpp's.
    Gguf(GgufModel),
}

impl Base {
    /// `name` is a GGUF file, a folder, or a name on the Hub. A model that the decoder does not support is not
    /// downloaded.
    pub fn find(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if !path.is_dir() && (path.exists() || gguf::has_extension(path)) {
            return GgufModel::open(path).map(Self::Gguf);
        }
        Ok(Self::Folder(pretrained::find_if(name, |json| Config::from_json(json).map(drop))?))
    }

    /// It has `config.json` and the tokenizer's files.
    pub fn folder(&self) -> &Path {
        match self {
            Self::Folder(folder) => folder,
            Self::Gguf(model) => model.folder(),
        }
    }

    /// The weights, of which none is read yet.
    pub fn weights(&self, dtype: DType, device: &Device) -> Result<Weights> {
        match self {
            Self::Folder(folder) => Ok(Weights::open(folder, dtype, device)?),
            Self::Gguf(model) => model.weights(dtype, device),
        }
    }

    /// Whether some matrices are quantized in the files.
    pub fn is_quantized(&self) -> bool {
        matches!(self, Self::Gguf(file) if file.quantized_part().0 > 0)
    }

    fn is_adapter(&self) -> bool {
        self.folder().join(ADAPTER_CONFIG).exists() && !self.folder().join("config.json").exists()
    }
}

/// A model, with or without an adapter.
#[non_exhaustive]
pub struct Source {
    /// The weights under the adapter.
    pub base: Base,
    /// A folder in PEFT's format.
    pub adapter: Option<PathBuf>,
    /// Those of the run, if this is one of its checkpoints, and otherwise null.
    pub settings: Value,
}

impl Source {
    /// `name` is what [`Base::find`] takes, an adapter's folder, or a run's, which stands for its last checkpoint.
    pub fn find(name: &str) -> Result<Self> {
        let is_model =
            ["config.json", ADAPTER_CONFIG].iter().any(|file| Path::new(name).join(file).exists());
        let last = if is_model { None } else { Checkpoints::new(name).latest()? };
        let found = match last {
            Some(checkpoint) => Base::Folder(checkpoint.path),
            None => Base::find(name)?,
        };
        let of_run = found.folder().join("training.json");
        let settings = if of_run.is_file() {
            pretrained::read_json(of_run)?["settings"].take()
        } else {
            Value::Null
        };
        if !found.is_adapter() {
            return Ok(Self { base: found, adapter: None, settings });
        }
        let path = found.folder().join(ADAPTER_CONFIG);
        let config = pretrained::read_json(&path)?;
        let base = config["base_model_name_or_path"].as_str().with_context(|| {
            format!("{} has no base_model_name_or_path, expected its base there", path.display())
        })?;
        let about_base = || format!("the base that {} names", path.display());
        let base = Base::find(base).with_context(about_base)?;
        ensure!(!base.is_adapter(), "{} is an adapter too, expected a whole model", about_base());
        Ok(Self { base, adapter: Some(found.folder().to_owned()), settings })
    }
}
