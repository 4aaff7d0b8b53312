//! Vocabularies, templates, and the tokens that start and end a text.

use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::quantized::gguf_file;
use candle_finetune::data::Encoder;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Parsed, config, edit_json, exported, model_with, sample, source};
use crate::support::{assert_error, fixture, json_at, read_with, text_of};

const TEXT: &str = "It's  12345 o'clock,\n\n camelCase/é 你好 🦙     <|im_start|> end";

fn encoder_of(model: &Path) -> Result<Encoder> {
    Encoder::read(source(model)?.base.folder(), None, "2026-01-31")
}

/// Of a chat, up to its reply.
fn prompt(model: &Path, text: &str) -> Result<Vec<u32>> {
    let chat = json!({ "messages": [{ "role": "user", "content": text }, { "role": "assistant", "content": "So." }] });
    let dataset = read_with(&encoder_of(model)?, "data.jsonl", chat.to_string(), 5000)?;
    let example = dataset.examples().next().unwrap();
    let length = example.labels().iter().position(|&label| label >= 0).unwrap();
    Ok(example.tokens()[..length].to_vec())
}

fn llama_with(edit: impl FnOnce(&mut Value)) -> Result<TempDir> {
    let folder = model_with(&config("llama", json!({})))?;
    edit_json(folder.path().join("tokenizer.json"), edit)?;
    Ok(folder)
}

/// A model with the sample's tokenizer, which is SentencePiece's.
fn pieces_with(edit: impl FnOnce(&mut Value)) -> Result<TempDir> {
    let (folder, base) =
        (model_with(&config("llama", json!({ "vocab_size": 704 })))?, source(&sample())?.base);
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::copy(base.folder().join(name), folder.path().join(name))?;
    }
    edit_json(folder.path().join("tokenizer.json"), edit)?;
    Ok(folder)
}

fn after(first: Value, use_regex: bool) -> Value {
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex });
    json!({ "type": "Sequence", "pretokenizers": [first, bytes] })
}

fn split_by(pattern: &str) -> Value {
    after(
        json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Removed", "invert": true }),
        false,
    )
}

#[test]
fn a_sentencepiece_vocabulary_gives_llama_cpps_tokens() -> Result<()> {
    let folder = pieces_with(|_| {})?;
    let (again, notes) = exported(folder.path())?;
    assert_eq!(notes, "");
    for case in json_at(fixture("gguf/sample.json")).as_array().unwrap() {
        for file in [&sample(), &again] {
            assert_eq!(json!(prompt(file, case["text"].as_str().unwrap())?), case["tokens"]);
        }
    }
    Ok(())
}

#[test]
fn each_way_of_splitting_gets_its_name() -> Result<()> {
    let words = |digits: &str| {
        split_by(&format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ))
    };
    for (name, splitter, ignores_merges) in [
        ("gpt-2", None, false),
        (
            "smollm",
            Some(after(json!({ "type": "Digits", "individual_digits": true }), true)),
            false,
        ),
        ("qwen2", Some(words("")), false),
        ("dbrx", Some(words("{1,3}")), false),
        ("llama-bpe", Some(words("{1,3}")), true),
    ] {
        let folder = llama_with(|json| {
            json["pre_tokenizer"] = splitter.unwrap_or(json["pre_tokenizer"].take());
            json["model"]["ignore_merges"] = ignores_merges.into();
        })?;
        let (file, _) = exported(folder.path())?;
        assert_eq!(Parsed::read(&file)?.keys["tokenizer.ggml.pre"].to_string()?, name);
        assert_eq!(prompt(&file, TEXT)?, prompt(folder.path(), TEXT)?);
    }
    Ok(())
}

#[test]
fn a_tokenizer_that_llama_cpp_lacks_is_refused() -> Result<()> {
    let words = json!({ "type": "WordLevel", "vocab": { "a": 0 }, "unk_token": "a" });
    for (key, value, cause) in [
        ("pre_tokenizer", split_by(r"\S+|\s+"), "splits a text into words differently"),
        ("normalizer", json!({ "type": "Lowercase" }), "changes or splits a text"),
        ("normalizer", json!({ "type": "NFKC" }), "changes or splits a text"),
        ("model", words, "not a BPE tokenizer"),
    ] {
        assert_error(exported(llama_with(|json| json[key] = value)?.path()), cause);
    }
    let few_rows = model_with(&config("llama", json!({ "vocab_size": 300 })))?;
    assert_error(exported(few_rows.path()), "more tokens than the model's 300 embeddings");
    Ok(())
}

