//! The `config.json` of the model that llama.cpp makes of a file.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::rope::{self, RopeFactors};
use super::{
    ATTENTION_CAP, CONTEXT, EXPERT_WIDTH, EXPERTS, EXPERTS_PER_TOKEN, HEAD_DIM, HEADS, HIDDEN_SIZE,
    KV_HEADS, Keys, LAYERS, LOGIT_CAP, NORM_EPS, WIDTH, WINDOW, WINDOW_PERIOD,
};
use crate::gguf::architecture::Architecture::{self, *};
use crate::gguf::container::Metadata;
use crate::gguf::layout::HEAD;

/// llama.cpp's own limit.
const MAX_LAYERS: usize = 512;
/// In all layers together. Qwen3-235B has a fifth of that.
const MAX_EXPERTS: usize = 1 << 16;

/// `has` says whether the file has a tensor.
pub fn config_json(
    metadata: &Metadata,
    has: &dyn Fn(&str) -> bool,
    factors: &RopeFactors,
    vocab_size: usize,
) -> Result<Value> {
    let architecture = Architecture::in_file(metadata)?;
    let keys = &Keys { architecture, metadata };
    let [hidden_size, heads, layers]: [usize; 3] =
        [keys.required(HIDDEN_SIZE)?, keys.required(HEADS)?, keys.required(LAYERS)?];
    ensure!(layers <= MAX_LAYERS, "it has {layers} layers, expected at most {MAX_LAYERS}");
    ensure!(keys.optional("attention.causal")? != Some(false), "its attention is not causal");
    let share = hidden_size / heads.max(1);
    let head_dim = keys.optional(HEAD_DIM)?.unwrap_or(share);
    ensure!(
        !matches!(architecture, Qwen2 | Olmo2 | Phi3)
            || heads.checked_mul(head_dim) == Some(hidden_size),
        "it has {heads} heads of {head_dim} features, expected {hidden_size} features in all"
    );
    let mut config = json!({
        "model_type": architecture.model_type(),
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": keys.required::<usize>(WIDTH)?,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.optional(KV_HEADS)?.unwrap_or(heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.required::<usize>(CONTEXT)?,
        "rms_norm_eps": keys.required::<f64>(NORM_EPS)?,
        "tie_word_embeddings": architecture.may_tie_head() && !(architecture.may_have_own_head() && has(HEAD)),
        "pad_token_id": null,
        "sliding_window": null,
    });
    let own = match architecture {
        Llama if keys.optional(EXPERTS)?.unwrap_or(0usize) > 0 => experts(keys, layers)?,
        Llama => json!({
            "attention_bias": has("blk.0.attn_q.bias"), "mlp_bias": has("blk.0.ffn_up.bias"),
        }),
        Qwen3Moe => experts(keys, layers)?,
        Gemma2 | Gemma3 => {
            // llama.cpp knows the 27B models, whose attention has another scale, by their number of layers.
            let is_27b = layers == if architecture == Gemma2 { 46 } else { 62 };
            config["query_pre_attn_scalar"] = json!(if is_27b { share } else { head_dim });
            windows_and_caps(keys, layers)?
        }
        Olmo2 => {
            let has_window = keys.optional(WINDOW)?.unwrap_or(0usize) > 0;
            ensure!(!has_window, "it has sliding windows like OLMo 3, expected OLMo 2");
            json!({})
        }
        Qwen2 | Qwen3 | Gemma | Phi3 | SmolLm3 => json!({}),
    };
    for part in [own, rope::read(keys, factors, head_dim)?] {
        for (key, value) in part.as_object().into_iter().flatten() {
            config[key] = value.clone();
        }
    }
    Ok(config)
}

fn experts(keys: &Keys<&Metadata>, layers: usize) -> Result<Value> {
    let [count, per_token]: [usize; 2] =
        [keys.required(EXPERTS)?, keys.required(EXPERTS_PER_TOKEN)?];
    ensure!(
        count.saturating_mul(layers) <= MAX_EXPERTS,
        "it has {layers} layers of {count} experts, expected at most {MAX_EXPERTS} in all"
    );
    Ok(match keys.architecture {
        Llama => json!({
            "model_type": "mixtral", "num_local_experts": count, "num_experts_per_tok": per_token,
        }),
        _ => json!({
            "num_experts": count, "num_experts_per_tok": per_token, "norm_topk_prob": true,
            "moe_intermediate_size": keys.required::<usize>(EXPERT_WIDTH)?,
        }),
    })
}

fn windows_and_caps(keys: &Keys<&Metadata>, layers: usize) -> Result<Value> {
    let (window, logit_cap) = (keys.optional::<usize>(WINDOW)?, keys.optional::<f64>(LOGIT_CAP)?);
    let (window, attention_cap, logit_cap) = match keys.architecture {
        Gemma2 => (
            window.or(Some(4096)),
            keys.optional::<f64>(ATTENTION_CAP)?.or(Some(50.0)),
            logit_cap.or(Some(30.0)),
        ),
        _ => (window.filter(|&size| size > 0), None, logit_cap.filter(|&cap| cap != 0.0)),
    };
    let period = keys.optional(WINDOW_PERIOD)?.or(keys.architecture.usual_window_period());
    // With a period of 0, every layer slides.
    let slides = |at: usize| window.is_some() && !(at + 1).is_multiple_of(period.unwrap_or(1));
    let kinds =
        (0..layers).map(|at| if slides(at) { "sliding_attention" } else { "full_attention" });
    Ok(json!({
        "sliding_window": window, "layer_types": Vec::from_iter(kinds),
        "attn_logit_softcapping": attention_cap, "final_logit_softcapping": logit_cap,
    }))
}
