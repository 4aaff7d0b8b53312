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
The keys (or columns) of the first record decide the task:
  language modelling   text, or prompt and completion, or messages, or conversations (ShareGPT),
                       or instruction and output (Alpaca)
  preferences (DPO)    prompt, chosen and rejected
  classification       text and label
  embeddings           anchor and positive, and optionally negative

These commands use the result. RUN is the --output folder, and each has its own --help:
  candle-finetune chat RUN
  candle-finetune eval RUN DATA...
  candle-finetune export RUN OUT";

/// Fine-tunes a language model, a classifier or an embedder, and saves it for transformers, PEFT or
/// sentence-transformers.
#[derive(Parser, Serialize)]
#[command(name = "candle-finetune", version, after_help = AFTER_HELP)]
#[serde(rename_all = "kebab-case")]
pub struct Args {
    /// The training data: files or folders of plain text, JSON Lines, CSV, TSV or Parquet. All but Parquet may be
    /// gzipped.
    #[arg(required = true)]
    #[serde(skip)]
    pub data: Vec<PathBuf>,
    /// The model to start from: a name on the Hugging Face Hub, a model's or an adapter's folder, an earlier run's
    /// folder, or a GGUF file.
    #[arg(long, value_name = "MODEL")]
    pub model: String,
    /// The folder for the run's checkpoints (step-N) and metrics. The last checkpoint and the best one are kept.
    #[arg(long, value_name = "FOLDER", default_value = "finetuned")]
    #[serde(skip)]
    pub output: PathBuf,
    /// Read flags from an earlier run's settings.json. Flags on the command line take precedence.
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub settings: Option<PathBuf>,
    /// The number of optimizer steps, instead of --epochs.
    #[arg(help_heading = "Optimization", long, conflicts_with = "epochs")]
    pub steps: Option<NonZeroUsize>,
    /// The number of passes over the training data [default: 3, or up to 20 for a classifier with little data].
    #[arg(help_heading = "Optimization", long, value_parser = positive)]
    pub epochs: Option<f64>,
    /// Early stopping: stop when the validation loss has not improved for this many evaluations.
    #[arg(help_heading = "Validation and checkpoints", long, value_name = "EVALUATIONS")]
    pub patience: Option<NonZeroUsize>,
    /// Freeze the model, and train LoRA adapters of this rank [default: train all weights].
    #[arg(help_heading = "LoRA", long, value_name = "RANK", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub lora: Option<u16>,
    /// LoRA's alpha. An adapter's output is scaled by alpha / rank [default: twice the rank].
    #[arg(help_heading = "LoRA", long, value_name = "ALPHA", value_parser = positive)]
    pub lora_alpha: Option<f64>,
    /// The dropout probability on an adapter's input [default: 0].
    #[arg(help_heading = "LoRA", long, value_name = "FRACTION", value_parser = share)]
    pub lora_dropout: Option<f64>,
    /// The layers that get adapters (PEFT's target_modules), such as q_proj,v_proj [default: all Linear layers in the
    /// transformer blocks].
    #[arg(help_heading = "LoRA", long, value_name = "LAYERS", value_delimiter = ',')]
    pub lora_targets: Vec<String>,
    /// The peak learning rate [default: 1e-4 for language modelling, 5e-6 for preferences, 5e-5 for classification
    /// and 2e-5 for embeddings; with --lora, 5e-4, 5e-5, 5e-4 and 2e-4].
    #[arg(help_heading = "Optimization", long, value_parser = positive)]
    pub lr: Option<f64>,
    /// How the learning rate decays after the warm-up.
    #[arg(help_heading = "Optimization", long, value_enum, default_value_t = Decay::Cosine)]
    pub schedule: Decay,
    /// The number of steps over which the learning rate rises from 0 [default: 5% of the steps].
    #[arg(help_heading = "Optimization", long, value_name = "STEPS")]
    pub warm_up: Option<usize>,
    /// AdamW's weight decay. It does not apply to norms and biases.
    #[arg(help_heading = "Optimization", long, default_value_t = 0.0)]
    pub weight_decay: f64,
    /// Gradient accumulation: the number of batches in an optimizer step.
    #[arg(help_heading = "Optimization", long, value_name = "BATCHES", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub accumulate: u16,
    #[command(flatten)]
    #[serde(flatten)]
    pub shared: Shared,
    /// The memory limit of each process, in GB [default: the free memory].
    #[arg(help_heading = "Memory and speed", long, value_name = "GB", value_parser = positive)]
    pub memory: Option<f64>,
    /// Store AdamW's optimizer state in 8 bits, to save memory.
    #[arg(help_heading = "Memory and speed", long)]
    pub eight_bit_moments: bool,
    /// Gradient checkpointing: recompute each layer's activations in the backward pass, to save memory.
    #[arg(help_heading = "Memory and speed", long)]
    pub checkpointing: bool,
    /// The fraction of the examples to hold out as the validation set [default: 0.05, up to 200 examples; for
    /// classification and embeddings 0.1, up to 1000].
    #[arg(help_heading = "Validation and checkpoints", long, value_name = "FRACTION", value_parser = share, conflicts_with = "held_out_file")]
    pub held_out: Option<f64>,
    /// Use this file as the validation set. Repeat the flag for several files.
    #[arg(help_heading = "Validation and checkpoints", long, value_name = "FILE")]
    #[serde(skip)]
    pub held_out_file: Vec<PathBuf>,
    /// The number of steps between evaluations on the validation set [default: a fifth of the steps, at most 500].
    #[arg(help_heading = "Validation and checkpoints", long, value_name = "STEPS")]
    pub evaluate_every: Option<NonZeroUsize>,
    /// The number of steps between checkpoints.
    #[arg(
        help_heading = "Validation and checkpoints",
        long,
        value_name = "STEPS",
        default_value = "500"
    )]
    pub save_every: NonZeroUsize,
    /// Resume from the last checkpoint in the --output folder. Pass the same data and flags as before.
    #[arg(help_heading = "Validation and checkpoints", long)]
    #[serde(skip)]
    pub resume: bool,
    /// The random seed for the validation split, the shuffling, the initial values of new weights, and dropout.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Print each step's examples instead of training: as text on a terminal, and as JSON Lines of token ids
    /// otherwise.
    #[arg(help_heading = "Data", long)]
    #[serde(skip)]
    pub show_batches: bool,
}

