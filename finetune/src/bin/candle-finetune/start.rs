//! The model that a run begins with, which is the reference of DPO.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_finetune::source::{Base, Source};
use candle_fused::pretrained::Weights;
use serde_json::{Value, json};

use crate::setup::{Setup, Trains};

/// Where its weights are.
pub struct Start {
    base: Origin,
    pub adapter: Option<PathBuf>,
    /// Of the base unless it is shared, and of the adapter.
    pub fingerprints: Value,
}

enum Origin {
    /// The frozen weights under the LoRA at hand.
    Shared,
    /// A second copy from the files of `--model`, since the first one trains.
    Source,
    /// The model that a fully tuned run has begun from, when that run is evaluated.
    Earlier(Box<Base>),
}

impl Start {
    /// That of this run, or of the run that is evaluated.
    pub fn find(setup: &Setup) -> Result<Self> {
        Self::of(setup)
            .context("cannot load DPO's reference, which is the model that the run started from")
    }

    /// `None` if it shares the weights of the model at hand.
    pub fn own_base<'a>(&'a self, source: &'a Source) -> Option<&'a Base> {
        match &self.base {
            Origin::Shared => None,
            Origin::Source => Some(&source.base),
            Origin::Earlier(base) => Some(base),
        }
    }

    fn of(Setup { source, trains, .. }: &Setup) -> Result<Self> {
        let of_run = &source.settings;
        let (base, adapter) = match trains {
            Trains::Everything => (Origin::Source, None),
            Trains::Adapters => (Origin::Shared, source.adapter.clone()),
            Trains::Nothing => {
                let base = match of_run["model"].as_str() {
                    Some(name) if source.adapter.is_none() => {
                        Origin::Earlier(Base::find(name)?.into())
                    }
                    _ => Origin::Shared,
                };
                (base, of_run["adapter"].as_str().map(PathBuf::from))
            }
        };
        let start = Self { base, adapter, fingerprints: Value::Null };
        let of_base =
            start.own_base(source).map(|base| fingerprint(base.weights(DType::F32, &Device::Cpu)?));
        let of_adapter = start.adapter.as_ref().map(|folder| {
            fingerprint(Weights::open(
                folder.join("adapter_model.safetensors"),
                DType::F32,
                &Device::Cpu,
            )?)
        });
        let fingerprints = json!([of_base.transpose()?, of_adapter.transpose()?]);
        let recorded = of_run.get("reference").filter(|_| *trains == Trains::Nothing);
        ensure!(
            recorded.is_none_or(|own| *own == fingerprints),
            "its weights have changed since the run was trained"
        );
        Ok(Self { fingerprints, ..start })
    }
}

fn fingerprint(weights: Weights) -> Result<u64> {
    Ok(weights.fingerprint_of(&weights.stored_tensors()?.into_keys().collect())?)
}
