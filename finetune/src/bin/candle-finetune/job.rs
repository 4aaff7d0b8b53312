//! All that is settled before the model loads: its config, the data and the recipe.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Error};
use candle_finetune::causal_lm::Config;
use candle_finetune::data::{Batches, Dataset, Encoder, Example};
use candle_finetune::source::Base;
use candle_finetune::trainer::Recipe;
use candle_fused::distributed::Group;
use candle_fused::pretrained::{self, Checkpoint};
use serde_json::{Value, json};

use crate::args::{Args, Precision};
use crate::resuming::{is_of_version_1, precision_of};

pub struct Job<'a> {
    pub args: &'a Args,
    pub group: &'a Group,
    /// A name on the Hub, or the one true path of a folder or a file.
    pub model: String,
    pub base: Base,
    pub config: Config,
    pub encoder: Encoder,
    pub training: Dataset,
    pub held_out: Dataset,
    /// Of those two.
    pub fingerprints: [u64; 2],
    pub max_length: usize,
    pub device: Device,
    pub precision: Precision,
    pub recipe: Recipe,
    /// The day on which the run began.
    date: String,
    /// Without the keys that only say where it is from.
    config_json: Value,
}

impl<'a> Job<'a> {
    pub fn new(args: &'a Args, group: &'a Group, resumed: Option<&Checkpoint>) -> Result<Self> {
        // Before a download that may take long.
        ensure!(
            !args.resume || resumed.is_some(),
            "{} has no checkpoint to resume",
            args.output.display()
        );
        for path in [&args.data].into_iter().chain(&args.held_out_file) {
            std::fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        let chat_template = args.chat_template.as_deref().map(template_in).transpose()?;
        let device = device(args.device.as_deref(), group)?;
        ensure!(
            args.precision != Some(Precision::Int8) || args.lora.is_some(),
            "--precision int8 is for frozen weights, and without --lora all train; pass --lora, or another --precision"
        );

        if group.size() > 1 {
            // So that one rank downloads it, and not all at once.
            group.on_first(|| {
                Base::find(&args.model).map(drop).map_err(|error| Error::msg(format!("{error:#}")))
            })?;
        }
        let base = Base::find(&args.model)?;
        let folder = base.folder();
        let chat_template = match &base {
            Base::Gguf(file) => chat_template.map(|source| file.chat_template(&source)),
            Base::Folder(_) => chat_template,
        };
        let model = std::fs::canonicalize(&args.model)
            .map_or(args.model.clone(), |path| path.display().to_string());
        ensure!(
            folder.join("config.json").exists() || !folder.join("adapter_config.json").exists(),
            "{} has an adapter, expected a whole model; to go on with its run, pass --resume",
            folder.display()
        );
        let config = Config::read(folder)?;
        let precision = args.precision.or(resumed.and_then(precision_of));
        let precision = precision.unwrap_or_else(|| fastest_precision(&config, &device));
        let mut config_json = pretrained::read_json(folder.join("config.json"))?;
        for key in ["_name_or_path", "transformers_version"] {
            config_json.as_object_mut().map(|keys| keys.remove(key));
        }
        let max_length = config.max_length().min(args.max_length as usize);

        // Some templates print the date, and a resumed run must see the same tokens.
        let first_day = resumed.and_then(|resumed| resumed.settings["date"].as_str());
        let date =
            first_day.map_or_else(|| jiff::ZonedDateTime::now().date().to_string(), str::to_owned);
        let encoder = Encoder::read(folder, chat_template.as_deref(), &date)?;
        // A run of version 1 refused no record, and must go on with its own flags.
        let skips = args.skip_refused
            || resumed.is_some_and(|resumed| {
                is_of_version_1(resumed) || resumed.settings["skips"] == true
            });
        let read = |path: &Path| {
            let dataset = if skips { Dataset::read_skipping } else { Dataset::read }(
                path, &encoder, max_length,
            )?;
            require_known_tokens(&dataset, &encoder, &config).map(|()| dataset)
        };
        let mut training = read(&args.data)?;
        let share_of = |share: f64| (training.len() as f64 * share).round() as usize;
        let held_out = match &args.held_out_file {
            Some(path) => read(path)?,
            None => training
                .split_off(args.held_out.map_or(share_of(0.05).min(200), share_of), args.seed),
        };
        let fingerprints = [&training, &held_out].map(Dataset::fingerprint);
        group.require_same("the data", fingerprints)?;

        let recipe = args.recipe(training.len(), precision);
        recipe.check()?;
        Ok(Self {
            args,
            group,
            model,
            base,
            config,
            encoder,
            training,
            held_out,
            fingerprints,
            max_length,
            device,
            precision,
            recipe,
            date,
            config_json,
        })
    }

    /// What a resumed run must match, besides the recipe.
    pub fn settings(&self) -> Value {
        let datasets = [&self.training, &self.held_out];
        json!({
            "command": "candle-finetune", "date": self.date, "model": self.model, "config": self.config_json,
            "examples": self.fingerprints,
            "skips": datasets.iter().any(|dataset| dataset.findings.skipped > 0),
            "lora": self.args.lora, "batch-size": self.args.batch_size, "precision": format!("{:?}", self.precision),
            "quantize": self.args.quantize.map(|kind| format!("{kind:?}")),
        })
    }

    /// `None` also for files that cannot be opened, which give their error when they load.
    pub fn stored_dtype(&self) -> Option<DType> {
        self.base.weights(DType::F32, &self.device).ok()?.stored_dtype()
    }

    /// A LoRA's frozen base stays in bf16 if its files and its matmuls are, and so takes half the memory.
    pub fn dtype_of_weights(&self) -> DType {
        let is_frozen = self.args.lora.is_some() && self.args.quantize.is_none();
        let has_bf16 = self.device.is_cpu() || candle_fused::has_fast_bf16(&self.device);
        match self.precision {
            Precision::Bf16 => DType::BF16,
            Precision::Mixed | Precision::Int8
                if is_frozen && has_bf16 && self.stored_dtype() == Some(DType::BF16) =>
            {
                DType::BF16
            }
            _ => DType::F32,
        }
    }

    pub fn batches(&self) -> Batches<'_> {
        Batches::new(&self.training, self.args.batch_size, self.args.seed)
    }
}

