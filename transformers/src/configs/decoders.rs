//! The configs of language models that predict the next token. The defaults are transformers'.

use candle_nn::pretrained::RopeScaling;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::keys::{Keys, Outcome};
use super::rope::{self, CONTEXT};

/// Of positions times the size of a head: a million positions for heads of 128.
const MAX_ROTARY_TABLE: u64 = 1 << 27;
const LONG: u64 = 1 << 17;
const MEDIUM: u64 = 1 << 15;

fn any_decoder(keys: &mut Keys) -> Outcome {
    let heads = keys.size("num_attention_heads")?;
    let usual_head_dim = keys.size("hidden_size")? / heads;
    keys.defaults(json!({
        "num_key_value_heads": heads, "hidden_act": "silu",
        "rms_norm_eps": 1e-6, "layer_norm_eps": 1e-5, "rope_theta": 1e4, "tie_word_embeddings": false,
        "attention_bias": false, "mlp_bias": false, "max_position_embeddings": 2048,
    }));
    keys.fixed(json!({ "is_causal": true, "use_bidirectional_attention": false }))?;
    keys.require_divisor("num_key_value_heads", "num_attention_heads")?;
    keys.activation("hidden_act")?;
    if usual_head_dim == 0 && keys.get("head_dim").is_null() {
        return Err(keys.complaint("num_attention_heads", "at most hidden_size"));
    }
    let head_dim = keys.get("head_dim").as_u64().unwrap_or(usual_head_dim);
    require_small_rotary_table(keys, head_dim)?;
    keys.set_extra("head_dim", (head_dim != usual_head_dim).then_some(head_dim));
    keys.pass_on(&["tie_word_embeddings", "attention_dropout"]);
    keys.pass_on_padding()
}

pub(super) fn require_small_rotary_table(keys: &Keys, head_dim: u64) -> Outcome {
    let most = MAX_ROTARY_TABLE / head_dim.max(1);
    match keys.size("max_position_embeddings")? <= most {
        true => Ok(()),
        false => Err(keys.complaint(
            "max_position_embeddings",
            &format!("at most {most} for a head_dim of {head_dim}"),
        )),
    }
}

fn scaled_rope(keys: &mut Keys) -> Outcome {
    let scaling = rope_scaling(keys)?;
    keys.set_extra("rope", scaling);
    Ok(())
}

/// Moves the rotary settings to the keys that stock reads, and returns their scaling.
fn rope_scaling(keys: &mut Keys) -> Outcome<Map<String, Value>> {
    let mut settings = lift_rope(keys)?;
    keys.fixed(json!({ "partial_rotary_factor": 1.0 }))?;
    let context = [CONTEXT, "max_position_embeddings"]
        .map(|key| keys.get(key))
        .into_iter()
        .find(|value| !value.is_null());
    settings.extend(context.map(|context| (CONTEXT.to_owned(), context.clone())));
    RopeScaling::deserialize(&settings)
        .map_err(|error| format!("rope_scaling or rope_parameters does not fit: {error}"))?;
    if settings.get("factor").is_some_and(|factor| factor.as_f64() <= Some(0.0)) {
        return Err(
            "rope_scaling or rope_parameters has no factor above 0, expected one".to_owned()
        );
    }
    keys.remove("rope_scaling");
    Ok(settings)
}

/// The rotary settings, of which those that stock reads are copied to the top.
fn lift_rope(keys: &mut Keys) -> Outcome<Map<String, Value>> {
    let settings = rope::settings(keys, "full_attention")?;
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(value) = settings.get(key) {
            keys.set(key, value.clone());
        }
    }
    if let Some(context) = settings.get(CONTEXT) {
        keys.defaults(json!({ CONTEXT: context }));
    }
    keys.require_positive("rope_theta")?;
    let head_dim = keys
        .size("head_dim")
        .unwrap_or(keys.size("hidden_size")? / keys.size("num_attention_heads")?);
    let rotated =
        (head_dim as f64 * keys.get("partial_rotary_factor").as_f64().unwrap_or(1.0)) as u64;
    if !(2..=head_dim).contains(&rotated) || !rotated.is_multiple_of(2) {
        return Err(format!(
            "the rotary embedding covers {rotated} of a head's {head_dim} dimensions, expected an even number; check partial_rotary_factor (also in rope_parameters), head_dim, hidden_size and num_attention_heads"
        ));
    }
    Ok(settings)
}

/// No window is longer than the model's limit, which bounds a cache's size.
fn window(keys: &mut Keys) -> Outcome {
    if !keys.get("sliding_window").is_null() {
        keys.require_positive("sliding_window")?;
        keys.set(
            "sliding_window",
            keys.size("sliding_window")?.min(keys.size("max_position_embeddings")?),
        );
    }
    Ok(())
}

