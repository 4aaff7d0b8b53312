//! The classifier of tokens of RoBERTa, XLM-RoBERTa and CamemBERT.

use candle::{Result, Tensor};
use candle_nn::pretrained::Architecture;
use candle_nn::{Linear, VarBuilder};

use super::linear;
use crate::mend::methods::*;
use crate::models::xlm_roberta::{Config, XLMRobertaModel};

/// transformers' class of this name, or RoBERTa's if the config says so: a class for each token.
pub struct XLMRobertaForTokenClassification {
    roberta: XLMRobertaModel,
    dropout: f64,
    classifier: Linear,
}

impl XLMRobertaForTokenClassification {
    /// After `Weights::with_labels`, the head is new if the files have none.
    pub fn new(classes: usize, config: &Config, vb: VarBuilder) -> Result<Self> {
        declare("Token", classes, config, &vb);
        Ok(Self {
            roberta: XLMRobertaModel::new(config, vb.pp("roberta"))?,
            dropout: dropout(config),
            classifier: linear(
                config.hidden_size,
                classes,
                config.extras.deviation(),
                vb.pp("classifier"),
            )?,
        })
    }

    /// The logits, `[batch, positions, classes]`. `mask` is 0 for padding.
    pub fn forward(&self, ids: &Tensor, mask: &Tensor, token_types: &Tensor) -> Result<Tensor> {
        let states = self.roberta.forward(ids, mask, token_types, None, None, None)?;
        states.mended_dropout(self.dropout)?.apply(&self.classifier)
    }
}

/// `kind` is `Sequence` or `Token`.
pub(crate) fn declare(kind: &str, classes: usize, config: &Config, vb: &VarBuilder) {
    let model = match config.extras.model_type.as_deref() {
        Some("roberta") => "Roberta",
        Some("camembert") => "Camembert",
        _ => "XLMRoberta",
    };
    let class = Architecture::new(&format!("{model}For{kind}Classification"));
    class.base_prefix("roberta").head(&["classifier"], classes).declare(vb);
}

pub(crate) fn dropout(config: &Config) -> f64 {
    config.extras.classifier_dropout.unwrap_or(config.hidden_dropout_prob.into())
}
