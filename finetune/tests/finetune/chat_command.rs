//! `candle-finetune chat`. tools/pytorch/results_check.py compares its replies with transformers'.

use std::fs;
use std::io::{Seek, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;
use tempfile::TempDir;

use crate::gguf::adapters::llama;
use crate::gguf::command::train;
use crate::gguf::{edit_json, sample};
use crate::support::{assert_error, command_on, copy_folder, fixture, program, run};

/// The replies, and what the command says besides.
fn chat(model: &Path, flags: &str, typed: impl AsRef<[u8]>) -> Result<[String; 2]> {
    let mut input = tempfile::tempfile()?;
    input.write_all(typed.as_ref())?;
    input.rewind()?;
    let mut command = program();
    command.arg("chat").arg(model).args(["--device", "cpu"]).args(flags.split_whitespace());
    if !flags.contains("--max-tokens") {
        command.args(["--max-tokens", "12"]);
    }
    let output = command.env("CANDLE_NUM_THREADS", "1").stdin(input).output()?;
    let [replies, said] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!said.contains("panicked"), "{said}");
    ensure!(output.status.success(), said);
    Ok([replies, said])
}

fn replies(model: &Path, flags: &str, typed: &str) -> Result<String> {
    chat(model, flags, typed).map(|[replies, _]| replies)
}

/// A folder whose `run` knows these records by heart.
fn taught(records: &[serde_json::Value]) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    let data = folder.path().join("data.jsonl");
    fs::write(&data, String::from_iter(records.iter().map(|record| format!("{record}\n"))))?;
    let flags = "--steps 200 --lr 0.01 --held-out 0";
    run(command_on(&data, &folder.path().join("run"), flags))?;
    Ok(folder)
}

#[test]
fn a_conversation_is_kept_until_it_is_reset() -> Result<()> {
    let turns = [["user", "Go"], ["assistant", "é\u{1b}[J"], ["user", "Go"], ["assistant", "No"]];
    let messages = turns.map(|[role, content]| json!({ "role": role, "content": content }));
    let folder = taught(&[json!({ "messages": messages })])?;
    let printed =
        replies(&folder.path().join("run"), "", "\u{feff}Go\r\n\nGo\n/reset\r\nGo\n/exit\nGo\n")?;
    assert_eq!(printed, "é\\u{1b}[J\nNo\né\\u{1b}[J\n");
    Ok(())
}

#[test]
fn a_run_on_plain_text_is_continued_as_it_was_trained() -> Result<()> {
    let pairs = [["a\nb", " so"], ["b", " no"]];
    let folder =
        taught(&pairs.map(|[prompt, own]| json!({ "prompt": prompt, "completion": own })))?;
    let (run, typed) = (folder.path().join("run"), "a\\\nb\nb");
    assert_eq!(replies(&run, "--raw", typed)?, " so\n no\n");
    for (has_chats, is_raw) in [(Some(false), true), (Some(true), false), (None, false)] {
        let settings = run.join("step-200/training.json");
        edit_json(settings, |json| json["settings"]["chats"] = has_chats.into())?;
        assert_eq!(chat(&run, "", "")?[1].contains("as plain text"), is_raw);
    }
    fs::remove_file(run.join("step-200/chat_template.jinja"))?;
    assert_eq!(replies(&run, "", typed)?, " so\n no\n");
    assert_error(chat(&run, "--system Hi", typed), "the model has no chat template");
    Ok(())
}

#[test]
fn sampling_follows_the_seed_the_flags_and_the_models_defaults() -> Result<()> {
    let model = llama(false)?;
    let reply = |flags: &str| replies(model.path(), flags, "Why?").unwrap();
    let (greedy, drawn) = (reply(""), reply("--seed 1"));
    assert_eq!(drawn, reply("--seed 1"));
    assert_ne!(drawn, reply("--seed 2"));
    assert_ne!(drawn, greedy);
    assert_ne!(drawn, reply("--seed 1 --system Hello"));
    assert_eq!(replies(model.path(), "--seed 1", "Why?\n/reset\nWhy?")?, drawn.repeat(2));
    for flags in ["--seed 1 --temperature 0", "--top-k 1", "--top-p 0.001"] {
        assert_eq!(reply(flags), greedy, "{flags}");
    }
    let expected = reply("--temperature 3 --top-k 9 --top-p 0.7 --repetition-penalty 2");
    let own = json!({ "do_sample": true, "temperature": 3, "top_k": 9, "top_p": 0.7, "repetition_penalty": 2 });
    fs::write(model.path().join("generation_config.json"), own.to_string())?;
    assert_eq!(reply(""), expected);
    Ok(())
}