pub(super) fn llama(keys: &mut Keys) -> Outcome {
    any_decoder(keys)?;
    keys.pass_on(&["hidden_act", "attention_bias", "mlp_bias"]);
    keys.remove_unless_id("bos_token_id");
    if !keys.get("eos_token_id").is_array() {
        keys.remove_unless_id("eos_token_id");
    }
    match rope_scaling(keys)? {
        // Stock has a field for this kind.
        scaling if scaling["rope_type"] == "llama3" => keys.set("rope_scaling", scaling),
        scaling => keys.set_extra("rope", scaling),
    }
    Ok(())
}

/// Whether any layer has a window.
fn optional_window(keys: &mut Keys) -> Outcome<bool> {
    keys.defaults(json!({ "sliding_window": 4096, "max_window_layers": 28 }));
    let is_used = keys.get("use_sliding_window") == true && !keys.get("sliding_window").is_null();
    keys.set("use_sliding_window", is_used);
    if !is_used {
        keys.set("sliding_window", keys.size("max_position_embeddings")?);
    }
    window(keys).map_err(|error| format!("with use_sliding_window, {error}"))?;
    Ok(is_used)
}

pub(super) fn qwen2(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "max_position_embeddings": MEDIUM }));
    any_decoder(keys)?;
    let has_window = optional_window(keys)?;
    if let Some(first) = keys.first_layer_of_type("sliding_attention", 0) {
        keys.set("max_window_layers", first);
    }
    let first = keys.size("max_window_layers")?;
    keys.require_layer_types(|layer| has_window && layer >= first)?;
    scaled_rope(keys)
}

pub(super) fn qwen3(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "head_dim": 128 }));
    qwen2(keys)
}

pub(super) fn mistral(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "num_attention_heads": 32, "sliding_window": 4096, "max_position_embeddings": LONG }));
    any_decoder(keys)?;
    let slides = !keys.get("sliding_window").is_null();
    keys.require_layer_types(|_| slides)?;
    window(keys)?;
    scaled_rope(keys)
}

fn experts(keys: &mut Keys, count: &str) -> Outcome {
    keys.off_in_training(&["output_router_logits"]);
    match keys.size("num_experts_per_tok")? <= keys.size(count)? {
        true => Ok(()),
        false => Err(keys.complaint("num_experts_per_tok", &format!("at most {count}"))),
    }
}

pub(super) fn mixtral(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null, "num_experts_per_tok": 2 }));
    mistral(keys)?;
    keys.off_in_training(&["router_jitter_noise"]);
    experts(keys, "num_local_experts")
}

fn any_gemma(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256,
        "tie_word_embeddings": true, "pad_token_id": 0, "max_position_embeddings": 8192,
        "query_pre_attn_scalar": 256, "sliding_window": 4096,
    }));
    any_decoder(keys)?;
    keys.require_positive("query_pre_attn_scalar")?;
    keys.activation("hidden_activation")
}

pub(super) fn gemma(keys: &mut Keys) -> Outcome {
    // The first release says `gelu`, and was trained with the tanh form.
    if keys.get("hidden_act") == "gelu" {
        keys.remove("hidden_act");
    }
    any_gemma(keys)?;
    keys.remove("hidden_activation");
    scaled_rope(keys)
}

pub(super) fn gemma3(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6, "max_position_embeddings": LONG,
    }));
    any_gemma(keys)?;
    if let Some(first) = keys.first_layer_of_type("full_attention", 0) {
        keys.set("sliding_window_pattern", first + 1);
    }
    let period = keys.size("sliding_window_pattern")?;
    keys.require_layer_types(|layer| (layer + 1) % period != 0)?;
    keys.require_positive("sliding_window")?;
    window(keys)?;
    // transformers reads this key, and never applies it.
    keys.remove("attn_logit_softcapping");
    rope::take_plain(keys, "sliding_attention", "rope_local_base_freq")?;
    scaled_rope(keys)
}

pub(super) fn phi3(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "rms_norm_eps": 1e-5, "pad_token_id": 32000, "max_position_embeddings": 4096, CONTEXT: 4096 }));
    any_decoder(keys)?;
    window(keys)?;
    keys.pass_on(&["sliding_window", "resid_pdrop"]);
    ["bos_token_id", "eos_token_id"].iter().for_each(|key| keys.remove_unless_id(key));
    let mut settings = lift_rope(keys)?;
    keys.remove("rope_scaling");
    if settings["rope_type"] == "default" {
        return Ok(());
    }
    let is_long = ["longrope", "su", "yarn"].iter().any(|kind| settings["rope_type"] == *kind);
    let has_own_gain = ["factor", "attention_factor"].iter().any(|key| settings.contains_key(*key));
    if !is_long || has_own_gain || !settings.contains_key("long_factor") {
        return Err(
            "rope_scaling or rope_parameters does not fit, expected plain LongRoPE for phi3"
                .to_owned(),
        );
    }
    settings.insert("type".to_owned(), "longrope".into());
    keys.set("rope_scaling", settings);
    Ok(())
}

