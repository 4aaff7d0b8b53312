//! A saved folder is one model, and means what its source meant.

use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, safetensors};
use candle_fused::pretrained::Architecture;
use candle_fused::{embedding, linear};
use serde_json::json;

use crate::pretrained::{folder_of, open};
use crate::support::{assert_error, values};
use crate::table::device;
use crate::tiny_lm::{self, HEAD, TABLE, TinyLm, folder, json_in, saved_logits};

fn write(folder: &Path, name: &str, text: &str) -> Result<()> {
    fs::create_dir_all(folder.join(name).with_file_name(""))?;
    Ok(fs::write(folder.join(name), text)?)
}

#[test]
fn a_head_in_the_files_counts_though_the_config_ties_it() -> Result<()> {
    let folder = folder(true)?;
    let stored = safetensors::load(folder.path().join("model.safetensors"), &device())?;
    let weights = open(&folder)?;
    let model = TinyLm::new(&weights.var_builder())?;
    assert_eq!(values(model.head.weight()), values(&stored[HEAD]));

    let tied_by_hand = open(&folder)?;
    embedding(7, 4, tied_by_hand.var_builder().pp("model.embed_tokens"))?;
    assert_error(tied_by_hand.trainable(), "the files have other values for it");

    model.train(&weights.trainable()?, true)?;
    weights.save(&folder)?;
    assert_eq!(saved_logits(&folder)?, model.logits()?);
    assert_eq!(json_in(&folder, "config.json")["tie_word_embeddings"], false);
    Ok(())
}

