//! Reads a `config.json` of any age as transformers does. A key that changes the model's results is
//! followed or refused.
//!
//! Each `Config` of stock is deserialized through the `TryFrom` below, which first puts the keys in order.

mod changes;
mod decoders;
mod encoders;
mod keys;
mod multimodal;
mod rope;

use candle::bail;
use candle_nn::pretrained::RopeScaling;
use candle_nn::{Activation, Embedding};
pub(crate) use changes::{declare, declare_clip, declare_llama};
pub(crate) use keys::{Keys, Outcome};
pub(crate) use multimodal::images;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::models::*;

/// What a `config.json` says and upstream's `Config` has no field for. Deserializing fills it in. A struct
/// literal takes `extras: Default::default()`, which is what upstream assumes.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Extras {
    pub(crate) model_type: Option<String>,
    pub(crate) rope: RopeScaling,
    pub(crate) head_dim: Option<usize>,
    pub(crate) hidden_act: Option<Activation>,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) encoder_ffn_dim: Option<usize>,
    pub(crate) decoder_ffn_dim: Option<usize>,
    pub(crate) sliding_window: Option<usize>,
    pub(crate) attention_dropout: f64,
    pub(crate) resid_pdrop: f64,
    pub(crate) classifier_dropout: Option<f64>,
    pub(crate) tie_word_embeddings: Option<bool>,
    pub(crate) padding_row: Option<usize>,
    pub(crate) initializer_range: Option<f64>,
    pub(crate) initializer_cutoff_factor: Option<f64>,
    /// A key that only changes the training, and that the model cannot follow.
    pub(crate) untrainable: Option<String>,
}

impl Extras {
    /// The row for padding gets no gradient from a lookup.
    pub(crate) fn padded(&self, table: Embedding) -> Embedding {
        match self.padding_row {
            Some(row) => table.with_padding_idx(row),
            None => table,
        }
    }

    /// The deviation of a new head's weights.
    pub(crate) fn deviation(&self) -> f64 {
        self.initializer_range.unwrap_or(0.02)
    }

    /// `first_layer`, unless it is about to train in a way that the config does not describe.
    pub(crate) fn guard<T>(&self, first_layer: T) -> candle::Result<T> {
        match &self.untrainable {
            Some(complaint) if crate::mend::is_training() => bail!("cannot train: {complaint}"),
            _ => Ok(first_layer),
        }
    }
}

/// `Fields` is a copy of the struct that the build adds to its module.
macro_rules! configs {
    ($($($module:ident)::+ [$config:ident] $model_types:expr => $put_in_order:expr;)+) => {$(
        impl TryFrom<Value> for $($module)::+::$config {
            type Error = String;

            fn try_from(json: Value) -> Outcome<Self> {
                let mut keys = Keys::new(json, &$model_types)?;
                $put_in_order(&mut keys)?;
                keys.read(|keys| $($module)::+::Fields::deserialize(keys))
            }
        }
    )+};
}

configs! {
    llama[LlamaConfig] ["llama"] => decoders::llama;
    qwen2[Config] ["qwen2"] => decoders::qwen2;
    qwen3[Config] ["qwen3"] => decoders::qwen3;
    mistral[Config] ["mistral"] => decoders::mistral;
    mixtral[Config] ["mixtral"] => decoders::mixtral;
    gemma[Config] ["gemma"] => decoders::gemma;
    gemma3[Config] ["gemma3_text"] => decoders::gemma3;
    phi3[Config] ["phi3"] => decoders::phi3;
    gemma2[Config] ["gemma2"] => decoders::gemma2;
    helium[Config] ["helium"] => decoders::helium;
    olmo[Config] ["olmo"] => decoders::olmo;
    olmo2[Config] ["olmo2"] => decoders::olmo2;
    phi[Config] ["phi"] => decoders::phi;
    qwen2_moe[Config] ["qwen2_moe"] => decoders::qwen2_moe;
    qwen3_moe[Config] ["qwen3_moe"] => decoders::qwen3_moe;
    smol::smollm3[Config] ["smollm3"] => decoders::smollm3;
    stable_lm[Config] ["stablelm"] => decoders::stable_lm;
    starcoder2[Config] ["starcoder2"] => decoders::starcoder2;
    bert[Config] ["bert", "electra"] => encoders::bert;
    distilbert[Config] ["distilbert"] => encoders::distilbert;
    modernbert[Config] ["modernbert"] => encoders::modernbert;
    xlm_roberta[Config] ["xlm-roberta", "roberta", "camembert"] => encoders::xlm_roberta;
    debertav2[Config] ["deberta-v2"] => encoders::debertav2;
    t5[Config] ["t5", "mt5"] => encoders::t5;
    whisper[Config] ["whisper"] => multimodal::whisper;
    vit[Config] ["vit", "deit"] => multimodal::vit;
    siglip[Config] ["siglip"] => multimodal::siglip;
}