/// The models that have stock's own attention, so no scaled rotation.
fn plain_decoder(keys: &mut Keys) -> Outcome {
    any_decoder(keys)?;
    rope::take_plain(keys, "full_attention", "rope_theta")?;
    lift_rope(keys)?;
    keys.off_in_training(&[
        "attention_dropout",
        "resid_pdrop",
        "embd_pdrop",
        "hidden_dropout",
        "residual_dropout",
        "embedding_dropout",
    ]);
    Ok(())
}

/// The same, where the heads divide the width among them.
fn plain_decoder_without_head_dim(keys: &mut Keys) -> Outcome {
    plain_decoder(keys)?;
    keys.fixed(json!({ "head_dim": keys.size("hidden_size")? / keys.size("num_attention_heads")? }))
}

pub(super) fn gemma2(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0 }));
    any_gemma(keys)?;
    plain_decoder(keys)?;
    keys.require_layer_types(|layer| layer % 2 == 0)?;
    window(keys)
}

pub(super) fn helium(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "head_dim": 128, "rms_norm_eps": 1e-8, "rope_theta": 1e5, "pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2,
    }));
    plain_decoder(keys)?;
    keys.fixed(json!({ "attention_bias": false }))
}

pub(super) fn olmo(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "pad_token_id": 1 }));
    plain_decoder_without_head_dim(keys)
}

pub(super) fn olmo2(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "rms_norm_eps": 1e-5 }));
    olmo(keys)
}

pub(super) fn phi(keys: &mut Keys) -> Outcome {
    keys.defaults(
        json!({ "hidden_act": "gelu_new", "partial_rotary_factor": 0.5, "qk_layernorm": false }),
    );
    plain_decoder_without_head_dim(keys)?;
    keys.fixed(json!({ "tie_word_embeddings": false, "qk_layernorm": false }))
}

fn any_qwen_moe(keys: &mut Keys) -> Outcome {
    if let Some(count) = keys.remove("num_local_experts") {
        keys.set("num_experts", count);
    }
    keys.defaults(json!({ "decoder_sparse_step": 1, "norm_topk_prob": false, "max_position_embeddings": MEDIUM }));
    if let (Ok(width), Ok(heads)) = (keys.size("hidden_size"), keys.size("num_attention_heads")) {
        keys.defaults(json!({ "head_dim": width / heads }));
    }
    keys.fixed(json!({ "mlp_only_layers": [], "qkv_bias": true }))?;
    experts(keys, "num_experts")
}

pub(super) fn qwen2_moe(keys: &mut Keys) -> Outcome {
    any_qwen_moe(keys)?;
    plain_decoder_without_head_dim(keys)?;
    let (has_window, end) = (optional_window(keys)?, keys.size("max_window_layers")?);
    keys.require_layer_types(|layer| has_window && layer % 2 == 0 && layer < end)
}

pub(super) fn qwen3_moe(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "num_experts": 128 }));
    any_qwen_moe(keys)?;
    plain_decoder(keys)?;
    optional_window(keys).map(drop)
}

pub(super) fn smollm3(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "tie_word_embeddings": true, "rope_theta": 2e6, "pad_token_id": 128004, "no_rope_layer_interval": 4,
        "max_position_embeddings": MEDIUM,
    }));
    plain_decoder_without_head_dim(keys)?;
    ["bos_token_id", "eos_token_id", "pad_token_id"]
        .iter()
        .for_each(|key| keys.remove_unless_id(key));
    keys.defaults(json!({ "sliding_window": null }));
    let (has_window, period) = (optional_window(keys)?, keys.size("no_rope_layer_interval")?);
    let rotates = |layer: u64| match keys.get("no_rope_layers").get(layer as usize) {
        Some(flag) => flag != 0,
        None => !(layer + 1).is_multiple_of(period),
    };
    keys.require_layer_types(|layer| has_window && !rotates(layer))
}

pub(super) fn stable_lm(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "partial_rotary_factor": 0.25, "use_cache": true, "max_position_embeddings": 4096 }));
    plain_decoder_without_head_dim(keys)?;
    keys.fixed(json!({ "qk_layernorm": false, "use_parallel_residual": false }))
}

pub(super) fn starcoder2(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "hidden_act": "gelu_pytorch_tanh", "norm_epsilon": 1e-5, "num_key_value_heads": 2, "use_bias": true, "tie_word_embeddings": true,
        "max_position_embeddings": 4096,
    }));
    plain_decoder_without_head_dim(keys)?;
    window(keys)
}
