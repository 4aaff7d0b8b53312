//! What the fixtures are too small to show of the encoders and their heads.
#![cfg(not(feature = "cuda"))]

use std::collections::HashMap;

use anyhow::Result;
use candle::{DType, Device, Module, Tensor, safetensors};
use candle_fused_transformers::evaluating;
use candle_fused_transformers::models::{dinov2, resnet, vit};
use candle_nn::pretrained::Weights;
use candle_nn::{VarBuilder, VarMap, manual_seed};
use serde_json::json;

use crate::fixture::{Fixture, Inputs, gap, noise, number, weight};
use crate::modes::assert_error;
use crate::ours::{self, LABELS};

#[test]
fn roberta_counts_far_positions_in_bf16() -> Result<()> {
    let mut fixture = Fixture::read("xlm-roberta-tokens");
    fixture.config["max_position_embeddings"] = 402.into();
    fixture.shapes.insert("roberta.embeddings.position_embeddings.weight".into(), vec![402, 16]);
    let ids = noise("long", &[1, 400])?.affine(14.0, 15.0)?.to_dtype(DType::U32)?;
    let logits = |dtype| -> Result<Tensor> {
        let inputs = Inputs { mask: ids.ones_like()?, ids: ids.clone(), ..fixture.inputs(dtype)? };
        let mut model = ours::build(&fixture, fixture.variables(dtype)?.1)?;
        Ok(evaluating(|| model(&inputs))?.narrow(1, 300, 100)?)
    };
    let gap = gap(&logits(DType::BF16)?, &logits(DType::F32)?)?;
    assert!(gap < 0.03, "{gap}");
    Ok(())
}

#[test]
fn dinov2_gives_the_same_from_the_files_of_meta_and_of_transformers() -> Result<()> {
    let config = json!({ "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 518 });
    let vars = VarMap::new();
    let vb = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    let model =
        dinov2::Dinov2ForImageClassification::new(&serde_json::from_value(config)?, 1000, vb)?;
    let mut renamed = HashMap::new();
    for (key, var) in vars.data().lock().unwrap().iter() {
        var.set(
            &weight(key, var.dims(), DType::F32)?
                .affine(if key.contains("position") { 50.0 } else { 1.0 }, 0.0)?,
        )?;
        let names = [
            ["dinov2.", ""],
            ["embeddings.patch_embeddings.projection", "patch_embed.proj"],
            ["embeddings.position_embeddings", "pos_embed"],
            ["embeddings.", ""],
            ["encoder.layer", "blocks"],
            ["attention.output.dense", "attn.proj"],
            ["layer_scale", "ls"],
            ["lambda1", "gamma"],
            ["layernorm", "norm"],
            ["classifier", "head"],
        ];
        let key = names.iter().fold(key.clone(), |key, [ours, theirs]| key.replace(ours, theirs));
        renamed.insert(key, var.as_detached_tensor());
    }
    for kind in ["weight", "bias"] {
        let parts = ["query", "key", "value"]
            .map(|part| renamed[&format!("blocks.0.attention.attention.{part}.{kind}")].clone());
        renamed.insert(format!("blocks.0.attn.qkv.{kind}"), Tensor::cat(&parts, 0)?);
    }
    let of_meta = dinov2::DinoVisionTransformer::new(
        VarBuilder::from_tensors(renamed, DType::F32, &Device::Cpu),
        1,
        8,
        2,
    )?;
    let images = noise("images", &[2, 3, 28, 70])?.to_dtype(DType::F32)?;
    let gap = gap(&of_meta.forward(&images)?, &model.forward(&images)?)?;
    assert!(gap < 1e-5, "{gap}");
    Ok(())
}

#[test]
fn vit_fits_its_positions_to_an_image_when_asked() -> Result<()> {
    let fixture = Fixture::read("vit");
    let vb = fixture.variables(DType::F32)?.1.pp("vit.embeddings");
    let embeddings =
        vit::Embeddings::new(&serde_json::from_value(fixture.config.clone())?, false, vb)?;
    let images = noise("images", &[2, 3, 8, 20])?.to_dtype(DType::F32)?;
    assert_eq!(embeddings.forward(&images, None, true)?.dims(), [2, 1 + 2 * 5, 16]);
    Ok(())
}

#[test]
fn a_new_head_has_the_first_values_of_transformers() -> Result<()> {
    let plain = |key| (key, 0.02, f64::INFINITY);
    // A normal distribution that is cut off at two deviations has 0.88 of its own.
    let cut_off = |key, deviation: f64| (key, 0.88 * deviation, 2.0 * deviation);
    for (name, (key, deviation, largest)) in [
        ("bert-classes", plain("bert.pooler.dense.weight")),
        ("bert-tokens", plain("classifier.weight")),
        ("distilbert-classes", plain("pre_classifier.weight")),
        ("roberta-classes", plain("classifier.out_proj.weight")),
        ("deberta-classes", plain("pooler.dense.weight")),
        ("dinov2", plain("classifier.weight")),
        ("modernbert-tokens", cut_off("classifier.weight", 0.25)),
        ("modernbert-classes", cut_off("head.dense.weight", 0.01)),
    ] {
        let (fixture, scratch) = (Fixture::read(name), tempfile::tempdir()?);
        let (mut tensors, layer) = (fixture.tensors(DType::F32)?, key.trim_end_matches("weight"));
        tensors.retain(|key, _| !key.starts_with(layer));
        safetensors::save(&tensors, scratch.path().join("model.safetensors"))?;
        let mut draws = Vec::new();
        for seed in 0..20 {
            manual_seed(seed);
            let weights = Weights::open(&scratch, DType::F32, &Device::Cpu)?.with_labels(&LABELS);
            let _model = ours::build(&fixture, weights.var_builder())?;
            let vars = weights.trainable()?.data().lock().unwrap().clone();
            let bias = vars.get(&format!("{layer}bias")).map(|bias| number(&bias.abs()?));
            assert_eq!(bias.transpose()?.unwrap_or(0.0), 0.0, "{name}");
            draws.push(vars[key].flatten_all()?);
        }
        let values = Tensor::cat(&draws, 0)?;
        let found = number(&values.sqr()?.mean_all()?)?.sqrt();
        assert!((found / deviation - 1.0).abs() < 0.08, "{name} has {found}");
        assert!(number(&values.abs()?.max_all()?)? <= largest, "{name}");
    }
    Ok(())
}

#[test]
fn a_model_without_dropout_refuses_a_config_that_asks_for_some() -> Result<()> {
    let (fixture, scratch) = (Fixture::read("resnet18"), tempfile::tempdir()?);
    safetensors::save(&fixture.tensors(DType::F32)?, scratch.path().join("model.safetensors"))?;
    std::fs::write(
        scratch.path().join("config.json"),
        r#"{"model_args": {"drop_path_rate": 0.1}}"#,
    )?;
    let weights = Weights::open(&scratch, DType::F32, &Device::Cpu)?;
    let _model = resnet::resnet18(3, weights.var_builder())?;
    assert_error(weights.trainable(), "the config has drop_path_rate 0.1");
    weights.allow_missing_dropout().trainable()?;
    Ok(())
}
