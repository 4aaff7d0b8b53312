//! The flags.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use candle_finetune::data::Files;
use candle_finetune::gguf;
use candle_finetune::trainer::{self, Recipe};
use candle_fused::quantized::GgmlDType;
use clap::{Parser, ValueEnum};
use serde::{Serialize, Serializer};

const AFTER_HELP: &str = "\
The keys of the records decide the task:
  text; prompt, completion; messages; conversations; instruction, output   language modelling
  prompt, chosen, rejected                                                 preferences (DPO)
  text, label                                                              classification
  anchor, positive, and optionally negative                                embeddings

To use the result, see the --help of these commands:
  candle-finetune chat RUN
  candle-finetune eval RUN DATA..
  candle-finetune export RUN OUT";

/// Fine-tunes a language model, a classifier or an embedder, and saves it for transformers, PEFT or
/// sentence-transformers.
#[derive(Parser, Serialize)]
#[command(name = "candle-finetune", version, after_help = AFTER_HELP)]
#[serde(rename_all = "kebab-case")]
pub struct Args {
    /// Files or folders of plain text, JSON Lines, CSV, TSV or Parquet. Text files may be gzipped.
    #[arg(required = true)]
    #[serde(skip)]
    pub data: Vec<PathBuf>,
    /// A name on the Hugging Face Hub, a model's or an adapter's folder, an earlier run, or a GGUF file.
    #[arg(long, value_name = "MODEL")]
    pub model: String,
    /// Where the tuned model goes, as a folder step-N. The last is kept, and the best.
    #[arg(long, value_name = "FOLDER", default_value = "finetuned")]
    #[serde(skip)]
    pub output: PathBuf,
    /// An earlier run's settings.json, for the flags that are not given here.
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub settings: Option<PathBuf>,
    /// The step to stop after, in place of --epochs.
    #[arg(long, conflicts_with = "epochs")]
    pub steps: Option<NonZeroUsize>,
    /// How many times to go through the data [default: 3, or up to 20 for a classifier with little data].
    #[arg(long, value_parser = positive)]
    pub epochs: Option<f64>,
    /// Stop early, once so many held-out losses in a row have not been the lowest.
    #[arg(long, value_name = "EVALUATIONS")]
    pub patience: Option<NonZeroUsize>,
    /// Train only LoRA adapters of this rank.
    #[arg(long, value_name = "RANK", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub lora: Option<u16>,
    /// An adapter's update is multiplied by alpha / rank [default: twice the rank].
    #[arg(long, value_name = "ALPHA", value_parser = positive)]
    pub lora_alpha: Option<f64>,
    /// The share of an adapter's input that is dropped [default: 0].
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub lora_dropout: Option<f64>,
    /// The layers that get adapters, such as q_proj,v_proj [default: each block's Linear layers].
    #[arg(long, value_name = "LAYERS", value_delimiter = ',')]
    pub lora_targets: Vec<String>,
    /// The peak learning rate [default: 1e-4 for language modelling, or 5e-4 with --lora; other tasks have their own].
    #[arg(long, value_parser = positive)]
    pub lr: Option<f64>,
    /// How the rate falls after the warm-up.
    #[arg(long, value_enum, default_value_t = Decay::Cosine)]
    pub schedule: Decay,
    /// Steps in which the rate rises from 0 [default: a twentieth of all].
    #[arg(long, value_name = "STEPS")]
    pub warm_up: Option<usize>,
    /// AdamW's weight decay, for all but norms and biases.
    #[arg(long, default_value_t = 0.0)]
    pub weight_decay: f64,
    /// Batches in a step.
    #[arg(long, value_name = "BATCHES", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub accumulate: u16,
    #[command(flatten)]
    #[serde(flatten)]
    pub shared: Shared,
    /// The memory that each process may take, in GB [default: what is free].
    #[arg(long, value_name = "GB", value_parser = positive)]
    pub memory: Option<f64>,
    /// Keep AdamW's moments in a byte each, to save memory.
    #[arg(long)]
    pub eight_bit_moments: bool,
    /// Recompute each layer in backward, to save memory.
    #[arg(long)]
    pub checkpointing: bool,
    /// The share of the examples to hold out [default: 0.05 and at most 200, or for an encoder 0.1 and at most 1000].
    #[arg(long, value_name = "SHARE", value_parser = share, conflicts_with = "held_out_file")]
    pub held_out: Option<f64>,
    /// Held-out data of its own. Repeat the flag for several files.
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub held_out_file: Vec<PathBuf>,
    /// Steps between held-out losses [default: a fifth of all, and at most 500].
    #[arg(long, value_name = "STEPS")]
    pub evaluate_every: Option<NonZeroUsize>,
    /// Steps between checkpoints.
    #[arg(long, value_name = "STEPS", default_value = "500")]
    pub save_every: NonZeroUsize,
    /// Go on from the checkpoint in the output folder, with the same flags.
    #[arg(long)]
    #[serde(skip)]
    pub resume: bool,
    /// Decides the held-out examples, the order of the rest, new weights and dropout.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Print each step's examples, and do not train: as marked text on a terminal, and otherwise as JSON.
    #[arg(long)]
    #[serde(skip)]
    pub show_batches: bool,
}

