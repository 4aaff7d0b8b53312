//! ModernBERT's classifier of tokens, and the first values of its heads.

use candle::{Result, Tensor};
use candle_nn::pretrained::Architecture;
use candle_nn::{Linear, VarBuilder};

use super::{linear, normal};
use crate::mend::methods::*;
use crate::models::modernbert::{ClassifierConfig, Config, ModernBert, ModernBertHead};

/// transformers' class of this name: a class for each token.
pub struct ModernBertForTokenClassification {
    model: ModernBert,
    head: ModernBertHead,
    dropout: f64,
    classifier: Linear,
}

impl ModernBertForTokenClassification {
    /// The config has the classes, which [`Config::with_labels`] sets. After `Weights::with_labels`, the head
    /// is new if the files have none.
    pub fn load(vb: VarBuilder, config: &Config) -> Result<Self> {
        declare("Token", config, &vb);
        Ok(Self {
            model: ModernBert::load(vb.clone(), config)?,
            head: ModernBertHead::load(vb.pp("head"), config)?,
            dropout: config.classifier_dropout,
            classifier: classifier(config, vb.pp("classifier"))?,
        })
    }

    /// The logits, `[batch, positions, classes]`. The arguments are `ModernBert`'s.
    pub fn forward(&self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let states = self.model.forward(ids, mask)?.apply(&self.head)?;
        states.mended_dropout(self.dropout)?.apply(&self.classifier)
    }
}

impl Config {
    /// Gives both of the classifiers these classes.
    #[must_use]
    pub fn with_labels(mut self, labels: &[impl AsRef<str>]) -> Self {
        let pairs = || {
            (0..)
                .zip(labels)
                .map(|(id, label): (u32, _)| (id.to_string(), label.as_ref().to_owned()))
        };
        self.classifier_config = Some(ClassifierConfig {
            id2label: pairs().collect(),
            label2id: pairs().map(|(id, label)| (label, id)).collect(),
            classifier_pooling: self
                .classifier_config
                .map(|old| old.classifier_pooling)
                .unwrap_or_default(),
        });
        self
    }

    fn classes(&self) -> usize {
        self.classifier_config.as_ref().map_or(2, |classifier| classifier.id2label.len())
    }
}

/// `kind` is `Sequence` or `Token`.
pub(crate) fn declare(kind: &str, config: &Config, vb: &VarBuilder) {
    let class =
        Architecture::new(&format!("ModernBertFor{kind}Classification")).base_prefix("model");
    let cutoff = config.extras.initializer_cutoff_factor.unwrap_or(2.0);
    class.head(&["head", "classifier"], config.classes()).normal_cut_off_at(cutoff).declare(vb);
}

pub(crate) fn dense(config: &Config, vb: VarBuilder) -> Result<Linear> {
    let deviation = config.extras.deviation() / (2.0 * config.num_hidden_layers as f64).sqrt();
    let shape = (config.hidden_size, config.hidden_size);
    Ok(Linear::new(
        candle_nn::seeded(vb.clone()).get_with_hints(shape, "weight", normal(deviation))?,
        None,
    ))
}

pub(crate) fn classifier(config: &Config, vb: VarBuilder) -> Result<Linear> {
    linear(config.hidden_size, config.classes(), (config.hidden_size as f64).powf(-0.5), vb)
}