#[test]
fn white_space_that_llama_cpp_treats_otherwise_is_named() -> Result<()> {
    let only_first = pieces_with(|json| {
        json["normalizer"] = Value::Null;
        json["pre_tokenizer"] = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
    })?;
    let (file, notes) = exported(only_first.path())?;
    assert!(notes.contains("puts no space before a plain prompt"), "{notes}");
    assert_eq!(prompt(&file, TEXT)?, prompt(only_first.path(), TEXT)?);
    fs::remove_file(only_first.path().join("chat_template.jinja"))?;
    let (_, notes) = exported(only_first.path())?;
    assert!(notes.contains("after every special token"), "{notes}");

    for (id, note) in [(3, "a few tokens of each chat differ"), (6, "beside \"<|eot_id|>\"")] {
        let folder = llama_with(|json| json["added_tokens"][id]["rstrip"] = true.into())?;
        let (_, notes) = exported(folder.path())?;
        assert!(notes.contains(note), "{notes}");
    }
    Ok(())
}

#[test]
fn llama_cpp_stops_at_each_end_token() -> Result<()> {
    let folder = llama_with(|_| {})?;
    let stopping_at = |ids: Value| {
        fs::write(
            folder.path().join("generation_config.json"),
            json!({ "eos_token_id": ids }).to_string(),
        )?;
        exported(folder.path())
    };
    let (file, _) = stopping_at(json!([1, 4, 6]))?;
    let keys = Parsed::read(&file)?.keys;
    let ids = ["eos", "eot", "eom"]
        .map(|name| keys[&format!("tokenizer.ggml.{name}_token_id")].to_u32().unwrap());
    // It knows the name of token 6.
    assert_eq!(ids, [1, 3, 4]);
    assert_eq!(encoder_of(&file)?.stops(), [1, 3, 4]);
    assert_eq!(json_at(source(&file)?.base.folder().join("config.json"))["eos_token_id"], 1);
    assert_error(stopping_at(json!([1, 4, 5])), "it has 4 end tokens");
    Ok(())
}

#[test]
fn a_chat_has_a_start_token_in_both_programs_or_in_neither() -> Result<()> {
    const ADDS_START: &str = "tokenizer.ggml.add_bos_token";
    let folder = llama_with(|_| {})?;
    let (file, notes) = exported(folder.path())?;
    let mut parsed = Parsed::read(&file)?;
    assert!(!parsed.keys[ADDS_START].to_bool()? && notes.contains("no start token"));
    let without = prompt(&file, "Hi")?;
    parsed.keys.insert(ADDS_START.to_owned(), gguf_file::Value::Bool(true));
    parsed.write(&file)?;
    assert_eq!(prompt(&file, "Hi")?, [&[0], &without[..]].concat());

    fs::write(folder.path().join("chat_template.jinja"), text_of("templates/llama3.jinja"))?;
    assert!(Parsed::read(&exported(folder.path())?.0)?.keys[ADDS_START].to_bool()?);
    Ok(())
}

#[test]
fn a_template_keeps_the_tokens_that_llama_cpp_does_not_give_it() -> Result<()> {
    let folder = llama_with(|_| {})?;
    edit_json(folder.path().join("tokenizer_config.json"), |json| {
        json["sep_token"] = "<|eot_id|>".into()
    })?;
    let template = ["{{ sep_token }}", &text_of("templates/smollm.jinja")].concat();
    fs::write(folder.path().join("chat_template.jinja"), template)?;
    let tokens = prompt(&exported(folder.path())?.0, "Hi")?;
    assert_eq!((tokens[0], &tokens), (6, &prompt(folder.path(), "Hi")?));
    Ok(())
}
