//! Outside the modes, the outputs of the stock crate.
#![cfg(not(feature = "cuda"))]

use anyhow::ensure;
use candle::{DType, Device};
use candle_nn::VarBuilder;

use crate::fixture::{Fixture, for_each, gap};
use crate::ours;

mod theirs {
    use ::stock::models;
    include!("builders.rs");
}

/// How far a listed correction moves the output from stock's: at least, and at most.
fn correction(name: &str) -> (f64, f64) {
    match name {
        // The exact GELU.
        "distilbert" | "whisper" => (2e-5, 2e-3),
        "qwen2-window" | "mistral-window" | "mixtral-window" | "gemma3-window" => (1e-2, f64::MAX),
        "phi3-short" | "phi3-long" | "t5" | "t5-flan" => (1e-2, f64::MAX),
        "xlm-roberta" | "siglip-resized" => (1e-2, f64::MAX),
        _ => (0.0, 2e-5),
    }
}

#[test]
fn outside_training_only_the_listed_corrections_differ_from_stock() {
    for_each(
        |fixture| !ours::NOT_IN_STOCK.contains(&&*fixture.family),
        |fixture| {
            let (mut fixture, mut tensors) =
                (Fixture::read(&fixture.name), fixture.tensors(DType::F32)?);
            // Give stock the keys that it needs, and hide those that it cannot read.
            tensors.remove("model.encoder.embed_positions.weight");
            if fixture.family == "bert" {
                let bias = tensors["cls.predictions.bias"].clone();
                tensors.entry("cls.predictions.decoder.bias".into()).or_insert(bias);
                let other = crate::fixture::weight("untied", &[29, 16], DType::F32)?;
                tensors.entry("cls.predictions.decoder.weight".into()).or_insert(other);
            }
            if fixture.family == "mixtral" {
                fixture.config["use_flash_attn"] = false.into();
                fixture.config["sliding_window"] =
                    fixture.config["sliding_window"].as_u64().unwrap_or(32).into();
            }
            let (vb, mut inputs) = (
                VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu),
                fixture.inputs(DType::F32)?,
            );
            // What a query that sees only padding gives is left open.
            if fixture.family == "modernbert" {
                inputs.mask = inputs.mask.ones_like()?;
            }
            let output = ours::build(&fixture, vb.clone())?(&inputs)?;
            let (gap, (least, most)) =
                (gap(&output, &theirs::build(&fixture, vb)?(&inputs)?)?, correction(&fixture.name));
            ensure!((least..=most).contains(&gap), "the gap is {gap:e}");
            Ok(())
        },
    );
}
