//! DistilBERT's classifiers.

use candle::{Result, Tensor};
use candle_nn::pretrained::Architecture;
use candle_nn::{Activation, Linear, VarBuilder};

use super::{first_token, linear};
use crate::mend::methods::*;
use crate::models::distilbert::{Config, DistilBertModel};

/// transformers' class of this name: a class for each text, from its first token.
pub struct DistilBertForSequenceClassification {
    body: Body,
    pre_classifier: Linear,
    dropout: f64,
}

/// transformers' class of this name: a class for each token.
pub struct DistilBertForTokenClassification {
    body: Body,
    dropout: f64,
}

struct Body {
    distilbert: DistilBertModel,
    classifier: Linear,
}

impl Body {
    fn load(class: &str, vb: &VarBuilder, config: &Config, classes: usize) -> Result<Self> {
        let class = Architecture::new(class).base_prefix("distilbert");
        class.head(&["pre_classifier", "classifier"], classes).declare(vb);
        Ok(Self {
            distilbert: DistilBertModel::load(vb.pp("distilbert"), config)?,
            classifier: linear(
                config.dim,
                classes,
                config.extras.deviation(),
                vb.pp("classifier"),
            )?,
        })
    }

    /// `DistilBertModel` wants a mask that is set where a key is hidden.
    fn states(&self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        self.distilbert.forward(ids, &crate::options::visible_keys(mask)?.eq(0u8)?)
    }
}

impl DistilBertForSequenceClassification {
    /// After `Weights::with_labels`, the head is new if the files have none.
    pub fn load(vb: VarBuilder, config: &Config, classes: usize) -> Result<Self> {
        Ok(Self {
            body: Body::load("DistilBertForSequenceClassification", &vb, config, classes)?,
            pre_classifier: linear(
                config.dim,
                config.dim,
                config.extras.deviation(),
                vb.pp("pre_classifier"),
            )?,
            dropout: config.extras.classifier_dropout.unwrap_or(0.2),
        })
    }

    /// The logits, `[batch, classes]`. `mask` is the tokenizer's: `[batch, positions]`, and 0 for padding.
    pub fn forward(&self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let pooled = first_token(&self.body.states(ids, mask)?)?.apply(&self.pre_classifier)?;
        pooled
            .mended_activate(&Activation::Relu)?
            .mended_dropout(self.dropout)?
            .apply(&self.body.classifier)
    }
}

impl DistilBertForTokenClassification {
    /// After `Weights::with_labels`, the head is new if the files have none.
    pub fn load(vb: VarBuilder, config: &Config, classes: usize) -> Result<Self> {
        let body = Body::load("DistilBertForTokenClassification", &vb, config, classes)?;
        Ok(Self { body, dropout: config.dropout.unwrap_or(0.1) })
    }

    /// The logits, `[batch, positions, classes]`. `mask` is the tokenizer's: `[batch, positions]`, and 0 for padding.
    pub fn forward(&self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        self.body.states(ids, mask)?.mended_dropout(self.dropout)?.apply(&self.body.classifier)
    }
}
