//! The kinds of decoder, and what transformers assumes where their configs are silent.

use candle_core::{Result, bail};
use serde_json::{Value, json};

use crate::keys::{COUNT, Keys};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Mixtral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma,
    Gemma2,
    Gemma3,
    /// Gemma 3's larger sizes, which also see images. This is their text model.
    Gemma3WithVision,
    Olmo2,
    Phi3,
    SmolLm3,
}

use Family::*;

/// Each family's `model_type`, and its class in transformers.
const NAMES: [(Family, &str, &str); 13] = [
    (Llama, "llama", "LlamaForCausalLM"),
    (Mistral, "mistral", "MistralForCausalLM"),
    (Mixtral, "mixtral", "MixtralForCausalLM"),
    (Qwen2, "qwen2", "Qwen2ForCausalLM"),
    (Qwen3, "qwen3", "Qwen3ForCausalLM"),
    (Qwen3Moe, "qwen3_moe", "Qwen3MoeForCausalLM"),
    (Gemma, "gemma", "GemmaForCausalLM"),
    (Gemma2, "gemma2", "Gemma2ForCausalLM"),
    (Gemma3, "gemma3_text", "Gemma3ForCausalLM"),
    (Gemma3WithVision, "gemma3", "Gemma3ForConditionalGeneration"),
    (Olmo2, "olmo2", "Olmo2ForCausalLM"),
    (Phi3, "phi3", "Phi3ForCausalLM"),
    (SmolLm3, "smollm3", "SmolLM3ForCausalLM"),
];

impl Family {
    /// The family of a `model_type`, and its class.
    pub fn of(model_type: &Value) -> Result<(Self, &'static str)> {
        match NAMES.iter().find(|(_, name, _)| model_type == name) {
            Some(&(family, _, class)) => Ok((family, class)),
            None => {
                let names = NAMES.map(|(_, name, _)| name).join(", ");
                bail!("model_type is {:.200}, expected one of {names}", model_type.to_string())
            }
        }
    }

    pub fn model_type(self) -> &'static str {
        NAMES.iter().find(|(family, ..)| *family == self).map_or("", |(_, name, _)| name)
    }

    pub fn is_gemma(self) -> bool {
        matches!(self, Gemma | Gemma2) || self.is_gemma3()
    }

    pub fn is_gemma3(self) -> bool {
        matches!(self, Gemma3 | Gemma3WithVision)
    }

    /// The decoder's keys in `config`, with the defaults of those that are missing.
    pub(super) fn keys(self, config: &Value) -> Keys {
        let mut keys =
            Keys::new(if self == Gemma3WithVision { &config["text_config"] } else { config });
        keys.set_defaults(self.own_defaults());
        if self.is_gemma() {
            keys.set_defaults(json!({
                "hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256,
                "tie_word_embeddings": true, "pad_token_id": 0, "max_position_embeddings": 8192,
                "query_pre_attn_scalar": 256, "sliding_window": 4096,
            }));
        }
        keys.set_defaults(json!({
            "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 32768,
        }));
        keys
    }

    fn own_defaults(self) -> Value {
        match self {
            Llama => json!({ "max_position_embeddings": 2048 }),
            Mistral => json!({
                "num_attention_heads": 32, "num_key_value_heads": 8, "sliding_window": 4096,
                "max_position_embeddings": 131072,
            }),
            Mixtral => json!({
                "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                "num_experts_per_tok": 2, "num_local_experts": 8, "max_position_embeddings": 131072,
            }),
            Qwen2 => json!({ "sliding_window": 4096, "max_window_layers": 28 }),
            Qwen3 => json!({ "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128 }),
            Qwen3Moe => json!({
                "num_key_value_heads": 4, "sliding_window": 4096, "decoder_sparse_step": 1,
                "moe_intermediate_size": 768, "num_experts_per_tok": 8, "num_experts": 128,
            }),
            Gemma => json!({}),
            Gemma2 => json!({
                "num_key_value_heads": 4, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0,
            }),
            // The published configs leave out even some of the main sizes.
            Gemma3 | Gemma3WithVision => json!({
                "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "rope_theta": 1e6,
                "rope_local_base_freq": 1e4, "sliding_window_pattern": 6, "max_position_embeddings": 131072,
            }),
            Olmo2 => {
                json!({ "rms_norm_eps": 1e-5, "pad_token_id": 1, "max_position_embeddings": 2048 })
            }
            Phi3 => json!({
                "rms_norm_eps": 1e-5, "pad_token_id": 32000, "max_position_embeddings": 4096,
                "original_max_position_embeddings": 4096,
            }),
            SmolLm3 => json!({
                "num_key_value_heads": 4, "tie_word_embeddings": true, "rope_theta": 2e6, "pad_token_id": 128004,
                "no_rope_layer_interval": 4,
            }),
        }
    }

    /// Whether a layer's queries and keys get the rotary embedding.
    pub(super) fn rotates(self, keys: &Keys, layer: usize) -> Result<bool> {
        if self != SmolLm3 {
            return Ok(true);
        }
        Ok(match keys.of_layer("no_rope_layers", layer)? {
            Some(flag) => flag != 0 && flag != false,
            None => !(layer + 1).is_multiple_of(keys.size("no_rope_layer_interval", COUNT)?),
        })
    }

    /// How many keys a query of this layer sees, if not all.
    pub(super) fn window(self, keys: &Keys, layer: usize) -> Result<Option<usize>> {
        let is_enabled = match self {
            Llama | Gemma | Olmo2 => return Ok(None),
            Qwen2 | Qwen3 | Qwen3Moe | SmolLm3 => keys.flag("use_sliding_window")?,
            _ => true,
        };
        let has_window = is_enabled && !keys.get("sliding_window").is_null();
        let slides = match (self, keys.of_layer("layer_types", layer)?) {
            (Mixtral | Phi3 | Qwen3Moe, _) | (Mistral, None) => has_window,
            (_, Some(kind)) if kind == "full_attention" => false,
            (_, Some(kind)) if kind == "sliding_attention" && has_window => true,
            (_, Some(kind)) => bail!(
                "layer_types has {:.200} at {layer}, expected full_attention, or sliding_attention with a sliding_window and use_sliding_window",
                kind.to_string()
            ),
            (Qwen2 | Qwen3, None) => {
                has_window && layer >= keys.size("max_window_layers", 0..=usize::MAX)?
            }
            (SmolLm3, None) => has_window && !self.rotates(keys, layer)?,
            (Gemma2, None) => layer.is_multiple_of(2),
            (_, None) => !(layer + 1).is_multiple_of(keys.size("sliding_window_pattern", COUNT)?),
        };
        slides.then(|| keys.size("sliding_window", 1..=usize::MAX)).transpose()
    }

    /// Whether a layer has a mixture of experts in place of its MLP.
    pub(super) fn has_experts(self, keys: &Keys, layer: usize) -> Result<bool> {
        if self != Qwen3Moe {
            return Ok(self == Mixtral);
        }
        let mut dense_layers = keys.get("mlp_only_layers").as_array().into_iter().flatten();
        Ok((layer + 1).is_multiple_of(keys.size("decoder_sparse_step", COUNT)?)
            && !dense_layers.any(|dense| *dense == layer))
    }
}
