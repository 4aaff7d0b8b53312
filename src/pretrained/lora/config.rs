//! The settings of a LoRA.

use std::collections::BTreeSet;

use candle_core::Result;

use crate::base::require;
use crate::ops::adapter::CHECK;
use crate::ops::dropout::Mask;
use crate::pretrained::names;

/// Which layers get an adapter, and of what kind. A layer is picked by the last dotted parts of its
/// name, as in PEFT: `q_proj` or `self_attn.q_proj`.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct LoraConfig {
    pub(super) targets: Vec<String>,
    pub(super) whole: Vec<String>,
    /// Layers, each with the rows of it that train.
    pub(super) tokens: Vec<(String, Vec<u32>)>,
    pub(super) rank: usize,
    pub(super) alpha: f64,
    pub(super) dropout: f32,
    /// Whether alpha is divided by the root of the rank, as PEFT's `use_rslora` asks.
    pub(super) is_rank_stabilized: bool,
    /// Whether a tied head follows the changes of its table, as PEFT's `ensure_weight_tying` asks.
    pub(super) keeps_ties: bool,
    /// Whether it was read from a file that has no copy of a head that follows its table.
    pub(super) is_of_version_1: bool,
    /// Whether it was read from a file whose keys lack the prefix of the base's.
    pub(super) has_bare_keys: bool,
    /// The base model's name, and PEFT's name for its task.
    pub(super) base: Option<[String; 2]>,
}

impl LoraConfig {
    /// Adapters for these `Linear` layers, with PEFT's defaults: rank 8, alpha 8 and no dropout.
    pub fn new(targets: &[impl AsRef<str>]) -> Self {
        Self {
            targets: names::owned(targets),
            whole: Vec::new(),
            tokens: Vec::new(),
            rank: 8,
            alpha: 8.0,
            dropout: 0.0,
            is_rank_stabilized: false,
            keeps_ties: true,
            is_of_version_1: false,
            has_bare_keys: false,
            base: None,
        }
    }

    /// Sets the rank of each update.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    /// An update is multiplied by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Drops this share of an adapter's input, inside [`training`](crate::training).
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// Layers, such as a new head, that train in full and are saved with the adapters. A head that is tied
    /// to one of them stays tied, also in PEFT. New layers are among them without being named.
    pub fn modules_to_save(self, modules: &[impl AsRef<str>]) -> Self {
        Self { whole: names::owned(modules), ..self }
    }

    /// Trains these rows of a table or a head in full, such as those of new tokens. A head that is tied to
    /// the table shares them. It is PEFT's `trainable_token_indices`, and may be called for several layers.
    pub fn trainable_tokens(mut self, layer: &str, ids: &[u32]) -> Self {
        self.tokens.retain(|(other, _)| other != layer);
        self.tokens.push((layer.to_owned(), ids.to_vec()));
        self
    }

    /// Names the base model and PEFT's `task_type`, such as `CAUSAL_LM`, in the saved config. With those,
    /// transformers loads the adapter's folder like a model's. A model without a head needs `FEATURE_EXTRACTION`.
    /// PEFT's format has no labels, so a classifier needs `num_labels` or `id2label` when it is loaded there.
    pub fn for_model(self, name_or_path: &str, task_type: &str) -> Self {
        Self { base: Some([name_or_path, task_type].map(str::to_owned)), ..self }
    }

    pub(super) fn require_valid(&self) -> Result<()> {
        require!(
            CHECK,
            !self.targets.is_empty(),
            "there are no targets, expected the name of at least one layer"
        );
        require!(CHECK, self.rank > 0, "rank is 0, expected 1 or more");
        CHECK.finite("alpha", self.alpha)?;
        Mask::require_share(CHECK, "dropout", self.dropout)?;
        for (layer, ids) in &self.tokens {
            let distinct: BTreeSet<_> = ids.iter().collect();
            require!(
                CHECK,
                !ids.is_empty() && distinct.len() == ids.len(),
                "{layer} has {} trainable tokens of which {} are distinct, expected at least one, and no duplicates",
                ids.len(),
                distinct.len()
            );
        }
        Ok(())
    }

    /// Whether PEFT trains the model's classifier in full, and wants it in the adapter.
    pub(super) fn is_for_classes(&self) -> bool {
        self.base.as_ref().is_some_and(|[_, task]| task == "SEQ_CLS" || task == "TOKEN_CLS")
    }

    pub(super) fn scale(&self) -> f64 {
        let rank = self.rank as f64;
        self.alpha / if self.is_rank_stabilized { rank.sqrt() } else { rank }
    }
}
