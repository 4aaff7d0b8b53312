//! What training and `eval` both settle before they know the task: the model's files, the data's, and the device.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Error};
use candle_finetune::data::Files;
use candle_finetune::source::{Base, Source};
use candle_fused::distributed::Group;
use candle_fused::pretrained::{Checkpoint, read_json};
use candle_fused::quantized::GgmlDType;
use serde_json::Value;

use crate::args::{Precision, Shared};
use crate::examples::Examples;
use crate::kinds::{Kind, Profile};
use crate::resuming::{is_of_version_1, precision_in};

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
    /// A model that is an adapter trains as one, whatever `trains` says.
    pub fn new(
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
                "--precision int8 is for frozen weights, and without --lora all train; pass --lora, or another --precision"
            );
            ensure!(
                flags.quantize.is_none(),
                "--quantize is for frozen weights, and without --lora all train; pass --lora"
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

    /// The model's config and tokenizer for a task, unless its adapter or a flag is for another.
    pub fn kind<K: Kind>(&self, flags: &Shared) -> Result<K> {
        let Profile { name, has_reference, packed_pass, .. } = K::PROFILE;
        ensure!(
            flags.beta.is_none() || has_reference,
            "--beta is for preferences, and the task is {name}"
        );
        let is_of_decoder = packed_pass.is_none();
        ensure!(
            flags.chat_template.is_none() || is_of_decoder,
            "--chat-template is for language models, and the task is {name}"
        );
        if let Some(folder) = &self.source.adapter {
            let task = read_json(folder.join("adapter_config.json"))?["task_type"].take();
            ensure!(
                task.is_null() || task == K::PROFILE.peft_task,
                "{} is an adapter whose task_type is {:.50}, and the task is {}; merge it first with `candle-finetune export`",
                folder.display(),
                task.to_string(),
                K::PROFILE.name
            );
        }
        K::new(self)
    }

    pub fn batch_size<K: Kind>(&self) -> NonZeroUsize {
        self.batch_size.or(NonZeroUsize::new(K::PROFILE.batch_size)).unwrap_or(NonZeroUsize::MIN)
    }

    /// By default the fastest. The matmuls of a narrow model are too small to repay their rounding.
    pub fn precision(&self, kind: &impl Kind) -> Precision {
        const NARROWEST: usize = 128;
        let is_wide = kind.shape().footprint.hidden_size >= NARROWEST;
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

    /// Reads some files for a task, and checks that the model knows their tokens.
    pub fn read<K: Kind>(&self, kind: &mut K, files: &Files) -> Result<K::Data> {
        let (data, rows) = (kind.read(files, self)?, kind.shape().footprint.vocab_size);
        let tokens = data.items().flat_map(|item| item.texts).flat_map(|text| text.tokens());
        if let Some(token) = { tokens }.find(|&token| token as usize >= rows) {
            bail!(
                "the data has the token {:?} with the id {token}, but the model has only {rows} embeddings; expected it resized for its tokenizer",
                kind.decode(&[token])?
            )
        }
        Ok(data)
    }
}

fn template_in(path: &Path) -> Result<String> {
    // More than a template may have, so that the error about its size comes from one place.
    const MOST_READ: u64 = 1 << 20;
    let read =
        || std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, MOST_READ));
    let source = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(source.trim_start_matches('\u{feff}').to_owned())
}
