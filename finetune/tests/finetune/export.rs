//! A merged model as a folder. tools/pytorch/results_check.py has transformers load such folders.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device, Tensor};
use candle_finetune::export::{export_folder, export_gguf};
use candle_finetune::source::{Base, Source};
use candle_fused::pretrained::LoraConfig;
use serde_json::json;
use tempfile::TempDir;

use crate::gguf::adapters::{adapter_for, llama, usual};
use crate::gguf::command::{export, train};
use crate::gguf::{edit_json, gap, logit_gap, sample, source};
use crate::support::{assert_error, copy_folder, fixture, json_at, names_in, program};

const WEIGHTS: &str = "model.safetensors";
const MATRIX: &str = "model.layers.1.mlp.down_proj.weight";

fn tensors_in(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    Ok(candle_core::safetensors::load(path, &Device::Cpu)?.into_iter().collect())
}

fn edit_tensors(path: &Path, edit: impl FnOnce(&mut BTreeMap<String, Tensor>)) -> Result<()> {
    let mut tensors = tensors_in(path)?;
    edit(&mut tensors);
    Ok(candle_core::safetensors::save(&tensors.into_iter().collect(), path)?)
}

fn dtypes_in(folder: &Path) -> Result<BTreeMap<String, DType>> {
    Ok(tensors_in(&folder.join(WEIGHTS))?
        .into_iter()
        .map(|(key, own)| (key, own.dtype()))
        .collect())
}

fn merged(source: &Source) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    export_folder(source, folder.path(), None)?;
    Ok(folder)
}

/// With its matrices in bf16, and its norms in f32.
fn half_llama() -> Result<TempDir> {
    let base = llama(true)?;
    edit_tensors(&base.path().join(WEIGHTS), |all| {
        for matrix in all.values_mut().filter(|tensor| tensor.rank() == 2) {
            *matrix = matrix.to_dtype(DType::BF16).unwrap();
        }
    })?;
    edit_json(base.path().join("config.json"), |json| json["torch_dtype"] = "bfloat16".into())?;
    Ok(base)
}

/// A copy of one of the fixtures' encoders, with its adapter.
fn encoder_case(name: &str) -> Result<(TempDir, Source)> {
    let folder = tempfile::tempdir()?;
    copy_folder(&fixture("merging").join(name), folder.path())?;
    let mut source = source(&fixture("model"))?;
    source.base = Base::Folder(folder.path().join("base"));
    source.adapter = Some(folder.path().join("adapter"));
    Ok((folder, source))
}

#[test]
fn a_merged_folder_has_the_logits_of_the_adapted_model() -> Result<()> {
    let (tied, untied, sample) = (llama(true)?, llama(false)?, sample());
    let rows = || usual().trainable_tokens("embed_tokens", &[3, 200]);
    for (base, lora, has_head) in [
        (tied.path(), usual(), false),
        (tied.path(), rows(), false),
        (tied.path(), LoraConfig::new(&["lm_head"]), true),
        (tied.path(), usual().modules_to_save(&["embed_tokens", "norm"]), false),
        (untied.path(), rows().trainable_tokens("lm_head", &[9]), true),
        (&sample, rows(), false),
    ] {
        let adapter = adapter_for(base, lora.clone())?;
        let folder = merged(&source(adapter.path())?)?;
        assert!(logit_gap(adapter.path(), base)? > 0.05, "{lora:?}");
        assert!(logit_gap(adapter.path(), folder.path())? < 1e-4, "{lora:?}");
        assert_eq!(dtypes_in(folder.path())?.contains_key("lm_head.weight"), has_head);
        let config = json_at(folder.path().join("config.json"));
        assert_eq!(config["tie_word_embeddings"], !has_head);
        assert_eq!(config["architectures"], json!(["LlamaForCausalLM"]));
    }
    Ok(())
}

