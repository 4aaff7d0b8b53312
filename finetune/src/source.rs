//! Where a model's files are: on the Hub, in a folder, in a GGUF file, or under an adapter.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device};
use candle_fused::pretrained::{self, Checkpoints, Weights};
use serde_json::Value;

use crate::data::{Encoder, TextTokenizer};
use crate::gguf::{self, GgufModel};
use crate::{causal_lm, text_encoder};

const ADAPTER_CONFIG: &str = "adapter_config.json";
/// Without this check, an adapter would be put on weights that it does not fit, in silence.
pub(crate) const CHANGED_BASE: &str = "the base's weights have changed since the adapter was trained; restore the original base model";

/// A whole model.
pub enum Base {
    /// In transformers' format.
    Folder(PathBuf),
    /// In llama.cpp's.
    Gguf(GgufModel),
}

impl Base {
    /// `name` is a GGUF file, a folder, or a name on the Hub. A model that neither the decoder nor the encoder
    /// supports is not downloaded.
    pub fn find(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if !path.is_dir() && (path.exists() || gguf::has_extension(path)) {
            return GgufModel::open(path).map(Self::Gguf);
        }
        let accept = |json: &Value| match text_encoder::Config::is_of_encoder(json) {
            true => text_encoder::Config::from_json(json).map(drop),
            false => causal_lm::Config::from_json(json).map(drop),
        };
        Ok(Self::Folder(pretrained::find_if(name, accept)?))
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
            Self::Folder(folder) => {
                // `Weights` refuses a folder that has an adapter too, which the source applies.
                let file = self.file_of_weights().filter(|_| self.has(ADAPTER_CONFIG));
                Ok(Weights::open(file.as_ref().unwrap_or(folder), dtype, device)?)
            }
            Self::Gguf(model) => model.weights(dtype, device),
        }
    }

    /// Whether some matrices are quantized in the files.
    pub fn is_quantized(&self) -> bool {
        matches!(self, Self::Gguf(file) if file.quantized_part().0 > 0)
    }

    fn has(&self, file: &str) -> bool {
        self.folder().join(file).exists()
    }

    fn file_of_weights(&self) -> Option<PathBuf> {
        let names = ["model.safetensors", "model.safetensors.index.json"];
        names.into_iter().find(|name| self.has(name)).map(|name| self.folder().join(name))
    }

    fn is_only_adapter(&self) -> bool {
        self.has(ADAPTER_CONFIG) && !(self.file_of_weights().is_some() && self.has("config.json"))
    }
}

/// A model, with or without an adapter.
#[non_exhaustive]
pub struct Source {
    /// The weights under the adapter.
    pub base: Base,
    /// The base's name on the Hub, or the one true path of its folder or file.
    pub base_name: String,
    /// A folder in PEFT's format. It is the base's own if that has an adapter beside its weights.
    pub adapter: Option<PathBuf>,
    /// The adapter's `adapter_config.json`, or null if there is no adapter.
    pub adapter_config: Value,
    /// Those of the run, if this is one of its checkpoints, and otherwise null.
    pub settings: Value,
}

impl Source {
    /// `name` is what [`Base::find`] takes, an adapter's folder, or a run's, which stands for its last checkpoint.
    pub fn find(name: &str) -> Result<Self> {
        let (found, name) = match last_checkpoint(Path::new(name))? {
            Some(path) => (Base::Folder(path.clone()), path.display().to_string()),
            None => (Base::find(name)?, name.to_owned()),
        };
        let settings = match found.has("training.json") {
            true => pretrained::read_json(found.folder().join("training.json"))?["settings"].take(),
            false => Value::Null,
        };
        let path = found.folder().join(ADAPTER_CONFIG);
        let adapter = path.exists().then(|| found.folder().to_owned());
        let adapter_config =
            if adapter.is_some() { pretrained::read_json(&path)? } else { Value::Null };
        if !found.is_only_adapter() {
            return Ok(Self {
                base: found,
                base_name: in_full(&name),
                adapter,
                adapter_config,
                settings,
            });
        }
        let name = adapter_config["base_model_name_or_path"].as_str().with_context(|| {
            format!(
                "{} has no base_model_name_or_path; set it to the base model's name or folder",
                path.display()
            )
        })?;
        let about_base = || format!("the base model named in {}", path.display());
        let base = require_no_missing_step(Path::new(name))
            .and_then(|()| Base::find(name))
            .with_context(about_base)?;
        ensure!(
            !base.has(ADAPTER_CONFIG),
            "{} is an adapter too, expected a whole model",
            about_base()
        );
        Ok(Self { base, base_name: in_full(name), adapter, adapter_config, settings })
    }