// The flags that `eval` has too.
#[derive(clap::Args, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Shared {
    /// Read a key from a column with another name: text=review reads the text from the column review, and ignore=NAME
    /// drops a column. Repeat the flag for several columns.
    #[arg(help_heading = "Data", long, value_name = "KEY=COLUMN", value_parser = mapping)]
    pub column: Vec<String>,
    /// Skip and count invalid records instead of stopping at the first, such as one with an unknown label, or a chat
    /// that the template cannot render.
    #[arg(help_heading = "Data", long)]
    pub skip_refused: bool,
    /// A Jinja file to use instead of the model's own chat template.
    #[arg(help_heading = "Data", long, value_name = "FILE")]
    #[serde(skip)]
    pub chat_template: Option<PathBuf>,
    /// The maximum sequence length in tokens. The model's own limit applies if it is lower.
    #[arg(help_heading = "Data", long, value_name = "TOKENS", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(2..))]
    pub max_length: u32,
    /// The number of examples in a batch. Under mpiexec, the processes split each batch [default: 8; 16 for
    /// classification, 32 for embeddings].
    #[arg(help_heading = "Data", long)]
    pub batch_size: Option<NonZeroUsize>,
    /// The maximum number of tokens in one forward pass. A larger batch is split into micro-batches, whose gradients are
    /// summed [default: depends on the task and the free memory].
    #[arg(help_heading = "Memory and speed", long, value_name = "TOKENS")]
    pub tokens_per_pass: Option<NonZeroUsize>,
    /// DPO's beta, for preferences. A higher value keeps the model closer to its reference model [default: 0.1].
    #[arg(help_heading = "Optimization", long, value_parser = positive)]
    pub beta: Option<f64>,
    /// The numeric precision [default: mixed on hardware with fast bf16, and otherwise f32].
    #[arg(help_heading = "Memory and speed", long, value_enum)]
    pub precision: Option<Precision>,
    /// QLoRA: quantize the frozen base model to one of llama.cpp's types, such as q8_0 or q4_k, to save memory.
    #[arg(help_heading = "Memory and speed", long, value_name = "TYPE", value_parser = quantized_type)]
    #[serde(serialize_with = "type_name")]
    pub quantize: Option<GgmlDType>,
    /// The device: cpu, cuda or cuda:N [default: a GPU if there is one].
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
    /// Mixed precision, like PyTorch's autocast: bf16 matmuls and activations, with the trainable weights in f32.
    Mixed,
    /// Like mixed, with the weights in bf16 too. It is as fast, and uses less memory.
    Bf16,
    /// Like mixed, with 8-bit integer matmuls for the frozen weights. It needs --lora, and is the fastest on a CPU.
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
        "expected a quantized type such as q8_0 or q4_k; for a float type, use --precision"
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
