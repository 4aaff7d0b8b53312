//! One vector for each text.

use std::path::Path;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fused::pretrained::{Architecture, Weights};
use candle_fused::{Linear, VarBuilder, ops};

use super::pooling::Pooling;
use super::sentence_files::{Step, name_tokenizer, write_mean_pooling};
use super::{Config, SentenceConfig, TextEncoder, Texts};
use crate::precision::wide;

/// A model of sentence-transformers: the encoder, its pooling, and the modules after that. A `Dense` module does
/// not train.
pub struct Embedder {
    encoder: TextEncoder,
    poolings: Vec<Pooling>,
    steps: Vec<Box<dyn Module + Send + Sync>>,
}

impl Embedder {
    /// Builds the model from weights under transformers' names.
    pub fn new(config: &Config, sentences: &SentenceConfig, vb: VarBuilder) -> Result<Self> {
        Architecture::new(&config.family.class("Model")).declare(&vb);
        let mut steps: Vec<Box<dyn Module + Send + Sync>> = Vec::new();
        for step in &sentences.steps {
            match step {
                Step::Normalize => steps.push(Box::new(|x: &Tensor| ops::normalize(x, 1))),
                Step::Dense { folder, has_tanh } => {
                    steps.push(Box::new(frozen_linear(folder, wide(vb.dtype()), vb.device())?));
                    steps.extend(has_tanh.then(|| Box::new(ops::tanh) as _));
                }
            }
        }
        Ok(Self {
            encoder: TextEncoder::new(config, vb)?,
            poolings: sentences.poolings.clone(),
            steps,
        })
    }

    /// `[texts, features]`, in f32 or f64.
    pub fn embed(&self, texts: &Texts, checkpoint_layers: bool) -> Result<Tensor> {
        let widened = |x: Tensor| ops::to_dtype(&x, wide(x.dtype()));
        let pooled = if self.poolings == [Pooling::First] {
            widened(self.encoder.first_states(texts, checkpoint_layers)?)?
        } else {
            let states = widened(self.encoder.hidden_states(texts, checkpoint_layers)?)?;
            let parts = self.poolings.iter().map(|pooling| pooling.apply(&states, texts));
            Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 1)?
        };
        self.steps.iter().try_fold(pooled, |x, step| step.forward(&x))
    }

    /// Adds what sentence-transformers needs to a saved model or adapter, unless it has brought that from its source.
    pub fn complete_folder(&self, folder: &Path) -> anyhow::Result<()> {
        let config = &self.encoder.config;
        if !SentenceConfig::is_in(folder) {
            write_mean_pooling(config.hidden_size, folder)?;
        }
        name_tokenizer(&config.tokenizer_class, folder)
    }

    /// Where the weights are.
    pub fn device(&self) -> &Device {
        self.encoder.device()
    }
}

fn frozen_linear(folder: &Path, dtype: DType, device: &Device) -> Result<Linear> {
    let vb = Weights::open(folder, dtype, device)?.freeze(&["*"])?.var_builder().pp("linear");
    let bias = vb.contains_tensor("bias").then(|| vb.get_unchecked("bias"));
    Ok(Linear::new(vb.get_unchecked("weight")?, bias.transpose()?))
}
