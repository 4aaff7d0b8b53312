//! Loading, freezing and saving a model's weights.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, safetensors};
use candle_fused::pretrained::Weights;
use candle_fused::{
    AdamW, Linear, ModuleT, Optimizer, VarBuilder, batch_norm, linear, manual_seed,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_error, random, values};
use crate::table::device;

fn stored(dtype: DType) -> HashMap<String, Tensor> {
    let shapes: [(&str, &[usize]); 6] = [
        ("layer.1.weight", &[4, 3]),
        ("layer.1.bias", &[4]),
        ("layer.10.weight", &[4, 4]),
        ("layer.10.bias", &[4]),
        ("head.weight", &[5, 4]),
        ("head.bias", &[5]),
    ];
    (0..).zip(shapes).map(|(seed, (key, dims))| (key.into(), random(seed, dims, dtype))).collect()
}

pub fn folder_of(tensors: &HashMap<String, Tensor>) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    safetensors::save(tensors, folder.path().join("model.safetensors"))?;
    Ok(folder)
}

pub fn open(path: impl AsRef<Path>) -> candle_core::Result<Weights> {
    Weights::open(path, DType::F32, &device())
}

fn layers(vb: &VarBuilder, classes: usize) -> candle_core::Result<[Linear; 3]> {
    Ok([
        linear(3, 4, vb.pp("layer.1"))?,
        linear(4, 4, vb.pp("layer.10"))?,
        linear(4, classes, vb.pp("head"))?,
    ])
}

fn step(weights: &Weights, layers: &[Linear]) -> Result<()> {
    let output =
        layers.iter().try_fold(random(9, &[2, 3], DType::F32), |x, layer| layer.forward(&x))?;
    Ok(AdamW::new_lr(weights.trainable()?.all_vars(), 0.1)?.backward_step(&output)?)
}

fn trainable_keys(weights: &Weights) -> Result<Vec<String>> {
    let mut keys: Vec<_> = weights.trainable()?.data().lock().unwrap().keys().cloned().collect();
    keys.sort();
    Ok(keys)
}

#[test]
fn shards_of_any_float_dtype_load_as_one_model() -> Result<()> {
    let (folder, mut weight_map, mut expected) = (tempfile::tempdir()?, json!({}), HashMap::new());
    for (part, dtype) in
        [("layer.1.", DType::BF16), ("layer.10.", DType::F16), ("head.", DType::F64)]
    {
        let mut shard = stored(dtype);
        shard.retain(|key, _| key.starts_with(part));
        safetensors::save(&shard, folder.path().join(format!("{part}safetensors")))?;
        shard.keys().for_each(|key| weight_map[key] = format!("{part}safetensors").into());
        expected.extend(shard);
    }
    let index = format!("\u{feff}{}\r\n", json!({ "weight_map": weight_map }));
    std::fs::write(folder.path().join("model.safetensors.index.json"), index)?;
    let files = ["layer.1", "layer.10", "head"]
        .map(|part| folder.path().join(format!("{part}.safetensors")));
    for weights in [open(&folder)?, Weights::open_all(&files, DType::F32, &device())?] {
        layers(&weights.var_builder(), 5)?;
        assert_eq!(weights.report().to_string(), "loaded 6 tensors");
        for (key, var) in weights.trainable()?.data().lock().unwrap().iter() {
            assert_eq!(values(var), values(&expected[key].to_dtype(DType::F32)?));
        }
    }
    assert_error(Weights::open_all(&[&files[0], &files[0]], DType::F32, &device()), "is also in");
    Ok(())
}

#[test]
fn patterns_pick_whole_parts_and_the_last_decides() -> Result<()> {
    let folder = folder_of(&stored(DType::F32))?;
    let weights = open(&folder)?.freeze(&["layer.1", "*.bias"])?.unfreeze(&["head"])?;
    let model = layers(&weights.var_builder(), 5)?;
    assert_eq!(trainable_keys(&weights)?, ["head.bias", "head.weight", "layer.10.weight"]);
    assert!(!model[0].weight().track_op());
    assert_error(weights.freeze(&["head"]), "head.bias is in use already");
    assert_error(open(&folder)?.freeze(&["layer.2"]), "\"layer.2\" matches no key");
    assert_error(open(&folder)?.trainable(), "expected the model to be built");
    Ok(())
}

#[test]
fn a_new_head_follows_the_seed_and_is_reported() -> Result<()> {
    let folder = folder_of(&stored(DType::F32))?;
    let head = |seed| -> Result<_> {
        manual_seed(seed);
        let weights = open(&folder)?.freeze(&["*"])?.initialize(&["head"])?;
        Ok((values(linear(400, 50, weights.var_builder().pp("head"))?.weight()), weights))
    };
    let (first, weights) = head(1)?;
    assert!(first == head(1)?.0 && first != head(2)?.0);
    let mean_of =
        |power| first.iter().map(|value| value.powi(power)).sum::<f64>() / first.len() as f64;
    assert!(mean_of(1).abs() < 2e-3 && (mean_of(2) * 400.0 / 2.0 - 1.0).abs() < 0.05);
    assert_eq!(trainable_keys(&weights)?, ["head.bias", "head.weight"]);

    let vb = weights.var_builder();
    assert_error(vb.get(4, "10.bias"), "have no 10.bias, but have layer.10.bias");
    assert_error(
        vb.get(7, "layer.1.bias"),
        "layer.1.bias has shape [4] in the files, expected [7]",
    );
    assert_error(vb.to_dtype(DType::F16).get(50, "head.bias"), "head.bias is in use as F32");
    assert_eq!(
        weights.report().to_string(),
        "loaded 0 tensors\nnew: head.bias, head.weight\nmissing: 10.bias\n\
         misshapen: head.bias, head.weight, layer.1.bias\nunused: layer.1.weight, layer.10.bias, layer.10.weight"
    );
    let mistyped = open(&folder)?.initialize(&["haed"])?;
    layers(&mistyped.var_builder(), 5)?;
    assert_error(mistyped.trainable(), "\"haed\" was to be initialized");
    Ok(())
}

