//! The model that a run begins with, which is the reference of DPO.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_finetune::source::Base;
use candle_fused::pretrained::Weights;
use serde_json::{Value, json};

use crate::setup::{Setup, Trains};

/// What it has besides the weights that a LoRA leaves as they are.
pub struct Start {
    /// `None` if it shares the weights of the model at hand.
    pub base: Option<Base>,
    pub adapter: Option<PathBuf>,
    /// Of those two.
    pub fingerprints: Value,
}

impl Start {
    /// That of this run, or of the run that is evaluated.
    pub fn find(setup: &Setup) -> Result<Self> {
        Self::of(setup).context("the model that the run began with is its reference")
    }

    fn of(Setup { source, trains, .. }: &Setup) -> Result<Self> {
        let of_run = &source.settings;
        let (base, adapter) = match trains {
            Trains::Everything => (Some(&*source.base_name), None),
            Trains::Adapters => (None, source.adapter.clone()),
            Trains::Nothing => (
                of_run["model"].as_str().filter(|_| source.adapter.is_none()),
                of_run["adapter"].as_str().map(PathBuf::from),
            ),
        };
        let base = base.map(Base::find).transpose()?;
        let of_base =
            base.as_ref().map(|base| fingerprint(base.weights(DType::F32, &Device::Cpu)?));
        let of_adapter = adapter.as_ref().map(|folder| {
            fingerprint(Weights::open(
                folder.join("adapter_model.safetensors"),
                DType::F32,
                &Device::Cpu,
            )?)
        });
        let fingerprints = json!([of_base.transpose()?, of_adapter.transpose()?]);
        let recorded = of_run.get("reference").filter(|_| *trains == Trains::Nothing);
        ensure!(recorded.is_none_or(|own| *own == fingerprints), "its weights have changed since");
        Ok(Self { base, adapter, fingerprints })
    }
}

fn fingerprint(weights: Weights) -> Result<u64> {
    Ok(weights.fingerprint_of(&weights.stored_tensors()?.into_keys().collect())?)
}
