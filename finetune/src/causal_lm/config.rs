//! A model's `config.json`, as the settings of the one decoder.

use std::path::Path;

use candle_core::{Error, Result};
use candle_fused::pretrained::{Weights, read_json};
use candle_fused::{Activation, VarBuilder};
use serde_json::Value;

use super::family::Family::{self, *};
use super::rotary::Rotary;
use crate::keys::{COUNT, Keys, LENGTH, WIDTH, require_float_weights};

/// The `config.json` of a supported language model.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) family: Family,
    /// The model's class in transformers.
    pub(crate) class: &'static str,
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) norm_eps: f64,
    pub(crate) attention: AttentionConfig,
    pub(crate) mlp: MlpConfig,
    pub(crate) layers: Vec<LayerConfig>,
    /// The rotary embeddings. Each layer names one by its place here.
    pub(crate) rotaries: Vec<Rotary>,
    pub(crate) residual_dropout: f32,
    /// The row of the table that gets no gradient from a lookup.
    pub(crate) padding_row: Option<usize>,
    pub(crate) is_tied: bool,
    pub(crate) logit_cap: Option<f64>,
    max_length: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub scale: f64,
    pub cap: Option<f64>,
    pub dropout: f32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpConfig {
    pub width: usize,
    pub activation: Activation,
    pub has_bias: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertsConfig {
    pub count: usize,
    pub per_token: usize,
    pub width: usize,
    /// Whether the weights of a token's experts are scaled to sum to 1.
    pub normalizes: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerConfig {
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    pub rotary: Option<usize>,
    pub experts: Option<ExpertsConfig>,
}

impl Config {
    /// Reads the `config.json` in a model's folder.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join("config.json");
        Self::from_json(&read_json(&path)?)
            .map_err(|error| Error::msg(format!("{}: {error}", path.display())))
    }

    /// Keys that are missing have transformers' defaults. What the model could not follow is an error, and so
    /// are more than 4,096 layers, heads or experts.
    pub fn from_json(json: &Value) -> Result<Self> {
        let (family, class) = Family::of(&json["model_type"])?;
        require_float_weights(json)?;
        let keys = &family.keys(json);
        if keys.get("is_causal") == false {
            return Err(keys.complaint("is_causal", "true"));
        }
        keys.require_off("use_bidirectional_attention")?;
        let (vocab_size, hidden_size) =
            (keys.size("vocab_size", LENGTH)?, keys.size("hidden_size", WIDTH)?);
        let attention = attention(family, keys, hidden_size)?;
        let mut rotaries = vec![Rotary::read(family, keys, "full_attention", attention.head_dim)?];
        if family.is_gemma3() {
            rotaries.push(Rotary::read(family, keys, "sliding_attention", attention.head_dim)?);
        }
        let layers = (0..keys.size("num_hidden_layers", COUNT)?).map(|at| layer(family, keys, at));
        // As in PyTorch, a negative id counts from the end.
        let rows = vocab_size as i64;
        let padding_id = keys.get("pad_token_id").as_i64().filter(|id| (-rows..rows).contains(id));
        Ok(Self {
            family,
            class,
            vocab_size,
            hidden_size,
            norm_eps: keys.positive("rms_norm_eps")?,
            attention,
            mlp: mlp(family, keys)?,
            layers: layers.collect::<Result<_>>()?,
            rotaries,
            residual_dropout: if family == Phi3 { keys.rate("resid_pdrop")? } else { 0.0 },
            padding_row: padding_id.map(|id| id.rem_euclid(rows) as usize),
            is_tied: match family {
                Gemma3WithVision => json["tie_word_embeddings"] != false,
                _ => keys.flag("tie_word_embeddings")?,
            },
            logit_cap: match family {
                Gemma2 | Gemma3 => {
                    keys.optional("final_logit_softcapping", |key| keys.positive(key))?
                }
                _ => None,
            },
            max_length: keys.size("max_position_embeddings", LENGTH)?,
        })
    }

    /// The most tokens that the model takes at once.
    pub fn max_length(&self) -> usize {
        self.max_length
    }

    /// Lowers that limit.
    #[must_use]
    pub fn limited_to(mut self, max_length: usize) -> Self {
        self.max_length = self.max_length.min(max_length);
        self
    }

    /// How many tokens the model knows.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The width of the residual stream.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// Tells `vb` which model it is for. Returns the prefix of the body's keys, and the key of the head.
    pub(crate) fn declare(&self, vb: &VarBuilder) -> [&'static str; 2] {
        let (architecture, body, head) = super::names(self, vb);
        architecture.declare(vb);
        [body, head]
    }

    /// Keeps the routers of experts from being quantized. They are small, and their rounding would send tokens to
    /// other experts.
    pub fn with_float_routers(&self, weights: Weights) -> Result<Weights> {
        let has_experts = self.layers.iter().any(|layer| layer.experts.is_some());
        if has_experts { weights.keep_float(&["gate"]) } else { Ok(weights) }
    }

    /// The `Linear` layers of each block, as targets for LoRA. A model with experts has those of attention alone.
    pub fn linear_layers(&self) -> &'static [&'static str] {
        match self.family {
            Phi3 => &["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
            Mixtral | Qwen3Moe => &["q_proj", "k_proj", "v_proj", "o_proj"],
            _ => &["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        }
    }
}

fn attention(family: Family, keys: &Keys, hidden_size: usize) -> Result<AttentionConfig> {
    let count = |key: &str| keys.size(key, COUNT);
    let heads = count("num_attention_heads")?;
    let kv_heads = keys.optional("num_key_value_heads", count)?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(keys.complaint("num_key_value_heads", "a divisor of num_attention_heads"));
    }
    let head_dim = keys.optional("head_dim", count)?.unwrap_or(hidden_size / heads);
    let has_bias =
        !matches!(family, Mistral | Mixtral | Qwen2 | Phi3) && keys.flag("attention_bias")?;
    let scale_of = match family == Gemma2 || family.is_gemma3() {
        true => keys.positive("query_pre_attn_scalar")?,
        false => head_dim as f64,
    };
    Ok(AttentionConfig {
        heads,
        kv_heads,
        head_dim,
        has_qkv_bias: has_bias || family == Qwen2,
        has_output_bias: has_bias,
        scale: 1.0 / scale_of.sqrt(),
        cap: match family {
            Gemma2 => keys.optional("attn_logit_softcapping", |key| keys.positive(key))?,
            _ => None,
        },
        dropout: keys.rate("attention_dropout")?,
    })
}

fn mlp(family: Family, keys: &Keys) -> Result<MlpConfig> {
    let key =
        if family == Gemma2 || family.is_gemma3() { "hidden_activation" } else { "hidden_act" };
    let activation = match keys.get(key).as_str() {
        // Gemma's first release says `gelu`, and was trained with the tanh form.
        Some("gelu") if family == Gemma => Activation::GeluPytorchTanh,
        _ => keys.activation(key)?,
    };
    Ok(MlpConfig {
        width: keys.size("intermediate_size", WIDTH)?,
        activation,
        has_bias: matches!(family, Llama | SmolLm3) && keys.flag("mlp_bias")?,
    })
}

fn layer(family: Family, keys: &Keys, at: usize) -> Result<LayerConfig> {
    let window = family.window(keys, at)?;
    let has_own_rotary = family.is_gemma3() && window.is_some();
    Ok(LayerConfig {
        window,
        rotary: family.rotates(keys, at)?.then_some(usize::from(has_own_rotary)),
        experts: family.has_experts(keys, at)?.then(|| experts(family, keys)).transpose()?,
    })
}

fn experts(family: Family, keys: &Keys) -> Result<ExpertsConfig> {
    keys.require_off("output_router_logits")?;
    keys.require_off("router_jitter_noise")?;
    let count_key =
        if keys.get("num_local_experts").is_null() { "num_experts" } else { "num_local_experts" };
    let (count, per_token) =
        (keys.size(count_key, COUNT)?, keys.size("num_experts_per_tok", COUNT)?);
    if per_token > count {
        return Err(keys.complaint("num_experts_per_tok", &format!("at most {count_key}")));
    }
    let width_key = if family == Mixtral { "intermediate_size" } else { "moe_intermediate_size" };
    Ok(ExpertsConfig {
        count,
        per_token,
        width: keys.size(width_key, WIDTH)?,
        normalizes: family == Mixtral || keys.flag("norm_topk_prob")?,
    })
}