#[test]
fn a_saved_folder_has_the_new_values_and_loses_nothing() -> Result<()> {
    let mut tensors = stored(DType::BF16);
    tensors.insert("tied.weight".into(), tensors["layer.10.weight"].clone());
    tensors.insert("pooler.weight".into(), random(20, &[4, 4], DType::BF16));
    tensors.insert("position_ids".into(), Tensor::arange(0i64, 5, &Device::Cpu)?);
    let folder = folder_of(&tensors)?;
    std::fs::write(
        folder.path().join("config.json"),
        r#"{"torch_dtype": "bfloat16", "hidden_size": 4}"#,
    )?;
    std::fs::write(folder.path().join("chat_template.jinja"), "{{ messages }}")?;
    let weights = open(&folder)?.initialize(&["head"])?.with_labels(&["no", "yes"]);
    let model = layers(&weights.var_builder(), 2)?;
    step(&weights, &model)?;

    for output in [folder.path().join("new/nested"), folder.path().to_owned()] {
        weights.save(&output)?;
        let saved = safetensors::load(output.join("model.safetensors"), &Device::Cpu)?;
        assert_eq!(saved.len(), tensors.len());
        for (key, expected) in [
            ("layer.10.weight", model[1].weight()),
            ("tied.weight", model[1].weight()),
            ("head.weight", model[2].weight()),
            ("pooler.weight", &tensors["pooler.weight"]),
            ("position_ids", &tensors["position_ids"]),
        ] {
            assert_eq!(
                (saved[key].dtype(), values(&saved[key])),
                (expected.dtype(), values(expected)),
                "{key}"
            );
        }
        let config: Value = serde_json::from_slice(&std::fs::read(output.join("config.json"))?)?;
        let expected = json!({
            "torch_dtype": "float32", "hidden_size": 4,
            "id2label": { "0": "no", "1": "yes" }, "label2id": { "no": 0, "yes": 1 },
        });
        assert_eq!(config, expected);
        let [template, file] =
            ["chat_template.jinja", "model.safetensors"].map(|name| output.join(name));
        assert_eq!(std::fs::read_to_string(&template)?, "{{ messages }}");
        assert_eq!(file.metadata()?.permissions(), template.metadata()?.permissions());
        let (_, header) = ::safetensors::SafeTensors::read_metadata(&std::fs::read(file)?)?;
        assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
    }
    Ok(())
}

#[test]
fn a_save_that_fails_replaces_nothing() -> Result<()> {
    let folder = folder_of(&stored(DType::F32))?;
    std::fs::write(folder.path().join("config.json"), "{ }")?;
    std::fs::create_dir(folder.path().join(".model.safetensors.partial"))?;
    assert_error(open(&folder)?.save(&folder), "cannot save here");
    assert_eq!(std::fs::read_to_string(folder.path().join("config.json"))?, "{ }");
    assert_eq!(std::fs::read_dir(&folder)?.count(), 3);
    Ok(())
}

#[test]
fn running_statistics_are_saved_but_not_optimized() -> Result<()> {
    let keys = ["weight", "bias", "running_mean", "running_var"];
    let ones =
        |key: &str| (format!("norm.{key}"), Tensor::ones(3, DType::F32, &Device::Cpu).unwrap());
    let folder = folder_of(&keys.map(ones).into())?;
    let weights = open(&folder)?.freeze(&["*"])?.unfreeze(&["bias"])?;
    let norm = batch_norm(3, 1e-5, weights.var_builder().pp("norm"))?;
    norm.forward_t(&random(1, &[8, 3], DType::F32), true)?;
    assert_eq!(trainable_keys(&weights)?, ["norm.bias"]);
    weights.save(&folder)?;
    let saved = open(&folder)?.var_builder().get(3, "norm.running_mean")?;
    assert!(values(&saved) == values(norm.running_mean()) && values(&saved) != [1.0; 3]);
    Ok(())
}

#[test]
fn a_damaged_file_is_an_error_that_names_it() -> Result<()> {
    let folder = folder_of(&stored(DType::F32))?;
    let path = folder.path().join("model.safetensors");
    let whole = std::fs::read(&path)?;
    std::fs::write(folder.path().join("config.json"), "{,}")?;
    assert_error(open(&folder), "config.json: not valid JSON");
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    for bytes in [&whole[..whole.len() - 1], &whole[..20], &[], pointer] {
        std::fs::write(&path, bytes)?;
        assert_error(
            open(&folder),
            "model.safetensors: damaged, not fully downloaded, or not safetensors",
        );
    }
    std::fs::remove_file(&path)?;
    assert_error(open(&folder), "expected a folder with model.safetensors");
    assert_error(open(&path), "model.safetensors: ");
    Ok(())
}
