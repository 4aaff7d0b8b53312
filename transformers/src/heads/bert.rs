//! BERT's classifiers.

use candle::{Result, Tensor, bail};
use candle_nn::pretrained::Architecture;
use candle_nn::{Linear, VarBuilder};

use super::{first_token, linear};
use crate::mend::methods::*;
use crate::models::bert::{BertModel, Config};

/// transformers' class of this name: a class for each text, from its first token.
pub struct BertForSequenceClassification {
    body: Body,
    pooler: Linear,
}

/// transformers' class of this name: a class for each token.
pub struct BertForTokenClassification(Body);

struct Body {
    bert: BertModel,
    dropout: f64,
    classifier: Linear,
}

impl Body {
    fn load(class: &str, vb: &VarBuilder, config: &Config, classes: usize) -> Result<Self> {
        if let Some(other) = config.model_type.as_ref().filter(|kind| *kind != "bert") {
            bail!("model_type is {other:?}, expected bert for {class}")
        }
        Architecture::new(class)
            .base_prefix("bert")
            .head(&["bert.pooler", "classifier"], classes)
            .declare(vb);
        Ok(Self {
            bert: BertModel::load(vb.pp("bert"), config)?,
            dropout: config.classifier_dropout.unwrap_or(config.hidden_dropout_prob),
            classifier: linear(
                config.hidden_size,
                classes,
                config.initializer_range,
                vb.pp("classifier"),
            )?,
        })
    }

    fn classify(&self, states: &Tensor) -> Result<Tensor> {
        states.mended_dropout(self.dropout)?.apply(&self.classifier)
    }
}

impl BertForSequenceClassification {
    /// After `Weights::with_labels`, the head is new if the files have none.
    pub fn load(vb: VarBuilder, config: &Config, classes: usize) -> Result<Self> {
        let (body, width) = (
            Body::load("BertForSequenceClassification", &vb, config, classes)?,
            config.hidden_size,
        );
        Ok(Self {
            body,
            pooler: linear(width, width, config.initializer_range, vb.pp("bert.pooler.dense"))?,
        })
    }

    /// The logits, `[batch, classes]`. The arguments are `BertModel`'s.
    pub fn forward(
        &self,
        ids: &Tensor,
        token_types: &Tensor,
        mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        let states = self.body.bert.forward(ids, token_types, mask)?;
        self.body.classify(&first_token(&states)?.apply(&self.pooler)?.tanh()?)
    }
}

impl BertForTokenClassification {
    /// After `Weights::with_labels`, the head is new if the files have none.
    pub fn load(vb: VarBuilder, config: &Config, classes: usize) -> Result<Self> {
        Body::load("BertForTokenClassification", &vb, config, classes).map(Self)
    }

    /// The logits, `[batch, positions, classes]`. The arguments are `BertModel`'s.
    pub fn forward(
        &self,
        ids: &Tensor,
        token_types: &Tensor,
        mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        self.0.classify(&self.0.bert.forward(ids, token_types, mask)?)
    }
}
