//! Fine-tunes a Llama model on a text file.
//!
//! ```text
//! cargo run --release --features hub --example finetune -- my.txt
//! ```

mod llama;
mod model_files;
mod saving;
mod text;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device};
use candle_fused::{AdamW, Optimizer, gradcheck, optim};
use clap::Parser;
use model_files::ModelFiles;
use saving::{Checkpoints, Settings};
use text::Batches;

/// Fine-tunes a Llama model on a text file, and saves it as safetensors.
#[derive(Parser)]
struct Options {
    /// A UTF-8 text file. Without one, a short story that comes with the example is used.
    text: Option<PathBuf>,
    /// A folder with config.json, tokenizer.json and model.safetensors, or a name on the Hugging Face Hub.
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
    ensure!(
        options.resume || saving::list(output).is_empty(),
        "{} has a checkpoint already; pass --resume, or another --output",
        output.display()
    );
    eprintln!("loading {}", options.model);
    let files = ModelFiles::find(&options.model)?;
    let tokenizer = tokenizers::Tokenizer::from_file(&files.tokenizer)
        .map_err(|error| anyhow!("cannot use {}: {error}", files.tokenizer.display()))?;
    let tokens = tokenizer
        .encode(text, false)
        .map_err(|error| anyhow!("cannot tokenize the text: {error}"))?
        .get_ids()
        .to_vec();
    drop(tokenizer);
    let (batch_size, seq_len) = (options.batch_size.into(), options.seq_len.get());
    let batches = Batches::new(tokens, batch_size, seq_len)?;
    fs::create_dir_all(output).with_context(|| format!("cannot create {}", output.display()))?;
    let settings = Settings {
        model: options.model.clone(),
        lora_rank,
        batch_size,
        seq_len,
        text_fingerprint: batches.fingerprint(),
    };
    let checkpoints = Checkpoints {
        folder: output.clone(),
        companions: companions(&files, &settings)?,
        settings,
    };

    let device = Device::cuda_if_available(0)?;
    let mut model = files.load(lora_rank, DType::F32, &device)?;
    let vars = model.vars.all_vars();
    let mut optimizer = AdamW::new_lr(vars.clone(), if lora_rank.is_some() { 1e-3 } else { 5e-5 })?;
    let (done, steps) = (
        if options.resume { checkpoints.resume(&mut model.vars, &mut optimizer)? } else { 0 },
        options.steps.get(),
    );
    ensure!(done < steps, "the checkpoint is at step {done} already; pass a larger --steps");
    options.lr.into_iter().for_each(|lr| optimizer.set_learning_rate(lr));

    for step in done + 1..=steps {
        let started = Instant::now();
        let loss = model.loss(&batches.at(step - 1, &device)?, options.checkpointing)?;
        let (mut grads, value) = (candle_fused::backward(&loss)?, loss.to_scalar::<f32>()?);
        // The loss holds the whole graph.
        drop(loss);
        if step == done + 1 {
            let audit = gradcheck::audit(&model.vars, &grads)?;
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
            let saved = checkpoints
                .save(step, &model.vars, &optimizer)
                .with_context(|| format!("cannot save to {}", output.display()))?;
            println!("saved {}", saved.display());
        }
    }
    Ok(())
}

/// What transformers needs beside the weights, or PEFT beside the adapters.
fn companions(files: &ModelFiles, settings: &Settings) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let Some(rank) = settings.lora_rank else {
        // transformers would round the weights to the dtype that the config names.
        let mut config: serde_json::Map<_, _> = serde_json::from_slice(&fs::read(&files.config)?)?;
        for key in ["dtype", "torch_dtype"] {
            config.entry(key).and_modify(|dtype| *dtype = "float32".into());
        }
        return Ok(vec![
            ("config.json", serde_json::to_vec_pretty(&config)?),
            ("tokenizer.json", fs::read(&files.tokenizer)?),
        ]);
    };
    let config = serde_json::json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": settings.model,
        "r": rank, "lora_alpha": rank, "target_modules": ["q_proj", "v_proj"],
    });
    Ok(vec![("adapter_config.json", serde_json::to_vec_pretty(&config)?)])
}