#[test]
fn each_side_of_a_comparison_replies_as_it_would_alone() -> Result<()> {
    let (floats, file) = (llama(false)?, sample());
    for (base, flags, of_base) in [
        (floats.path(), "", ""),
        (floats.path(), "--lora 2", ""),
        (floats.path(), "--lora 2 --quantize q4_k", "--quantize q4_k"),
        (floats.path(), "--lora 2 --quantize q4_0", "--quantize q4_0"),
        (&file, "--lora 2", ""),
    ] {
        let folder = tempfile::tempdir()?;
        train(base, folder.path(), &format!("{flags} --steps 4"))?;
        let alone = |model: &Path, flags: &str| -> Result<[String; 2]> {
            let first = replies(model, &format!("--raw --seed 3 {flags}"), "Why?")?;
            let both = replies(model, &format!("--raw --seed 3 {flags}"), "Why?\nSure?")?;
            Ok([first.clone(), both[first.len()..].to_owned()])
        };
        let ([a, b], [c, d]) = (alone(folder.path(), "")?, alone(base, of_base)?);
        assert_ne!(a, c);
        let [printed, said] = chat(folder.path(), "--raw --seed 3 --compare", "Why?\nSure?")?;
        assert_eq!(printed, format!("tuned: {a}base:  {c}tuned: {b}base:  {d}"), "{flags}");
        assert!(said.contains("step-4"), "{said}");
        if !of_base.is_empty() {
            assert_ne!(alone(base, "")?, [c, d]);
        }
    }
    Ok(())
}

#[test]
fn an_adapter_chats_by_the_template_of_its_run_and_needs_its_base() -> Result<()> {
    let (base, folder) = (llama(true)?, tempfile::tempdir()?);
    train(base.path(), folder.path(), "--lora 2 --steps 1")?;
    let template = "{{ raise_exception('the run has ' + messages[0].content) }}";
    fs::write(folder.path().join("step-1/chat_template.jinja"), template)?;
    assert_error(chat(folder.path(), "", "its own"), "the run has its own");

    let path = base.path().join("model.safetensors");
    let mut bytes = fs::read(&path)?;
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes)?;
    assert_error(chat(folder.path(), "", ""), "have changed since the adapter was trained");
    Ok(())
}

#[test]
fn the_oldest_turns_make_room() -> Result<()> {
    let model = llama(false)?;
    edit_json(model.path().join("config.json"), |json| {
        json["max_position_embeddings"] = 128.into()
    })?;
    let [first, second] = ["x".repeat(40), "q".repeat(40)];
    let [printed, said] = chat(model.path(), "", format!("{first}\n{second}"))?;
    assert!(said.contains("the oldest message and its reply are dropped"), "{said}");
    assert_eq!(printed, replies(model.path(), "", &format!("{first}\n/reset\n{second}"))?);
    let [_, said] = chat(model.path(), "--max-tokens 500", first)?;
    assert!(said.contains("cut at the end of the model's context"), "{said}");
    assert_error(chat(model.path(), "", "x".repeat(200)), "fewer than the model's context of 128");
    Ok(())
}

#[test]
fn what_cannot_be_chatted_with_is_named() -> Result<()> {
    let model = fixture("model");
    for (flags, cause) in [
        ("--compare", "does not say what it was tuned from"),
        ("--temperature=-1", "the temperature is -1"),
        ("--temperature nan", "the temperature is NaN"),
        ("--top-p 2", "top-p is 2"),
        ("--repetition-penalty 0", "penalty is 0"),
        ("--quantize f16", "expected f32 or a quantized type such as q8_0"),
    ] {
        assert_error(chat(&model, flags, "Hi"), cause);
    }
    assert_error(chat(&model, "", b"\xff\n"), "cannot read the message");
    let folder = tempfile::tempdir()?;
    copy_folder(&fixture("merging/embedder/base"), folder.path())?;
    assert_error(chat(folder.path(), "", "Hi"), "a classifier or an embedder");
    Ok(())
}
