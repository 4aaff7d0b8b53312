//! Trains a Llama for tools/pytorch/bench_step.py, which does the same in PyTorch and compares.
//!
//! For each line that it reads it takes a step, and prints a line of JSON: the loss, the time, a
//! profile, and the peak memory so far. At the line `evaluate` it prints the held-out loss instead.

mod renamed;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_fused::{AdamW, Optimizer, Precision, no_grad, with_precision};
use clap::{Parser, ValueEnum};
use llama::trainee;
use test_support::{memory, profile};

#[derive(Parser)]
struct Options {
    /// A folder with the model.
    model: String,
    /// A safetensors file whose `tokens` and `held_out` are [steps, batch, length + 1].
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
    /// f32 weights, under `Precision::Bf16`.
    Bf16Products,
    /// f32 weights, with 8-bit moments.
    ByteMoments,
    Bf16Weights,
    /// bf16 weights, with 8-bit moments.
    Lean,
}

fn main() -> Result<()> {
    let (options, device) = (Options::parse(), Device::cuda_if_available(0)?);
    let variant = options.variant;
    let dtype = match variant {
        Variant::Bf16Weights | Variant::Lean => DType::BF16,
        _ => DType::F32,
    };
    let precision =
        if variant == Variant::Bf16Products { Precision::Bf16 } else { Precision::Full };
    let lora = (variant == Variant::Lora).then(|| trainee::adapters(8, &options.model));
    let trainee::Trainee { model, vars, .. } =
        trainee::Trainee::load(options.model.as_ref(), lora, dtype, &device)?;
    let file = candle_core::safetensors::load(&options.tokens, &device)?;
    let [tokens, held_out] = ["tokens", "held_out"].map(|key| file.get(key).context(key));
    let (tokens, held_out) = (tokens?, held_out?);
    let loss_of = |batch: &Tensor| {
        with_precision(precision, || match variant {
            Variant::Renamed => renamed::loss(&model, batch),
            _ => model.loss(batch, variant == Variant::Checkpointing),
        })
    };
    let loss_at = |step: usize| loss_of(&tokens.get(step)?);
    let number = |loss: Tensor| loss.to_dtype(DType::F32)?.to_scalar::<f32>();
    if let Some(path) = &options.gradients {
        let (grads, vars) = (loss_at(0)?.backward()?, vars.data().lock().unwrap());
        let named: HashMap<_, _> =
            vars.iter().filter_map(|(name, var)| Some((name, grads.get(var)?.clone()))).collect();
        return Ok(candle_core::safetensors::save(&named, path)?);
    }
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 5e-5)?;
    if matches!(variant, Variant::ByteMoments | Variant::Lean) {
        optimizer = optimizer.with_8_bit_moments();
    }
    for (step, request) in std::io::stdin().lines().enumerate() {
        if request? == "evaluate" {
            let losses =
                (0..held_out.dim(0)?).map(|at| number(no_grad(|| loss_of(&held_out.get(at)?))?));
            let total: f32 = losses.sum::<candle_core::Result<_>>()?;
            println!("{}", total / held_out.dim(0)? as f32);
            continue;
        }
        let started = Instant::now();
        let (loss, profile) = profile::kernel_times(&Device::Cpu, || {
            let loss = loss_at(step)?;
            optimizer.backward_step(&loss)?;
            number(loss)
        });
        let seconds = started.elapsed().as_secs_f64();
        println!(
            "{}",
            serde_json::json!({ "loss": loss?, "seconds": seconds, "profile": profile, "peak_mib": memory::peak_mib()? })
        );
    }
    Ok(())
}