/// The matmuls of a narrower model are too small to repay their rounding.
fn fastest_precision(config: &Config, device: &Device) -> Precision {
    const NARROWEST: usize = 128;
    let gains = config.hidden_size() >= NARROWEST && candle_fused::has_fast_bf16(device);
    if gains { Precision::Mixed } else { Precision::F32 }
}

fn template_in(path: &Path) -> Result<String> {
    // More than a template may have, so that the error about its size comes from one place.
    const MOST_READ: u64 = 1 << 20;
    let read =
        || std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, MOST_READ));
    let source = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(source.trim_start_matches('\u{feff}').to_owned())
}

fn require_known_tokens(dataset: &Dataset, encoder: &Encoder, config: &Config) -> Result<()> {
    let rows = config.vocab_size();
    match dataset.examples().flat_map(Example::tokens).find(|&token| token as usize >= rows) {
        Some(token) => bail!(
            "the data has the token {:?} with the id {token}, but the model has only {rows} embeddings; expected it resized for its tokenizer",
            encoder.decode(&[token])?
        ),
        None => Ok(()),
    }
}

fn device(name: Option<&str>, group: &Group) -> Result<Device> {
    let ordinal = match name {
        None => return Ok(group.device()?),
        Some("cpu") => return Ok(Device::Cpu),
        Some("cuda") => None,
        Some(name) => {
            let ordinal = name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
            Some(ordinal.context("--device is not cpu, cuda or cuda:N")?)
        }
    };
    ensure!(cfg!(feature = "cuda"), "this build has no CUDA; install it with `--features cuda`");
    let device = ordinal.map_or_else(|| group.device(), Device::new_cuda)?;
    ensure!(device.is_cuda(), "there is no GPU");
    Ok(device)
}
