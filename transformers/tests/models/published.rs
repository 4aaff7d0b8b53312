//! The Rust side of tools/pytorch/published_models.py, which has downloaded the models and judges the results.
#![cfg(not(feature = "cuda"))]

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use candle::{DType, Device, Module, Tensor, safetensors};
use candle_fused_transformers::evaluating;
use candle_fused_transformers::models::dinov2;
use candle_nn::pretrained::{Weights, read_json};
use candle_nn::{AdamW, Optimizer, no_grad};

use crate::fixture::{Fixture, Inputs, Model};
use crate::ours;

/// `case` names a fixture of the same family, or DINOv2 without a head.
fn build(case: &str, source: &Path, weights: &Weights) -> Result<Model> {
    let (config, vb) = (read_json(source.join("config.json"))?, weights.var_builder());
    Ok(match case {
        "dinov2-states" => {
            let model = dinov2::Dinov2Model::new(&serde_json::from_value(config)?, vb)?;
            Box::new(move |inputs| model.forward(&inputs.image))
        }
        _ => {
            let mut fixture = Fixture::read(case);
            fixture.config = config;
            ours::build(&fixture, vb)?
        }
    })
}

fn run(folder: &Path) -> Result<()> {
    let (job, given) = (
        read_json(folder.join("job.json"))?,
        safetensors::load(folder.join("inputs"), &Device::Cpu)?,
    );
    let (case, source) =
        job["case"].as_str().zip(job["source"].as_str()).context("no case or source")?;
    let mut outputs: HashMap<&str, Tensor> = HashMap::new();
    for dtype in [DType::BF16, DType::F32] {
        let (ids, mask) = (given["ids"].to_dtype(DType::U32)?, given["mask"].to_dtype(DType::U32)?);
        let inputs = Inputs {
            source: ids.clone(),
            ids,
            mask,
            image: given["image"].to_dtype(dtype)?,
            offset: 0,
        };
        let weights = Weights::open(source, dtype, &Device::Cpu)?;
        let mut model = build(case, source.as_ref(), &weights)?;
        outputs.insert(dtype.as_str(), no_grad(|| evaluating(|| model(&inputs)))?);
        if dtype == DType::F32 {
            let loss = evaluating(|| model(&inputs))?.sqr()?.mean_all()?;
            AdamW::new_lr(weights.trainable()?.all_vars(), 2e-5)?.backward_step(&loss)?;
            outputs.insert("tuned", no_grad(|| evaluating(|| model(&inputs)))?);
            weights.save(folder.join("tuned"))?;
        }
    }
    Ok(safetensors::save(&outputs, folder.join("outputs"))?)
}

#[test]
#[ignore = "a step of tools/pytorch/published_models.py"]
fn run_and_tune_a_published_model() -> Result<()> {
    run(std::env::var("PUBLISHED_MODEL_FOLDER")?.as_ref())
}
