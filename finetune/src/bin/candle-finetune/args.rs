//! The flags.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use candle_finetune::trainer::{self, Recipe};
use candle_fused::quantized::GgmlDType;
use clap::{Parser, ValueEnum};

/// Fine-tunes a language model on text or chats, and saves it for transformers and PEFT.
#[derive(Parser)]
#[command(name = "candle-finetune", version)]
#[command(
    after_help = "To write a tuned model for llama.cpp, see `candle-finetune export --help`."
)]
pub struct Args {
    /// Plain text, or JSON Lines with `text`, `prompt` and `completion`, or `messages`.
    pub data: PathBuf,
    /// A model's folder, a GGUF file, or a name on the Hugging Face Hub.
    #[arg(long, value_name = "MODEL")]
    pub model: String,
    /// Where the tuned model goes, as a folder step-N. The last is kept, and the best.
    #[arg(long, value_name = "FOLDER", default_value = "finetuned")]
    pub output: PathBuf,
    /// The step to stop after, in place of --epochs.
    #[arg(long, conflicts_with = "epochs")]
    pub steps: Option<NonZeroUsize>,
    /// How many times to go through the data.
    #[arg(long, default_value_t = 3.0, value_parser = positive)]
    pub epochs: f64,
    /// Train only LoRA adapters of this rank, on each block's Linear layers.
    #[arg(long, value_name = "RANK", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub lora: Option<u16>,
    /// The peak learning rate [default: 1e-4, or 5e-4 with --lora].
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
    /// Examples in a batch. Under mpiexec, the processes share them.
    #[arg(long, default_value = "8")]
    pub batch_size: NonZeroUsize,
    /// Batches in a step.
    #[arg(long, value_name = "BATCHES", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub accumulate: u16,
    /// The most tokens in an example, if the model takes as many.
    #[arg(long, value_name = "TOKENS", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(2..))]
    pub max_length: u32,
    /// The most tokens in one pass. A larger batch is taken in parts, with the same gradient [default: 2048, or
    /// 1024 for a LoRA on the CPU, and fewer if memory is short].
    #[arg(long, value_name = "TOKENS")]
    pub tokens_per_pass: Option<NonZeroUsize>,
    /// [default: mixed where that is faster, and otherwise f32].
    #[arg(long, value_enum)]
    pub precision: Option<Precision>,
    /// Hold a LoRA's base in one of llama.cpp's types, such as q8_0 or q4_k, to save memory (QLoRA).
    #[arg(long, value_name = "TYPE", value_parser = quantized_type, requires = "lora")]
    pub quantize: Option<GgmlDType>,
    /// The memory that each process may take, in GB [default: what is free].
    #[arg(long, value_name = "GB", value_parser = positive)]
    pub memory: Option<f64>,
    /// Keep AdamW's moments in a byte each, to save memory.
    #[arg(long)]
    pub eight_bit_moments: bool,
    /// Recompute each layer in backward, to save memory.
    #[arg(long)]
    pub checkpointing: bool,
    /// The share of the examples to hold out [default: 0.05, and at most 200 examples].
    #[arg(long, value_name = "SHARE", value_parser = share, conflicts_with = "held_out_file")]
    pub held_out: Option<f64>,
    /// Held-out data of its own.
    #[arg(long, value_name = "FILE")]
    pub held_out_file: Option<PathBuf>,
    /// Steps between held-out losses [default: a fifth of all, and at most 500].
    #[arg(long, value_name = "STEPS")]
    pub evaluate_every: Option<NonZeroUsize>,
    /// Steps between checkpoints.
    #[arg(long, value_name = "STEPS", default_value = "500")]
    pub save_every: NonZeroUsize,
    /// Go on from the checkpoint in the output folder, with the same flags.
    #[arg(long)]
    pub resume: bool,
    /// A Jinja file, in place of the model's own chat template.
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// cpu, cuda or cuda:N [default: a GPU if there is one].
    #[arg(long)]
    pub device: Option<String>,
    /// Decides the held-out examples, the order of the rest, LoRA's start and dropout.
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Leave out and count the records that would be refused, such as a reply that the template cannot print.
    #[arg(long)]
    pub skip_refused: bool,
    /// Print each step's examples, and do not train: as marked text on a terminal, and otherwise as JSON.
    #[arg(long)]
    pub show_batches: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Decay {
    Cosine,
    Linear,
    Constant,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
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

impl Args {
    /// The recipe for so many examples.
    pub fn recipe(&self, examples: usize, precision: Precision) -> Recipe {
        let per_epoch =
            examples.div_ceil(self.batch_size.get()) as f64 / f64::from(self.accumulate);
        let steps = self.steps.map_or((self.epochs * per_epoch).ceil() as usize, Into::into);
        let mut recipe =
            Recipe::new(steps, self.lr.unwrap_or(if self.lora.is_some() { 5e-4 } else { 1e-4 }));
        recipe.decay = match self.schedule {
            Decay::Cosine => trainer::Decay::Cosine,
            Decay::Linear => trainer::Decay::Linear,
            Decay::Constant => trainer::Decay::Constant,
        };
        recipe.precision = match precision {
            Precision::F32 => candle_fused::Precision::Full,
            Precision::Mixed | Precision::Bf16 => candle_fused::Precision::Bf16,
            Precision::Int8 => candle_fused::Precision::Int8,
        };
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

fn quantized_type(name: &str) -> Result<GgmlDType, String> {
    use GgmlDType::*;
    let types = [
        ("q8_0", Q8_0),
        ("q6_k", Q6K),
        ("q5_k", Q5K),
        ("q5_1", Q5_1),
        ("q5_0", Q5_0),
        ("q4_k", Q4K),
        ("q4_1", Q4_1),
        ("q4_0", Q4_0),
        ("q3_k", Q3K),
        ("q2_k", Q2K),
    ];
    let found = types.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
    found
        .map(|&(_, kind)| kind)
        .ok_or(format!("expected one of {}", types.map(|(name, _)| name).join(", ")))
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
