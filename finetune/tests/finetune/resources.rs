//! The command's precision, its quantized base, and its plan for memory.

use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device};
use candle_finetune::causal_lm::{CausalLm, Config};
use candle_fused::{VarBuilder, VarMap, has_fast_bf16, manual_seed};
use serde_json::{Value, json};

use crate::support::*;

/// The tiny model's tokenizer, with a config of this size and no weights.
fn write_config(folder: &Path, [hidden, layers]: [usize; 2]) -> Result<()> {
    fs::create_dir_all(folder)?;
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::copy(fixture("model").join(name), folder.join(name))?;
    }
    let config = json!({
        "model_type": "llama", "vocab_size": 320, "hidden_size": hidden, "intermediate_size": 2 * hidden,
        "num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    });
    Ok(fs::write(folder.join("config.json"), config.to_string())?)
}

/// Returns the flag that names it.
fn write_model(folder: &Path, size: [usize; 2]) -> Result<String> {
    write_config(folder, size)?;
    let vars = VarMap::new();
    manual_seed(0);
    CausalLm::new(
        &Config::read(folder)?,
        VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu),
    )?;
    vars.save(folder.join("model.safetensors"))?;
    Ok(format!(
        "--model {} --held-out 0 --schedule constant --warm-up 0 --lr 0.003",
        folder.display()
    ))
}

/// The estimate that the command has printed.
fn megabytes_in(printed: &str) -> f64 {
    let (_, rest) = printed.split_once("memory: about ").expect("an estimate");
    rest.split_once(" MB").expect("megabytes").0.parse().unwrap()
}

fn settings(output: &Path, step: usize) -> Value {
    json_at(output.join(format!("step-{step}/training.json")))["settings"].take()
}

#[test]
fn every_precision_and_a_quantized_base_follow_f32_and_resume_with_the_same_bits() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let model = write_model(&folder.path().join("model"), [128, 1])?;
    let losses = |name: &str, all_flags: &[&str]| -> Result<Vec<f64>> {
        let output = folder.path().join(name);
        for flags in all_flags {
            run(command(&output, &format!("{model} --lora 4 {flags}")))?;
        }
        Ok(metric(&output, "loss"))
    };
    let exact = losses("f32", &["--steps 6 --precision f32"])?;
    assert!(exact[5] < 0.9 * exact[0], "{exact:?}");
    for (name, flags) in
        [("mixed", "--precision mixed"), ("int8", "--precision int8 --quantize q8_0")]
    {
        let rounded = losses(name, &[&format!("--steps 6 {flags}")])?;
        let is_near =
            rounded.iter().zip(&exact).all(|(a, b)| a != b && (a / b - 1.0).abs() < 0.015);
        assert!(is_near, "{rounded:?}, expected {exact:?}");
    }
    // A resumed run needs no --precision.
    let parts =
        ["--steps 3 --precision int8 --quantize q8_0", "--steps 6 --quantize q8_0 --resume"];
    assert_eq!(losses("parts", &parts)?, metric(&folder.path().join("int8"), "loss"));
    losses("f32", &["--steps 7 --resume"])?;
    assert_eq!(settings(&folder.path().join("f32"), 7)["precision"], "F32");
    assert_error(
        losses("parts", &["--steps 7 --resume"]),
        "has --quantize \"Q8_0\", but this run has none",
    );
    assert_error(losses("mixed", &["--steps 7 --resume --precision f32"]), "another --precision");

    losses("default", &["--steps 1"])?;
    let expected = if has_fast_bf16(&Device::Cpu) { "Mixed" } else { "F32" };
    assert_eq!(settings(&folder.path().join("default"), 1)["precision"], expected);
    Ok(())
}

#[test]
fn a_base_in_bf16_stays_so_under_a_lora_and_gives_the_losses_of_its_f32_copy() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let results = [DType::BF16, DType::F32].map(|dtype| -> Result<_> {
        let [model, output] =
            ["model", "run"].map(|name| folder.path().join(format!("{name}-{dtype:?}")));
        let (flags, path) = (write_model(&model, [512, 2])?, model.join("model.safetensors"));
        let mut tensors = candle_core::safetensors::load(&path, &Device::Cpu)?;
        for tensor in tensors.values_mut() {
            *tensor = tensor.to_dtype(DType::BF16)?.to_dtype(dtype)?;
        }
        candle_core::safetensors::save(&tensors, &path)?;
        let printed = run(command(
            &output,
            &format!("{flags} --lora 2 --steps 2 --precision mixed --batch-size 1"),
        ))?;
        Ok((megabytes_in(&printed), metric(&output, "loss")))
    });
    let [(half, losses), (full, expected)] = results.map(Result::unwrap);
    // The model has five million weights.
    assert!((7.0..14.0).contains(&(full - half)), "{half} and {full} MB");
    assert!(
        losses.iter().zip(&expected).all(|(a, b)| (a / b - 1.0).abs() < 5e-3),
        "{losses:?}, expected {expected:?}"
    );
    Ok(())
}

#[test]
fn a_run_that_would_not_fit_takes_smaller_passes_or_says_what_to_change() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [data, deep, huge] = ["data.txt", "deep", "huge"].map(|name| folder.path().join(name));
    fs::write(&data, "The tide is the sea, rising and falling. ".repeat(400))?;
    let flags = format!(
        "{} --lora 2 --steps 1 --max-length 128 --precision f32",
        write_model(&deep, [32, 96])?
    );
    let line_and_loss = |name: &str, more: &str| -> Result<_> {
        let output = folder.path().join(name);
        let printed = run(command_on(&data, &output, &format!("{flags} {more}")))?;
        let line =
            printed.lines().find(|line| line.starts_with("memory: about ")).expect("an estimate");
        Ok((line.to_owned(), metric(&output, "gradient_norm")[0]))
    };
    let (free, expected) = line_and_loss("free", "")?;
    let megabytes = megabytes_in(&free);
    // The activations of a whole pass take 190 MB.
    for (less, change) in [
        (50.0, "micro-batches of 512 tokens, to stay"),
        (160.0, "tokens and gradient checkpointing"),
    ] {
        let (line, norm) =
            line_and_loss(&less.to_string(), &format!("--memory {}", (megabytes - less) / 1e3))?;
        assert!(line.contains(change) && (norm / expected - 1.0).abs() < 1e-4, "{line}");
    }

    // It has no weights, so these errors come before any is read.
    write_config(&huge, [16384, 4000])?;
    for (more, cause) in [
        ("", "try --lora 16, or --eight-bit-moments, or --lora 16 --quantize q4_k"),
        ("--lora 8", "try --quantize q4_k, or --precision bf16, or a smaller model"),
        ("--precision int8", "pass --lora"),
        ("--quantize q8_0", "--lora"),
        ("--lora 8 --quantize f16", "expected a quantized type"),
    ] {
        let flags = format!("--model {} {more}", huge.display());
        assert_error(run(command_on(&data, &folder.path().join("refused"), &flags)), cause);
    }
    Ok(())
}