    /// The folder whose `config.json` describes the whole. A classifier's adapter may have its own, for the labels.
    pub fn folder_of_config(&self) -> &Path {
        let own = self.adapter.as_deref().filter(|folder| folder.join("config.json").is_file());
        own.unwrap_or(self.base.folder())
    }

    /// A language model's tokenizer and chat template, as [`Encoder::read`] gives them. If the adapter has a
    /// tokenizer, as a run's does, its files are read instead of the base's.
    pub fn encoder(&self, chat_template: Option<&str>, today: &str) -> Result<Encoder> {
        Encoder::of_adapted(self.base.folder(), self.adapter.as_deref(), chat_template, today)
    }

    /// A classifier's or an embedder's tokenizer, which may be the adapter's too. `own_limit` replaces the length
    /// limit in the tokenizer's files, as sentence-transformers' `max_seq_length` does.
    pub fn text_tokenizer(
        &self,
        max_length: usize,
        own_limit: Option<usize>,
    ) -> Result<TextTokenizer> {
        TextTokenizer::of_adapted(
            self.base.folder(),
            self.adapter.as_deref(),
            max_length,
            own_limit,
        )
    }

    /// Once a model is built from the base's `weights`: an error if a run's adapter was trained on others.
    pub fn require_own_base(&self, weights: &Weights) -> Result<()> {
        let Some(recorded) = self.fingerprint_of_base() else { return Ok(()) };
        ensure!(weights.fingerprint()? == recorded, CHANGED_BASE);
        Ok(())
    }

    /// What a run has recorded of a base that lies elsewhere.
    pub(crate) fn fingerprint_of_base(&self) -> Option<u64> {
        self.settings["base"].as_u64().filter(|_| !self.has_saved_base())
    }

    /// Whether the weights are in the checkpoint itself: fully tuned, or as a copy beside their adapter.
    pub(crate) fn has_saved_base(&self) -> bool {
        self.adapter.as_deref().is_none_or(|adapter| adapter == self.base.folder())
    }

    /// The type in which the run has held its base, if it is one with `--quantize`.
    pub fn quantized_as(&self) -> Option<GgmlDType> {
        // The settings spell q4_k as Q4K.
        gguf::type_named(&self.settings["quantize"].as_str()?.replace('K', "_K")).ok()
    }

    /// Its folder, if it is a checkpoint of a run.
    pub fn checkpoint(&self) -> Option<&Path> {
        self.settings.is_object().then(|| self.adapter.as_deref().unwrap_or(self.base.folder()))
    }
}

/// `None` unless `path` is a run's folder.
fn last_checkpoint(path: &Path) -> Result<Option<PathBuf>> {
    if ["config.json", ADAPTER_CONFIG].iter().any(|file| path.join(file).exists()) {
        return Ok(None);
    }
    require_no_missing_step(path)?;
    let last = Checkpoints::new(path).latest()?.map(|checkpoint| checkpoint.path);
    ensure!(
        last.is_some() || !path.is_dir(),
        "{} has no config.json, no {ADAPTER_CONFIG} and no checkpoint, expected a model, an adapter or a run",
        path.display()
    );
    Ok(last)
}

/// Otherwise RUN/step-9 would be looked for on the Hub.
fn require_no_missing_step(path: &Path) -> Result<()> {
    let is_step =
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"step-"));
    if let Some(run) = path.parent().filter(|run| is_step && run.is_dir() && !path.exists()) {
        let steps = Checkpoints::new(run).steps();
        bail!("there is no {}; that run has the steps {steps:?}", path.display())
    }
    Ok(())
}

fn in_full(name: &str) -> String {
    std::fs::canonicalize(name).map_or(name.to_owned(), |path| path.display().to_string())
}
