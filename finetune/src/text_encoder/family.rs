//! The kinds of encoder, and what each calls its parts.

use candle_core::{Result, bail};
use serde_json::{Value, json};

use crate::keys::Keys;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Bert,
    Roberta,
    XlmRoberta,
    DistilBert,
    MpNet,
}

use Family::*;

/// Each family's `model_type`, how its classes in transformers begin, and the prefix of its keys under a head.
const NAMES: [(Family, &str, &str, &str); 5] = [
    (Bert, "bert", "Bert", "bert"),
    (Roberta, "roberta", "Roberta", "roberta"),
    (XlmRoberta, "xlm-roberta", "XLMRoberta", "roberta"),
    (DistilBert, "distilbert", "DistilBert", "distilbert"),
    (MpNet, "mpnet", "MPNet", "mpnet"),
];

/// The names within a layer.
pub(super) struct LayerNames {
    /// Of the list of layers.
    pub stack: &'static str,
    /// The queries, keys, values and attention's output, and then the two of the feed-forward network.
    pub linears: [&'static str; 6],
    /// After attention, and after the feed-forward network.
    pub norms: [&'static str; 2],
}

impl Family {
    pub fn of(model_type: &Value) -> Result<Self> {
        match NAMES.iter().find(|(_, name, ..)| model_type == name) {
            Some(&(family, ..)) => Ok(family),
            None => {
                let names = NAMES.map(|(_, name, ..)| name).join(", ");
                bail!("model_type is {:.200}, expected one of {names}", model_type.to_string())
            }
        }
    }

    /// Its class in transformers with this ending, such as `Model`.
    pub fn class(self, ending: &str) -> String {
        [NAMES[self as usize].2, ending].concat()
    }

    pub fn prefix(self) -> &'static str {
        NAMES[self as usize].3
    }

    /// The keys of `config`, with transformers' defaults for those that are missing.
    pub(super) fn keys(self, config: &Value) -> Keys {
        let mut keys = Keys::new(config);
        keys.set_defaults(match self {
            Bert => json!({ "pad_token_id": 0 }),
            Roberta | XlmRoberta | MpNet => json!({ "pad_token_id": 1 }),
            DistilBert => json!({
                "pad_token_id": 0, "activation": "gelu", "dropout": 0.1, "attention_dropout": 0.1,
                "seq_classif_dropout": 0.2,
            }),
        });
        keys.set_defaults(json!({
            "hidden_act": "gelu", "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1,
            "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12,
            "initializer_range": 0.02, "relative_attention_num_buckets": 32,
        }));
        keys
    }

    /// What this family's config calls a key of BERT's.
    pub(super) fn key(self, of_bert: &'static str) -> &'static str {
        match (self, of_bert) {
            (DistilBert, "hidden_size") => "dim",
            (DistilBert, "intermediate_size") => "hidden_dim",
            (DistilBert, "num_hidden_layers") => "n_layers",
            (DistilBert, "num_attention_heads") => "n_heads",
            (DistilBert, "hidden_act") => "activation",
            (DistilBert, "hidden_dropout_prob") => "dropout",
            (DistilBert, "attention_probs_dropout_prob") => "attention_dropout",
            (DistilBert, "classifier_dropout") => "seq_classif_dropout",
            (MpNet, "classifier_dropout") => "hidden_dropout_prob",
            _ => of_bert,
        }
    }

    pub(super) fn layer_names(self) -> &'static LayerNames {
        match self {
            Bert | Roberta | XlmRoberta => &LayerNames {
                stack: "encoder.layer",
                linears: [
                    "attention.self.query",
                    "attention.self.key",
                    "attention.self.value",
                    "attention.output.dense",
                    "intermediate.dense",
                    "output.dense",
                ],
                norms: ["attention.output.LayerNorm", "output.LayerNorm"],
            },
            DistilBert => &LayerNames {
                stack: "transformer.layer",
                linears: [
                    "attention.q_lin",
                    "attention.k_lin",
                    "attention.v_lin",
                    "attention.out_lin",
                    "ffn.lin1",
                    "ffn.lin2",
                ],
                norms: ["sa_layer_norm", "output_layer_norm"],
            },
            MpNet => &LayerNames {
                stack: "encoder.layer",
                linears: [
                    "attention.attn.q",
                    "attention.attn.k",
                    "attention.attn.v",
                    "attention.attn.o",
                    "intermediate.dense",
                    "output.dense",
                ],
                norms: ["attention.LayerNorm", "output.LayerNorm"],
            },
        }
    }

    /// The two `Linear` layers of its classifier.
    pub(super) fn head_names(self) -> [&'static str; 2] {
        match self {
            Bert => ["bert.pooler.dense", "classifier"],
            Roberta | XlmRoberta | MpNet => ["classifier.dense", "classifier.out_proj"],
            DistilBert => ["pre_classifier", "classifier"],
        }
    }
}
