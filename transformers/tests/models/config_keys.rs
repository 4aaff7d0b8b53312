//! Every key of a config is followed or refused. tools/pytorch/make_config_key_fixtures.py varies them.
#![cfg(not(feature = "cuda"))]

use std::collections::BTreeSet;

use anyhow::Result;
use candle::{DType, Device};
use candle_fused_transformers::training;
use candle_nn::VarBuilder;
use serde_json::json;

use crate::fixture::{Fixture, Group, Variant, WithOptions, check_variants, folder};
use crate::modes::assert_error;
use crate::ours;

fn names() -> Result<Vec<String>> {
    let paths = std::fs::read_dir(folder().join("config-keys"))?;
    paths.map(|entry| Ok(entry?.path().file_stem().unwrap().display().to_string())).collect()
}

#[test]
fn each_key_is_followed_or_named_in_an_error() -> Result<()> {
    // Some variants saturate the attention, which magnifies roundings. Not all models take f64.
    let dtype_of =
        |fixture: &Fixture| if fixture.takes_options() { DType::F64 } else { DType::F32 };
    let followed = check_variants(&names()?, dtype_of, |fixture, vb| {
        let (fixture, inputs) = (fixture.clone(), fixture.inputs(vb.dtype())?);
        let mut model = ours::build(&fixture, vb)?;
        Ok(move || Ok(fixture.loss_of(&mut model, &inputs)?))
    })?;
    assert!(followed >= 2937, "fewer variants are followed than were");
    Ok(())
}

#[test]
fn no_number_in_a_config_is_a_panic_or_an_abort() -> Result<()> {
    for name in names()? {
        let mut fixture = Fixture::read(&name);
        let vb = VarBuilder::from_tensors(fixture.tensors(DType::F32)?, DType::F32, &Device::Cpu);
        let inputs = fixture.inputs(DType::F32)?;
        for group in Group::all_of(&name)? {
            let numbers = group.variants.iter().filter(|variant| variant.value.is_number());
            for path in numbers.map(|variant| &variant.path).collect::<BTreeSet<_>>() {
                for value in [json!(0), json!(1), json!(-3), json!(1u64 << 40), json!(u64::MAX)] {
                    println!("{} {path:?} = {value}", fixture.name);
                    let variant = Variant { path: path.clone(), value, ..Variant::default() };
                    fixture.config = variant.apply(group.config.clone());
                    // Some of these values are valid.
                    drop(ours::build(&fixture, vb.clone()).and_then(|mut model| model(&inputs)));
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_key_that_only_changes_the_training_is_refused_there() -> Result<()> {
    for (name, key) in [("mixtral", "output_router_logits"), ("whisper", "apply_spec_augment")] {
        let mut fixture = Fixture::read(name);
        fixture.config[key] = true.into();
        let (mut model, inputs) =
            (ours::build(&fixture, fixture.variables(DType::F32)?.1)?, fixture.inputs(DType::F32)?);
        model(&inputs)?;
        assert_error(training(|| model(&inputs)), &format!("cannot train: {key} is true"));
    }
    Ok(())
}

#[test]
fn a_foreign_or_oversized_config_is_refused() {
    let mut bert = Fixture::read("bert");
    bert.config["model_type"] = "roberta".into();
    assert_error(
        ours::build(&bert, VarBuilder::zeros(DType::F32, &Device::Cpu)),
        "model_type is \"roberta\"",
    );
    for (name, key, value) in [
        ("llama", "num_hidden_layers", json!(1u64 << 40)),
        ("llama", "head_dim", json!(1u64 << 31)),
        ("qwen3", "max_position_embeddings", json!(1 << 25)),
        ("gemma3", "sliding_window_pattern", json!(0)),
        ("qwen2", "quantization_config", json!({ "quant_method": "fp8" })),
    ] {
        let mut fixture = Fixture::read(name);
        fixture.config[key] = value;
        assert_error(ours::build(&fixture, VarBuilder::zeros(DType::F32, &Device::Cpu)), key);
    }
}