#[test]
fn the_files_that_a_model_names_are_copied_and_no_others() -> Result<()> {
    let (source, target) = (folder(false)?, tempfile::tempdir()?);
    let modules = json!([
        { "path": "", "type": "sentence_transformers.models.Transformer" },
        { "path": "1_Pooling", "type": "sentence_transformers.models.Pooling" },
        { "path": "../outside", "type": "sentence_transformers.models.Dense" },
    ]);
    write(source.path(), "modules.json", &modules.to_string())?;
    write(source.path(), "config.json", r#"{"auto_map": {"AutoModel": "modeling_tiny.Tiny"}}"#)?;
    let wanted =
        ["1_Pooling/config.json", "additional_chat_templates/tool_use.jinja", "modeling_tiny.py"];
    let unwanted = ["onnx/model.onnx", "pytorch_model.bin"];
    for name in wanted.iter().chain(&unwanted) {
        write(source.path(), name, name)?;
    }
    open(&source)?.save(&target)?;
    for name in wanted {
        assert_eq!(fs::read_to_string(target.path().join(name))?, name);
    }
    assert_eq!(json_in(&target, "modules.json"), modules);
    assert!(unwanted.iter().all(|name| !target.path().join(name).exists()));
    Ok(())
}

#[test]
fn saving_onto_shards_leaves_one_model() -> Result<()> {
    let (folder, mut weight_map) = (tempfile::tempdir()?, json!({}));
    for (number, (key, tensor)) in tiny_lm::tensors(DType::F32).into_iter().enumerate() {
        let shard = format!("model-{number}.safetensors");
        tensor.save_safetensors(&key, folder.path().join(&shard))?;
        weight_map[key] = shard.into();
    }
    write(
        folder.path(),
        "model.safetensors.index.json",
        &json!({ "weight_map": weight_map }).to_string(),
    )?;
    let weights = open(&folder)?;
    let model = TinyLm::new(&weights.var_builder())?;
    for _ in 0..2 {
        model.train(&weights.trainable()?, true)?;
        weights.save(&folder)?;
        assert_eq!(fs::read_dir(&folder)?.count(), 1);
        assert_eq!(saved_logits(&folder)?, model.logits()?);
    }
    Ok(())
}

#[test]
fn a_folder_with_parts_of_another_model_is_refused() -> Result<()> {
    let (source, target) = (folder(false)?, tempfile::tempdir()?);
    write(target.path(), "config.json", r#"{"model_type": "other"}"#)?;
    write(target.path(), "tokenizer.json", "{}")?;
    assert_error(open(&source)?.save(&target), "it holds tokenizer.json of another model");
    write(target.path(), "adapter_config.json", "{}")?;
    assert_error(open(&source)?.save(&target), "it holds an adapter");
    assert!(!target.path().join("model.safetensors").exists());
    Ok(())
}

#[test]
fn a_declared_class_gets_its_prefix_its_head_and_its_name() -> Result<()> {
    let folder = folder(false)?;
    let build = |weights: &candle_fused::pretrained::Weights| {
        let vb = weights.var_builder();
        Architecture::new("TinyForClasses")
            .base_prefix("tiny")
            .head(&["classifier"], 2)
            .declare(&vb);
        embedding(7, 4, vb.pp("tiny.model.embed_tokens"))?;
        linear(4, 2, vb.pp("classifier"))?;
        weights.trainable()
    };
    assert_error(build(&open(&folder)?), "expected `with_labels` for a new head");
    assert_error(build(&open(&folder)?.with_labels(&["a", "b", "c"])), "there are 3 labels");
    let weights = open(&folder)?.with_labels(&["a", "b"]);
    build(&weights)?;
    weights.save(&folder)?;
    let saved = safetensors::load(folder.path().join("model.safetensors"), &device())?;
    assert!(saved.contains_key(&format!("tiny.{TABLE}")) && !saved.contains_key(TABLE));
    assert_eq!(json_in(&folder, "config.json")["architectures"], json!(["TinyForClasses"]));
    Ok(())
}

#[test]
fn the_files_beside_the_weights_are_saved_after_their_folder_is_gone() -> Result<()> {
    let (source, target) = (folder(false)?, tempfile::tempdir()?);
    write(source.path(), "tokenizer.json", "{}")?;
    let weights = open(&source)?;
    drop(source);
    for _ in 0..2 {
        weights.save(&target)?;
        assert_eq!(json_in(&target, "tokenizer.json"), json!({}));
    }
    Ok(())
}

#[test]
fn a_new_head_forgets_what_the_old_one_was_trained_for() -> Result<()> {
    let folder = folder(false)?;
    let config = json!({ "id2label": { "0": "a" }, "problem_type": "regression" });
    let weights = open(&folder)?.with_config(config).with_labels(&["b"]).initialize(&["score"])?;
    linear(4, 1, weights.var_builder().pp("score"))?;
    weights.save(&folder)?;
    assert_eq!(
        json_in(&folder, "config.json"),
        json!({ "id2label": { "0": "b" }, "label2id": { "b": 0 } })
    );
    Ok(())
}

#[test]
fn a_tied_head_is_not_frozen_apart_from_its_table() -> Result<()> {
    let mut tensors = tiny_lm::tensors(DType::F32);
    tensors.insert(HEAD.into(), tensors[TABLE].clone());
    let folder = folder_of(&tensors)?;
    for weights in [
        open(&folder)?.freeze(&["lm_head"])?,
        open(&folder)?.freeze(&["*"])?.unfreeze(&["lm_head"])?,
    ] {
        assert_error(
            TinyLm::new(&weights.var_builder()),
            "matches lm_head.weight, which is tied to",
        );
    }
    let weights = open(&folder)?.freeze(&["*"])?.unfreeze(&["embed_tokens"])?;
    assert!(TinyLm::new(&weights.var_builder())?.head.weight().track_op());
    Ok(())
}

#[test]
fn an_oversized_config_or_header_is_refused() -> Result<()> {
    let folder = folder(false)?;
    fs::File::create(folder.path().join("config.json"))?.set_len(1 << 36)?;
    assert_error(open(&folder), "config.json: it has more than 32 MiB");
    write(folder.path(), "config.json", &format!("[{}0]", "{},".repeat(300_000)))?;
    assert_error(open(&folder), "config.json: it has more than half a million values");
    fs::remove_file(folder.path().join("config.json"))?;
    fs::write(folder.path().join("model.safetensors"), (1u64 << 40).to_le_bytes())?;
    assert_error(open(&folder), "model.safetensors: damaged");
    Ok(())
}