// The flags that `eval` has too.
#[derive(clap::Args, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Shared {
    /// Read one of our keys from a column of yours, as in text=review. ignore=NAME drops a column.
    #[arg(long, value_name = "KEY=COLUMN", value_parser = mapping)]
    pub column: Vec<String>,
    /// Leave out and count the records that would be refused, such as a reply that the template cannot print.
    #[arg(long)]
    pub skip_refused: bool,
    /// A Jinja file, in place of the model's own chat template.
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub chat_template: Option<PathBuf>,
    /// The most tokens in a text, if the model takes as many.
    #[arg(long, value_name = "TOKENS", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(2..))]
    pub max_length: u32,
    /// Examples in a batch. Under mpiexec, the processes share them [default: 8, or 16 to classify and 32 to embed].
    #[arg(long)]
    pub batch_size: Option<NonZeroUsize>,
    /// The most tokens in one pass. A larger batch is taken in parts, with the same gradient [default: by the task,
    /// and fewer if memory is short].
    #[arg(long, value_name = "TOKENS")]
    pub tokens_per_pass: Option<NonZeroUsize>,
    /// For preferences: how strongly DPO holds the model to its reference [default: 0.1].
    #[arg(long, value_parser = positive)]
    pub beta: Option<f64>,
    /// [default: mixed where that is faster, and otherwise f32].
    #[arg(long, value_enum)]
    pub precision: Option<Precision>,
    /// Hold a LoRA's base in one of llama.cpp's types, such as q8_0 or q4_k, to save memory (QLoRA).
    #[arg(long, value_name = "TYPE", value_parser = quantized_type)]
    #[serde(serialize_with = "type_name")]
    pub quantize: Option<GgmlDType>,
    /// cpu, cuda or cuda:N [default: a GPU if there is one].
    #[arg(long)]
    pub device: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Decay {
    Cosine,
    Linear,
    Constant,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// Everything in f32.
    F32,
    /// bf16 matmuls and activations, as under autocast. The weights that train are f32.
    Mixed,
    /// bf16 weights too: as fast, in less memory.
    Bf16,
    /// As mixed, with the matmuls of a LoRA's frozen weights in 8-bit integers: the fastest on a CPU.
    Int8,
}

impl Precision {
    pub fn of_matmuls(self) -> candle_fused::Precision {
        match self {
            Self::F32 => candle_fused::Precision::Full,
            Self::Mixed | Self::Bf16 => candle_fused::Precision::Bf16,
            Self::Int8 => candle_fused::Precision::Int8,
        }
    }
}

impl Shared {
    /// These paths, read by the columns that the flags name.
    pub fn files(&self, paths: &[PathBuf]) -> Result<Files> {
        let pairs = self.column.iter().filter_map(|mapping| mapping.split_once('='));
        let columns: Vec<_> =
            pairs.map(|(key, column)| (key.to_owned(), column.to_owned())).collect();
        Files::new(paths)?.with_columns(&columns)
    }
}

impl Args {
    /// The task's usual recipe, with what the flags change.
    pub fn recipe(&self, mut recipe: Recipe, precision: Precision) -> Recipe {
        recipe.steps = self.steps.map_or(recipe.steps, Into::into);
        recipe.learning_rate = self.lr.unwrap_or(recipe.learning_rate);
        recipe.decay = match self.schedule {
            Decay::Cosine => trainer::Decay::Cosine,
            Decay::Linear => trainer::Decay::Linear,
            Decay::Constant => trainer::Decay::Constant,
        };
        recipe.precision = precision.of_matmuls();
        recipe.patience = self.patience.map(Into::into);
        recipe.warm_up = self.warm_up;
        recipe.weight_decay = self.weight_decay;
        recipe.accumulate = self.accumulate.into();
        recipe.eight_bit_moments = self.eight_bit_moments;
        recipe.evaluate_every = self.evaluate_every.map(Into::into);
        recipe.save_every = self.save_every.get();
        recipe.seed = self.seed;
        recipe
    }
}

fn quantized_type(name: &str) -> Result<GgmlDType> {
    let kind = gguf::type_named(name)?;
    anyhow::ensure!(
        kind.block_size() > 1,
        "expected a quantized type such as q8_0 or q4_k; --precision picks a float type"
    );
    Ok(kind)
}

fn type_name<S: Serializer>(kind: &Option<GgmlDType>, serializer: S) -> Result<S::Ok, S::Error> {
    kind.and_then(|kind| gguf::name_of(kind).ok()).map(str::to_lowercase).serialize(serializer)
}

fn mapping(text: &str) -> Result<String, &'static str> {
    text.contains('=').then(|| text.to_owned()).ok_or("expected KEY=COLUMN, such as text=review")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| *number > 0.0 && number.is_finite())
        .ok_or("expected a number above 0")
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..1.0).contains(share))
        .ok_or("expected 0 or more, and less than 1")
}