#[test]
fn an_encoder_is_merged_as_peft_merges_it() -> Result<()> {
    for name in names_in(&fixture("merging")) {
        let (case, source) = encoder_case(&name)?;
        let folder = merged(&source)?;
        let ours = tensors_in(&folder.path().join(WEIGHTS))?;
        let theirs = tensors_in(&case.path().join("merged.safetensors"))?;
        assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()), "{name}");
        for (key, tensor) in &ours {
            assert!(gap(tensor, &theirs[key])? < 1e-6, "{name}: {key}");
        }
        let label = json_at(folder.path().join("config.json"))["id2label"]["2"].take();
        assert_eq!(label == "blue", name != "embedder");
    }
    Ok(())
}

#[test]
fn an_encoder_that_would_come_out_as_another_is_refused() -> Result<()> {
    for (name, cause) in [
        ("other-classes", "the head has 3 classes, and the config has 2 labels"),
        ("word-head", "the classifier's own config.json"),
    ] {
        let (case, source) = encoder_case(name)?;
        fs::remove_file(case.path().join("adapter/config.json"))?;
        assert_error(merged(&source), cause);
    }
    let (case, mut source) = encoder_case("bare-keys")?;
    let file = case.path().join("out.gguf");
    assert_error(export_gguf(&source, &file, GgmlDType::F16), "export it as a folder");

    let weights = source.base.weights(DType::F32, &Device::Cpu)?;
    let mut read = BTreeSet::from_iter(weights.report().unused);
    read.remove("embeddings.position_ids");
    source.settings = json!({ "base": weights.fingerprint_of(&read)? });
    merged(&source)?;
    let base = case.path().join("base").join(WEIGHTS);
    edit_tensors(&base, |all| all.retain(|key, _| !key.starts_with("pooler")))?;
    assert_error(merged(&source), "have changed since the adapter was trained");
    source.settings = json!(null);
    assert_error(merged(&source), "has a pooler");

    let (case, source) = encoder_case("embedder")?;
    edit_tensors(&case.path().join("adapter/adapter_model.safetensors"), |all| {
        let stray = all.values().next().unwrap().clone();
        all.insert("base_model.model.encoder.layer.7.output.dense.weight".to_owned(), stray);
    })?;
    assert_error(merged(&source), "the adapter has encoder.layer.7.");
    Ok(())
}

#[test]
fn the_files_of_an_adapter_take_the_place_of_its_bases() -> Result<()> {
    let (case, source) = encoder_case("embedder")?;
    let modules = r#"[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]"#;
    for (name, text) in [
        ("base/vocab.txt", "words"),
        ("base/tokenizer.json", "old"),
        ("base/chat_template.jinja", "old"),
        ("adapter/tokenizer.json", "new"),
        ("adapter/modules.json", modules),
        ("adapter/1_Pooling/config.json", "mean"),
    ] {
        fs::create_dir_all(case.path().join(name).with_file_name(""))?;
        fs::write(case.path().join(name), text)?;
    }
    let folder = merged(&source)?;
    let expected =
        ["1_Pooling", "config.json", WEIGHTS, "modules.json", "tokenizer.json", "vocab.txt"];
    assert_eq!(names_in(folder.path()), expected);
    assert_eq!(fs::read_to_string(folder.path().join("tokenizer.json"))?, "new");
    assert_eq!(fs::read_to_string(folder.path().join("1_Pooling/config.json"))?, "mean");
    Ok(())
}

#[test]
fn a_run_is_exported_in_the_dtype_of_its_source_and_without_its_state() -> Result<()> {
    let (base, folder) = (half_llama()?, tempfile::tempdir()?);
    let at = |name: &str| folder.path().join(name);
    let has_only = |name: &str, dtype: DType, in_config: &str| -> Result<()> {
        assert!(dtypes_in(&at(name))?.values().all(|own| *own == dtype), "{name}");
        assert_eq!(json_at(at(name).join("config.json"))["torch_dtype"], in_config);
        Ok(())
    };
    train(base.path(), &at("lora"), "--steps 1 --lora 2")?;
    assert!(export(&at("lora"), &at("a"), "")?.contains("lora/step-1"));
    assert_eq!(dtypes_in(&at("a"))?, dtypes_in(base.path())?);
    let tokenizer = ["tokenizer.json", "tokenizer_config.json"];
    let own = ["chat_template.jinja", "config.json", "generation_config.json", WEIGHTS];
    assert_eq!(names_in(&at("a")), [&own[..], &tokenizer].concat());

    train(base.path(), &at("full"), "--steps 1")?;
    let record = |dtype: Option<&str>| {
        let path = at("full/step-1/training.json");
        edit_json(path, |json| json["settings"]["source-dtype"] = dtype.into())
    };
    record(None)?;
    export(&at("full"), &at("b"), "")?;
    has_only("b", DType::BF16, "bfloat16")?;
    assert_eq!(names_in(&at("b")), names_in(&at("a")));
    record(Some("F16"))?;
    export(&at("full"), &at("c"), "")?;
    has_only("c", DType::F16, "float16")?;
    export(&at("full"), &at("d"), "--dtype f32")?;
    has_only("d", DType::F32, "float32")?;
    assert_eq!(logit_gap(&at("full"), &at("d"))?, 0.0);
    Ok(())
}

