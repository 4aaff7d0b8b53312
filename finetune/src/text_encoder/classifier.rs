//! A class for each text, from the hidden state of its first token.

use candle_core::{Device, Result, Tensor};
use candle_fused::pretrained::{Architecture, Weights};
use candle_fused::{Activation, Init, Linear, VarBuilder, init, ops, seeded};

use super::family::Family;
use super::layer::dropout;
use super::{Config, TextEncoder, Texts};
use crate::precision::wide;

/// transformers' `BertForSequenceClassification`, or that of the model's family.
pub struct Classifier {
    encoder: TextEncoder,
    dense: Linear,
    output: Linear,
}

impl Classifier {
    /// Prepares pretrained weights for these classes. Unless they are the model's own, its head starts anew.
    pub fn weights_for(config: &Config, labels: &[String], weights: Weights) -> Result<Weights> {
        let [_, output] = config.family.head_names();
        let weights = weights.with_labels(labels);
        if config.labels() == Some(labels) { Ok(weights) } else { weights.initialize(&[output]) }
    }

    /// Builds the model for so many classes.
    pub fn new(config: &Config, classes: usize, vb: VarBuilder) -> Result<Self> {
        let (family, hidden) = (config.family, config.hidden_size);
        let modules: &[&str] = match family {
            Family::Bert => &["bert.pooler", "classifier"],
            _ => &["pre_classifier", "classifier"],
        };
        Architecture::new(&family.class("ForSequenceClassification"))
            .base_prefix(family.prefix())
            .head(modules, classes)
            .declare(&vb);
        let layer = |name: &str, outputs: usize| -> Result<Linear> {
            let (vb, start) =
                (seeded(vb.pp(name)), Init::Randn { mean: 0.0, stdev: config.deviation });
            let weight = vb.get_with_hints((outputs, hidden), "weight", start)?;
            Ok(Linear::new(weight, Some(vb.get_with_hints(outputs, "bias", init::ZERO)?)))
        };
        let [dense, output] = family.head_names();
        Ok(Self {
            encoder: TextEncoder::at(config, vb.pp(family.prefix()))?,
            dense: layer(dense, hidden)?,
            output: layer(output, classes)?,
        })
    }

    /// `[texts, classes]`, in f32 or f64.
    pub fn logits(&self, texts: &Texts, checkpoint_layers: bool) -> Result<Tensor> {
        let Config { family, classifier_dropout, .. } = self.encoder.config;
        let first = self.encoder.first_states(texts, checkpoint_layers)?;
        let first = ops::to_dtype(&first, self.dense.weight().dtype())?;
        let inner = match family {
            Family::Bert => ops::tanh(&first.apply(&self.dense)?)?,
            Family::DistilBert => ops::activate(&first.apply(&self.dense)?, Activation::Relu)?,
            _ => ops::tanh(&dropout(&first, classifier_dropout)?.apply(&self.dense)?)?,
        };
        let logits = dropout(&inner, classifier_dropout)?.apply(&self.output)?;
        ops::to_dtype(&logits, wide(logits.dtype()))
    }

    /// Where the weights are.
    pub fn device(&self) -> &Device {
        self.encoder.device()
    }
}
