//! What training and `eval` both settle before they know the task: the model's files, the data's, and the device.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Error};
use candle_finetune::data::Files;
use candle_finetune::source::{Base, Source};
use candle_fused::distributed::Group;
use candle_fused::pretrained::Checkpoint;
use candle_fused::quantized::GgmlDType;
use clap::ValueEnum;
use serde_json::Value;

use crate::args::{Args, Precision, Shared};
use crate::profile::{Profile, Shape};

#[derive(Clone, Copy, PartialEq)]
pub enum Trains {
    Everything,
    Adapters,
    Nothing,
}

pub struct Setup {
    pub group: Group,
    pub source: Source,
    pub files: Files,
    pub held_out_files: Option<Files>,
    pub trains: Trains,
    pub device: candle_core::Device,
    pub chat_template: Option<String>,
    /// The day on which the run began. Some templates print it, and a resumed run must see the same tokens.
    pub date: String,
    pub skips_refused: bool,
    pub max_length: usize,
    pub quantize: Option<GgmlDType>,
    pub beta: Option<f64>,
    pub seed: u64,
    pub resumed: Option<Checkpoint>,
    /// The dtype in which the files have all their floats, if that is one.
    pub stored_dtype: Option<DType>,
    batch_size: Option<NonZeroUsize>,
    precision: Option<Precision>,
}

impl Setup {
    pub fn for_training(args: &Args, group: &Group, resumed: Option<&Checkpoint>) -> Result<Self> {
        // Before a download that may take long.
        let files = args.shared.files(&args.data)?;
        let held_out_files = (!args.held_out_file.is_empty())
            .then(|| args.shared.files(&args.held_out_file))
            .transpose()?;
        let trains = if args.lora.is_some() { Trains::Adapters } else { Trains::Everything };
        let shared = Self::new(&args.model, files, &args.shared, trains, group, resumed)?;
        Ok(Self { held_out_files, seed: args.seed, ..shared })
    }

    pub fn for_eval(model: &str, data: &[PathBuf], flags: &Shared, group: &Group) -> Result<Self> {
        Self::new(model, flags.files(data)?, flags, Trains::Nothing, group, None)
    }

    /// A model that is an adapter trains as one, whatever `trains` says.
    fn new(
        model: &str,
        files: Files,
        flags: &Shared,
        trains: Trains,
        group: &Group,
        resumed: Option<&Checkpoint>,
    ) -> Result<Self> {
        // Before a download that may take long.
        let chat_template = flags.chat_template.as_deref().map(template_in).transpose()?;
        let device = crate::device::device(flags.device.as_deref(), group)?;
        if group.size() > 1 {
            // So that one rank downloads it, and not all at once.
            group.on_first(|| {
                Source::find(model).map(drop).map_err(|error| Error::msg(format!("{error:#}")))
            })?;
        }
        let source = Source::find(model)?;
        let has_adapter = source.adapter.is_some();
        let trains =
            if has_adapter && trains == Trains::Everything { Trains::Adapters } else { trains };
        if trains == Trains::Everything {
            ensure!(
                flags.precision != Some(Precision::Int8),
                "--precision int8 applies only to frozen weights, and none are frozen without LoRA; pass --lora RANK, or another --precision"
            );
            ensure!(
                flags.quantize.is_none(),
                "--quantize applies only to frozen weights, and none are frozen without LoRA; pass --lora RANK, or leave --quantize out"
            );
        }

        // `eval` goes by the run that it evaluates, so that it finds what that run has found.
        let of_run = if trains == Trains::Nothing { &source.settings } else { &Value::Null };
        let earlier = resumed.map_or(of_run, |resumed| &resumed.settings);
        let today = || jiff::ZonedDateTime::now().date().to_string();
        Ok(Self {
            group: group.clone(),
            files,
            held_out_files: None,
            trains,
            chat_template: match &source.base {
                Base::Gguf(file) => chat_template.map(|source| file.chat_template(&source)),
                Base::Folder(_) => chat_template,
            },
            date: earlier["date"].as_str().map_or_else(today, str::to_owned),
            // A run of version 1 refused no record, and must go on with its own flags.
            skips_refused: flags.skip_refused
                || resumed.is_some_and(|resumed| {
                    is_of_version_1(resumed) || resumed.settings["skips"] == true
                }),
            max_length: flags.max_length as usize,
            quantize: flags.quantize.or(source.quantized_as()),
            beta: flags.beta.or(of_run["beta"].as_f64()),
            seed: 0,
            resumed: resumed.cloned(),
            stored_dtype: source
                .base
                .weights(DType::F32, &device)
                .ok()
                .and_then(|all| all.stored_dtype()),
            batch_size: flags
                .batch_size
                .or(serde_json::from_value(of_run["batch-size"].clone()).ok()),
            precision: flags.precision.or(precision_in(earlier)),
            source,
            device,
        })
    }

    pub fn batch_size(&self, profile: &Profile) -> NonZeroUsize {
        self.batch_size.or(NonZeroUsize::new(profile.batch_size)).unwrap_or(NonZeroUsize::MIN)
    }

    /// By default the fastest. The matmuls of a narrow model are too small to repay their rounding.
    pub fn precision(&self, shape: &Shape) -> Precision {
        const NARROWEST: usize = 128;
        let is_wide = shape.footprint.hidden_size >= NARROWEST;
        let gains = is_wide && candle_fused::has_fast_bf16(&self.device);
        self.precision.unwrap_or(if gains { Precision::Mixed } else { Precision::F32 })
    }

    /// Frozen weights stay in bf16 if their files and their matmuls are, and so take half the memory.
    pub fn dtype_of_weights(&self, precision: Precision) -> DType {
        let is_frozen = self.trains != Trains::Everything && self.quantize.is_none();
        let has_bf16 = self.device.is_cpu() || candle_fused::has_fast_bf16(&self.device);
        match precision {
            Precision::Bf16 => DType::BF16,
            Precision::Mixed | Precision::Int8
                if is_frozen && has_bf16 && self.stored_dtype == Some(DType::BF16) =>
            {
                DType::BF16
            }
            _ => DType::F32,
        }
    }

    /// `None` unless the run is a resumed one.
    pub fn resumed_setting(&self, key: &str) -> Option<Value> {
        self.resumed.as_ref().map(|resumed| resumed.settings[key].clone())
    }
}

/// Its settings lack some keys, and its labels were made by rules that have since been corrected.
pub fn is_of_version_1(checkpoint: &Checkpoint) -> bool {
    checkpoint.settings["version"].is_null()
}

/// A resumed run keeps it, whatever the default is on this machine.
fn precision_in(settings: &Value) -> Option<Precision> {
    Precision::from_str(settings["precision"].as_str()?, true).ok()
}

fn template_in(path: &Path) -> Result<String> {
    // More than a template may have, so that the error about its size comes from one place.
    const MOST_READ: u64 = 1 << 20;
    let read =
        || std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, MOST_READ));
    let source = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(source.trim_start_matches('\u{feff}').to_owned())
}
