//! A model's `config.json`, as the settings of the one encoder.

use std::path::Path;

use candle_core::{Error, Result};
use candle_fused::Activation;
use candle_fused::pretrained::read_json;
use serde_json::Value;

use super::family::Family::{self, *};
use super::relative_bias::BUCKETS;
use crate::footprint::Footprint;
use crate::keys::{COUNT, Keys, LENGTH, WIDTH, require_float_weights};

/// The `config.json` of BERT, RoBERTa, XLM-R, DistilBERT or MPNet.
#[derive(Clone, Debug)]
pub struct Config {
    pub(super) family: Family,
    pub(super) vocab_size: usize,
    pub(super) hidden_size: usize,
    pub(super) mlp_width: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) activation: Activation,
    pub(super) norm_eps: f64,
    pub(super) hidden_dropout: f32,
    pub(super) attention_dropout: f32,
    pub(super) classifier_dropout: f32,
    /// Of the weights of a new head.
    pub(super) deviation: f64,
    /// The row of the table that gets no gradient.
    pub(super) padding_row: Option<usize>,
    pub(super) position_rows: usize,
    /// The row that the positions of RoBERTa and MPNet count on from, and that their padding token takes.
    pub(super) padding_position: Option<usize>,
    pub(super) token_types: Option<usize>,
    /// The rows of MPNet's table of relative positions.
    pub(super) relative_rows: Option<usize>,
    /// What transformers takes if the tokenizer's files name no class.
    pub(super) tokenizer_class: String,
    labels: Option<Vec<String>>,
}

impl Config {
    /// Whether a config names one of the encoder's families.
    pub fn is_of_encoder(json: &Value) -> bool {
        Family::of(&json["model_type"]).is_ok()
    }

    /// Reads the `config.json` in a model's folder.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join("config.json");
        Self::from_json(&read_json(&path)?)
            .map_err(|error| Error::msg(format!("{}: {error}", path.display())))
    }

    /// Keys that are missing have transformers' defaults. What the model could not follow is an error.
    pub fn from_json(json: &Value) -> Result<Self> {
        let family = Family::of(&json["model_type"])?;
        require_float_weights(json)?;
        let keys = &family.keys(json);
        require_plain_encoder(keys)?;
        let size = |key, range| keys.size(family.key(key), range);
        let rate = |key| keys.rate(family.key(key));
        let (hidden_size, heads) =
            (size("hidden_size", WIDTH)?, size("num_attention_heads", COUNT)?);
        if !hidden_size.is_multiple_of(heads) {
            let expected = format!("a divisor of {}", family.key("hidden_size"));
            return Err(keys.complaint(family.key("num_attention_heads"), &expected));
        }
        let vocab_size = size("vocab_size", LENGTH)?;
        let padding_id = || keys.size("pad_token_id", 0..=vocab_size - 1);
        let padding_row = match family {
            Bert | DistilBert => keys.optional("pad_token_id", |_| padding_id())?,
            Roberta | XlmRoberta => Some(padding_id()?),
            MpNet => Some(1),
        };
        let padding_position = padding_row.filter(|_| !matches!(family, Bert | DistilBert));
        let fewest_positions = padding_position.map_or(0, |row| row + 1) + 3;
        let hidden_dropout = rate("hidden_dropout_prob")?;
        let classifier_dropout =
            keys.optional(family.key("classifier_dropout"), |key| keys.rate(key))?;
        let has_types = !matches!(family, DistilBert | MpNet);
        let relative_rows = || size("relative_attention_num_buckets", BUCKETS..=*COUNT.end());
        Ok(Self {
            family,
            vocab_size,
            hidden_size,
            mlp_width: size("intermediate_size", WIDTH)?,
            layers: size("num_hidden_layers", COUNT)?,
            heads,
            activation: keys.activation(family.key("hidden_act"))?,
            norm_eps: if family == DistilBert { 1e-12 } else { keys.positive("layer_norm_eps")? },
            hidden_dropout,
            attention_dropout: rate("attention_probs_dropout_prob")?,
            classifier_dropout: classifier_dropout.unwrap_or(hidden_dropout),
            deviation: keys.positive("initializer_range")?,
            padding_row,
            position_rows: size("max_position_embeddings", fewest_positions..=*LENGTH.end())?,
            padding_position,
            token_types: has_types.then(|| size("type_vocab_size", COUNT)).transpose()?,
            relative_rows: (family == MpNet).then(relative_rows).transpose()?,
            tokenizer_class: keys
                .get("tokenizer_class")
                .as_str()
                .map_or(family.class("Tokenizer"), str::to_owned),
            labels: labels(family, keys)?,
        })
    }

    /// The most tokens that a text can have.
    pub fn max_length(&self) -> usize {
        self.position_rows - self.padding_position.map_or(0, |row| row + 1)
    }

    /// How many tokens the model knows.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The names of the classes, if the model is a classifier that picks one for each text.
    pub fn labels(&self) -> Option<&[String]> {
        self.labels.as_deref()
    }

    /// The `Linear` layers of each block, as targets for LoRA.
    pub fn linear_layers(&self) -> &'static [&'static str] {
        &self.family.layer_names().linears
    }

    /// What its weights and activations add up to.
    pub fn footprint(&self) -> Footprint {
        let (hidden, width, layers) = (self.hidden_size, self.mlp_width, self.layers as f64);
        Footprint {
            matrices: vec![
                ([self.vocab_size, hidden], 1.0),
                ([self.position_rows, hidden], 1.0),
                ([hidden, hidden], 4.0 * layers + 1.0),
                ([width, hidden], layers),
                ([hidden, width], layers),
            ],
            values_per_rank: layers * (10 * hidden + 2 * width) as f64,
            // The inputs of the norms stay in f32 beside bf16, so they count twice.
            saved_by_layers: vec![(10 * hidden + 2 * width) as f64; self.layers],
            copies_of_logits: 0.0,
            vocab_size: self.vocab_size,
            hidden_size: hidden,
        }
    }
}

fn require_plain_encoder(keys: &Keys) -> Result<()> {
    keys.require_off("is_decoder")?;
    keys.require_off("add_cross_attention")?;
    let positions = keys.get("position_embedding_type");
    if !positions.is_null() && positions != "absolute" {
        return Err(keys.complaint("position_embedding_type", "absolute"));
    }
    match keys.get("pruned_heads").as_object().is_some_and(|heads| !heads.is_empty()) {
        true => Err(keys.complaint("pruned_heads", "none")),
        false => Ok(()),
    }
}

fn labels(family: Family, keys: &Keys) -> Result<Option<Vec<String>>> {
    let problem = keys.get("problem_type");
    let picks_one = problem.is_null() || problem == "single_label_classification";
    if keys.get("architectures")[0] != family.class("ForSequenceClassification") || !picks_one {
        return Ok(None);
    }
    let Some(by_id) = keys.get("id2label").as_object() else {
        let count = keys.optional("num_labels", |key| keys.size(key, WIDTH))?.unwrap_or(2);
        return Ok((count > 1).then(|| (0..count).map(|id| format!("LABEL_{id}")).collect()));
    };
    let name = |id: usize| match by_id.get(&id.to_string()) {
        Some(Value::String(name)) => Ok(name.clone()),
        Some(other) => Ok(other.to_string()),
        None => Err(keys.complaint("id2label", "a name for each id from 0 on")),
    };
    (by_id.len() > 1).then(|| (0..by_id.len()).map(name).collect()).transpose()
}
