//! A language model of four layers, for the tests of weights and adapters.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Module, Result, Tensor};
use candle_fused::loss::CrossEntropy;
use candle_fused::pretrained::{Lora, LoraConfig, tied_weight};
use candle_fused::{
    AdamW, BatchNorm, Embedding, Linear, ModuleT, Optimizer, VarBuilder, VarMap, batch_norm,
    embedding, linear,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::pretrained::{folder_of, open};
use crate::support::{filled, random, values};
use crate::table::device;

pub const TABLE: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

pub fn tensors(dtype: DType) -> HashMap<String, Tensor> {
    HashMap::from([
        (TABLE.into(), random(1, &[7, 4], dtype)),
        ("model.up.weight".into(), random(2, &[4, 4], dtype)),
        ("model.up.bias".into(), random(3, &[4], dtype)),
        ("model.norm.weight".into(), filled(1.0, 4, dtype)),
        ("model.norm.bias".into(), random(4, &[4], dtype)),
        ("model.norm.running_mean".into(), random(5, &[4], dtype)),
        ("model.norm.running_var".into(), filled(1.5, 4, dtype)),
    ])
}

/// A folder whose config ties the head. The files may have another all the same. It also seeds the adapters.
pub fn folder(has_own_head: bool) -> anyhow::Result<TempDir> {
    candle_fused::manual_seed(0);
    let mut tensors = tensors(DType::F32);
    tensors.extend(has_own_head.then(|| (HEAD.into(), random(6, &[7, 4], DType::F32))));
    let folder = folder_of(&tensors)?;
    let config = r#"{"model_type": "tiny", "tie_word_embeddings": true}"#;
    std::fs::write(folder.path().join("config.json"), config)?;
    Ok(folder)
}

pub fn json_in(folder: impl AsRef<Path>, name: &str) -> Value {
    candle_fused::pretrained::read_json(folder.as_ref().join(name)).unwrap()
}

pub struct TinyLm {
    table: Embedding,
    up: Linear,
    norm: BatchNorm,
    pub head: Linear,
}

impl TinyLm {
    pub fn new(vb: &VarBuilder) -> Result<Self> {
        let table = embedding(7, 4, vb.pp("model.embed_tokens"))?;
        Ok(Self {
            up: linear(4, 4, vb.pp("model.up"))?,
            norm: batch_norm(4, 1e-5, vb.pp("model.norm"))?,
            head: Linear::new(tied_weight(table.embeddings(), vb, HEAD)?, None),
            table,
        })
    }

    pub fn adapted(base: VarBuilder<'static>, config: LoraConfig) -> Result<(Lora<'static>, Self)> {
        let lora = Lora::new(base, config)?;
        let model = Self::new(&lora.var_builder())?;
        Ok((lora, model))
    }

    pub fn hidden(&self, updates_statistics: bool) -> Result<Tensor> {
        let ids = Tensor::new(&[0u32, 5, 2, 6, 5, 3], &device())?;
        self.norm.forward_t(&ids.apply(&self.table)?.apply(&self.up)?.tanh()?, updates_statistics)
    }

    pub fn logits(&self) -> Result<Vec<f64>> {
        Ok(values(&self.head.forward(&self.hidden(false)?)?))
    }

    pub fn loss(&self, updates_statistics: bool) -> Result<Tensor> {
        let targets = Tensor::new(&[5u32, 2, 6, 5, 3, 1], &device())?;
        let hidden = self.hidden(updates_statistics)?;
        CrossEntropy::new().forward_linear(&hidden, self.head.weight(), None, &targets)
    }

    pub fn train(&self, vars: &VarMap, updates_statistics: bool) -> Result<()> {
        let mut optimizer = AdamW::new_lr(vars.all_vars(), 0.05)?;
        (0..2).try_for_each(|_| optimizer.backward_step(&self.loss(updates_statistics)?))
    }
}

/// A logit near zero has the roundings of the large terms that it is the sum of.
#[track_caller]
pub fn assert_same_logits(found: &[f64], expected: &[f64]) {
    let largest = expected.iter().fold(0.0, |largest, logit| logit.abs().max(largest));
    approx::assert_abs_diff_eq!(found, expected, epsilon = 1e-5 * largest);
}

pub fn saved_logits(model: impl AsRef<Path>) -> Result<Vec<f64>> {
    TinyLm::new(&open(model)?.var_builder())?.logits()
}

pub fn adapted_logits(model: impl AsRef<Path>, adapter: impl AsRef<Path>) -> Result<Vec<f64>> {
    TinyLm::new(&Lora::load(open(model)?.var_builder(), adapter)?.var_builder())?.logits()
}
