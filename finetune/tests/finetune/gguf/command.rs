//! The command, on a GGUF file and as `export`.

use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::quantized::GgmlDType;

use super::{Parsed, logit_gap, sample};
use crate::support::{assert_error, command_on, fixture, metric, names_in, program, run};

const RECIPE: &str = "--lr 0.01 --schedule constant --warm-up 0 --batch-size 2";

pub fn train(model: &Path, output: &Path, flags: &str) -> Result<String> {
    let flags = format!("--model {} {RECIPE} {flags}", model.display());
    run(command_on(&fixture("runs/chats.jsonl"), output, &flags))
}

pub fn export(model: &Path, output: &Path, flags: &str) -> Result<String> {
    let mut command = program();
    command
        .arg("export")
        .args([model, output])
        .args(flags.split_whitespace())
        .env("CANDLE_NUM_THREADS", "1");
    run(command)
}

#[test]
fn a_run_on_a_file_resumes_and_is_exported() -> Result<()> {
    for flags in ["--lora 2", ""] {
        let folder = tempfile::tempdir()?;
        let [whole, halves, file] =
            ["whole", "halves", "tuned.gguf"].map(|name| folder.path().join(name));
        train(&sample(), &whole, &format!("{flags} --steps 4"))?;
        train(&sample(), &halves, &format!("{flags} --steps 2"))?;
        train(&sample(), &halves, &format!("{flags} --steps 4 --resume"))?;
        assert_eq!(metric(&whole, "loss"), metric(&halves, "loss"));

        export(&whole, &file, "--quantize f32")?;
        assert!(logit_gap(&whole.join("step-4"), &file)? < 1e-4);
        assert!(logit_gap(&sample(), &file)? > 0.1);
        // Every matrix has trained, though the sample's are quantized.
        let name = "blk.0.ffn_up.weight";
        let [before, after] = [&sample(), &file].map(|file| Parsed::read(file)?.values(name));
        assert!(super::gap(&before?, &after?)? > 1e-4);
    }
    Ok(())
}

#[test]
fn an_export_has_the_template_of_its_run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [output, file, template] =
        ["run", "tuned.gguf", "own.jinja"].map(|name| folder.path().join(name));
    let source = "{% for message in messages %}{{ message.role + ': ' + message.content + '<|end_header_id|>' }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}";
    fs::write(&template, source)?;
    train(
        &fixture("model"),
        &output,
        &format!("--lora 2 --steps 1 --chat-template {}", template.display()),
    )?;
    let printed = export(&output, &file, "")?;
    assert!(printed.starts_with("wrote the model to") && printed.contains(" kB)\n"), "{printed}");
    let parsed = Parsed::read(&file)?;
    assert_eq!(parsed.keys["tokenizer.chat_template"].to_string()?, source);
    assert_eq!(parsed.keys["tokenizer.ggml.eot_token_id"].to_u32()?, 5);
    assert_eq!(parsed.tensors["token_embd.weight"].dtype(), GgmlDType::F16);

    assert_error(export(&output, &file, "--adapter"), "it holds a whole model");
    let file = folder.path().join("adapter.gguf");
    let printed = export(&output, &file, "--adapter")?;
    assert!(
        printed.contains("--chat-template-file") && printed.contains("\"<|end_header_id|>\""),
        "{printed}"
    );
    assert_error(train(&file, &folder.path().join("next"), ""), "expected a whole model");
    Ok(())
}

#[test]
fn an_export_refuses_what_it_cannot_write() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (own, at) = (folder.path().join("own.gguf"), |name: &str| folder.path().join(name));
    fs::copy(sample(), &own)?;
    fs::create_dir(at("folder.gguf"))?;
    for (output, flags, cause) in [
        ("folder.gguf/../own.gguf", "", "the file that the model is read from"),
        ("merged", "--quantize q8_0", "does not end in .gguf"),
        ("merged", "--adapter", "does not end in .gguf"),
        ("folder.gguf", "", "it is a folder"),
        ("no/such.gguf", "", "cannot export to"),
        ("out.gguf", "--quantize iq4_xs", "expected one of f32"),
        ("out.gguf", "--adapter", "expected an adapter"),
        ("out.gguf", "--adapter --quantize q8_0", "cannot be used with"),
    ] {
        assert_error(export(&own, &at(output), flags), cause);
    }
    assert_eq!(names_in(folder.path()), ["folder.gguf", "own.gguf"]);
    assert_eq!(fs::read(own)?, fs::read(sample())?);
    Ok(())
}

#[test]
fn an_export_leaves_the_file_of_a_run_alone_and_refuses_one_that_has_changed() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [base, full, lora, out] =
        ["base.gguf", "full", "lora", "out.gguf"].map(|name| folder.path().join(name));
    fs::copy(sample(), &base)?;
    train(&base, &full, "--steps 1")?;
    train(&base, &lora, "--steps 1 --lora 2")?;
    assert_error(export(&full, &base, ""), "the file that the run started from");
    assert!(export(&lora, &out, "")?.contains("lora/step-1"));
    export(&full, &out, "")?;
    fs::rename(&out, &base)?;
    assert_error(export(&lora, &out, ""), "have changed since the adapter was trained");
    Ok(())
}

#[test]
fn a_template_of_the_user_gets_the_start_token_that_llama_cpp_would_add() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let template = folder.path().join("own.jinja");
    fs::write(
        &template,
        "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}",
    )?;
    let flags = format!("--steps 1 --show-batches --chat-template {}", template.display());
    let batch: serde_json::Value = serde_json::from_str(&train(&sample(), folder.path(), &flags)?)?;
    assert_eq!(
        batch["input_ids"][0][0],
        Parsed::read(&sample())?.keys["tokenizer.ggml.bos_token_id"].to_u32()?
    );
    Ok(())
}

#[test]
fn a_file_named_export_is_still_data() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::copy(fixture("runs/text.txt"), folder.path().join("export"))?;
    let mut command = command_on(Path::new("export"), Path::new("run"), "--steps 1 --show-batches");
    command.current_dir(folder.path());
    assert!(run(command)?.contains("input_ids"));
    Ok(())
}
