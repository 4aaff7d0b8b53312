//! Trains a Llama for tools/pytorch/bench_step.py, which does the same in PyTorch and compares.
//!
//! For each line that it reads it takes a step, and prints a line of JSON: the loss, the time, a
//! profile, and the peak memory so far.

#[path = "../../examples/finetune/llama.rs"]
mod llama;
mod memory;
#[allow(dead_code, reason = "the tokens come ready made")]
#[path = "../../examples/finetune/model_files.rs"]
mod model_files;
#[path = "../profile/mod.rs"]
mod profile;
mod renamed;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::Device;
use candle_fused::{AdamW, Optimizer};
use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Options {
    /// A folder with the model.
    model: String,
    /// A safetensors file whose `tokens` are [steps, batch, length + 1].
    tokens: PathBuf,
    variant: Variant,
    /// Save the gradients of the first batch here, instead of training.
    #[arg(long)]
    gradients: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Variant {
    Fused,
    Renamed,
    Checkpointing,
    Lora,
}

fn main() -> Result<()> {
    let (options, device) = (Options::parse(), Device::cuda_if_available(0)?);
    let model = model_files::ModelFiles::find(&options.model)?
        .load((options.variant == Variant::Lora).then_some(8), &device)?;
    let tokens = candle_core::safetensors::load(&options.tokens, &device)?
        .remove("tokens")
        .context("the file has no tokens")?;
    let loss_at = |step: usize| match options.variant {
        Variant::Renamed => renamed::loss(&model, &tokens.get(step)?),
        variant => model.loss(&tokens.get(step)?, variant == Variant::Checkpointing),
    };
    if let Some(path) = &options.gradients {
        let (grads, vars) = (loss_at(0)?.backward()?, model.vars.data().lock().unwrap());
        let named: HashMap<_, _> =
            vars.iter().filter_map(|(name, var)| Some((name, grads.get(var)?.clone()))).collect();
        return Ok(candle_core::safetensors::save(&named, path)?);
    }
    let mut optimizer = AdamW::new_lr(model.vars.all_vars(), 5e-5)?;
    for (step, request) in std::io::stdin().lines().enumerate() {
        request?;
        let started = Instant::now();
        let (loss, profile) = profile::kernel_times(&Device::Cpu, || {
            let loss = loss_at(step)?;
            optimizer.backward_step(&loss)?;
            loss.to_scalar::<f32>()
        });
        let seconds = started.elapsed().as_secs_f64();
        println!(
            "{}",
            serde_json::json!({ "loss": loss?, "seconds": seconds, "profile": profile, "peak_mib": memory::peak_mib()? })
        );
    }
    Ok(())
}