#[test]
fn an_update_that_rounding_undoes_gets_a_note() -> Result<()> {
    let base = half_llama()?;
    let notes = |alpha: f64, dtype: Option<DType>| -> Result<usize> {
        let adapter = adapter_for(base.path(), usual().alpha(alpha))?;
        let path = adapter.path().join("merged");
        Ok(export_folder(&source(adapter.path())?, &path, dtype)?.notes.len())
    };
    assert_eq!([notes(3.0, None)?, notes(0.01, None)?, notes(0.01, Some(DType::F32))?], [0, 1, 0]);
    Ok(())
}

#[test]
fn a_folder_is_written_whole_or_not_at_all() -> Result<()> {
    let (base, folder) = (llama(true)?, tempfile::tempdir()?);
    let (model, at) = (source(base.path())?, |name: &str| folder.path().join(name));
    fs::write(at("file"), "mine")?;
    for (path, cause) in [
        (base.path(), "it is not empty"),
        (folder.path(), "it is not empty"),
        (&at("file"), "it is not a folder"),
        (&at("no/such"), "there is no folder"),
    ] {
        assert_error(export_folder(&model, path, None), cause);
    }
    for (value, cause) in [(1e6, "too large for its type"), (f32::NAN, "expected finite weights")] {
        let matrix = Tensor::full(value, (32, 64), &Device::Cpu)?;
        edit_tensors(&base.path().join(WEIGHTS), |all| drop(all.insert(MATRIX.into(), matrix)))?;
        assert_error(export_folder(&model, &at("out"), Some(DType::F16)), cause);
        assert_error(export_gguf(&model, &at("out.gguf"), GgmlDType::Q8_0), "huge values");
    }
    edit_tensors(&base.path().join(WEIGHTS), |all| drop(all.remove(MATRIX)))?;
    assert_error(export_folder(&model, &at("out"), None), "the files have no model.layers.1.mlp");
    edit_json(base.path().join("config.json"), |json| json["num_hidden_layers"] = 1.into())?;
    assert_error(export_folder(&model, &at("out"), None), "does not use");
    assert_eq!(names_in(folder.path()), ["file"]);
    Ok(())
}

#[test]
fn an_empty_folder_is_filled_unless_it_is_the_current_one() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut inside = program();
    inside.current_dir(folder.path()).arg("export").arg(fixture("model")).arg(".");
    assert_error(crate::support::run(inside), "it is the current folder");
    export_folder(&source(&fixture("model"))?, folder.path(), None)?;
    assert!(folder.path().join(WEIGHTS).is_file());
    Ok(())
}

#[test]
fn an_export_names_a_better_checkpoint() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let at = |name: &str| folder.path().join(name);
    train(&fixture("model"), &at("run"), "--steps 2 --lora 2")?;
    copy_folder(&at("run/step-2"), &at("run/step-1"))?;
    for (step, is_named) in [(1, true), (2, false)] {
        let best = json!({ "step": step, "loss": 1.0 });
        edit_json(at("run/step-2/training.json"), |json| json["settings"]["best"] = best)?;
        let printed = export(&at("run"), &at(&step.to_string()), "")?;
        assert_eq!(printed.contains("step-1 had the lowest"), is_named, "{printed}");
        assert_eq!(printed.contains("had the lowest"), is_named);
    }
    Ok(())
}
