//! Fine-tunes a Llama model on a text file. The model is in `llama/src/lib.rs`, beside this file.
//!
//! ```text
//! cargo run --release --features hub --example finetune -- my.txt
//! ```

mod text;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_fused::pretrained::{self, Checkpoints};
use candle_fused::{AdamW, Optimizer, gradcheck, optim};
use clap::Parser;
use llama::trainee::{self, Trainee};
use serde_json::json;
use text::Batches;

/// Fine-tunes a Llama model on a text file, and saves it as safetensors.
#[derive(Parser)]
struct Options {
    /// A UTF-8 text file. Without one, a short story that comes with the example is used.
    text: Option<PathBuf>,
    /// A folder with config.json, tokenizer.json and safetensors files, or a name on the Hugging Face Hub.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Where the checkpoint goes, as a folder step-N. Only the latest is kept.
    #[arg(long, default_value = "finetuned")]
    output: PathBuf,
    /// The step to stop after, counting those before a resume.
    #[arg(long, default_value = "20")]
    steps: NonZeroUsize,
    /// Sequences in a step.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    batch_size: u16,
    /// Tokens in a sequence.
    #[arg(long, default_value = "128")]
    seq_len: NonZeroUsize,
    /// The learning rate [default: 5e-5, 1e-3 with LoRA, or that of the resumed run].
    #[arg(long)]
    lr: Option<f64>,
    /// Train only LoRA adapters of this rank, on the queries and values.
    #[arg(long, value_name = "RANK", value_parser = clap::value_parser!(u16).range(1..=1024))]
    lora: Option<u16>,
    /// Recompute each block in backward, to save memory.
    #[arg(long)]
    checkpointing: bool,
    /// Also save after every so many steps.
    #[arg(long, value_name = "STEPS")]
    save_every: Option<NonZeroUsize>,
    /// Go on from the checkpoint in the output folder.
    #[arg(long)]
    resume: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let text = text::read(options.text.as_deref())?;
    let (output, lora_rank) = (&options.output, options.lora.map(usize::from));
    let checkpoints = Checkpoints::new(output);
    let latest = checkpoints.latest()?;
    ensure!(
        options.resume || latest.is_none(),
        "{} has a checkpoint already; pass --resume, or another --output",
        output.display()
    );
    ensure!(
        !options.resume || latest.is_some(),
        "{} has no checkpoint to resume",
        output.display()
    );
    eprintln!("loading {}", options.model);
    let folder = pretrained::find(&options.model)?;
    let (batch_size, seq_len) = (options.batch_size.into(), options.seq_len.get());
    let batches = Batches::new(text::tokenize(text, &folder)?, batch_size, seq_len)?;
    fs::create_dir_all(output).with_context(|| format!("cannot create {}", output.display()))?;
    // What a resumed run must have in common with the one that saved.
    let settings = json!({
        "model": one_spelling(&options.model), "lora_rank": lora_rank, "batch_size": batch_size,
        "seq_len": seq_len, "text_fingerprint": batches.fingerprint(),
    });

    let device = Device::cuda_if_available(0)?;
    let lora = lora_rank.map(|rank| trainee::adapters(rank, &one_spelling(&options.model)));
    let mut trainee = Trainee::load(&folder, lora, DType::F32, &device)?;
    let vars = trainee.vars.all_vars();
    let mut optimizer = AdamW::new_lr(vars.clone(), if lora_rank.is_some() { 1e-3 } else { 5e-5 })?;
    let (done, steps) = (latest.as_ref().map_or(0, |latest| latest.step), options.steps.get());
    if let Some(mut latest) = latest {
        if let Some(model) = latest.settings.get_mut("model") {
            *model = model.as_str().map(one_spelling).into();
        }
        ensure!(
            latest.settings == settings,
            "resume with the same model, text and options:\n  saved: {}\n  given: {settings}",
            latest.settings
        );
        trainee.restore(&mut optimizer, &latest.path)?;
    }
    ensure!(done < steps, "the checkpoint is at step {done} already; pass a larger --steps");
    options.lr.into_iter().for_each(|lr| optimizer.set_learning_rate(lr));

    for step in done + 1..=steps {
        let started = Instant::now();
        let loss = trainee.model.loss(&batches.at(step - 1, &device)?, options.checkpointing)?;
        let (mut grads, value) = (candle_fused::backward(&loss)?, loss.to_scalar::<f32>()?);
        // The loss holds the whole graph.
        drop(loss);
        if step == done + 1 {
            let audit = gradcheck::audit(&trainee.vars, &grads)?;
            ensure!(audit.passed(), "{audit}");
            println!("all {} trained tensors have a gradient", audit.parameters);
        }
        let norm = optim::clip_grad_norm(&mut grads, &vars, 1.0)?;
        ensure!(norm.is_finite(), "the gradient of step {step} is not finite; try a lower --lr");
        optimizer.step(&grads)?;
        drop(grads);
        println!(
            "step {step:>4}/{steps}  loss {value:.4}  gradient norm {norm:6.2}  {:.1} s",
            started.elapsed().as_secs_f64()
        );
        if step == steps || options.save_every.is_some_and(|every| step % every == 0) {
            let write = |folder: &_| trainee.save(&optimizer, folder);
            let saved = checkpoints.save(step, &trainee.vars, &settings, write)?;
            println!("saved {}", saved.display());
        }
    }
    Ok(())
}

/// A folder's one true path, or a name on the Hub as it is.
fn one_spelling(model: &str) -> String {
    fs::canonicalize(model).map_or(model.to_owned(), |path| path.display().to_string())
}
