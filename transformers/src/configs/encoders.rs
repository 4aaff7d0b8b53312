//! The configs of text encoders, and of T5. The defaults are transformers'.

use serde_json::{Value, json};

use super::decoders::require_small_rotary_table;
use super::keys::{Keys, Outcome};
use super::rope;

const BERT_ACTIVATIONS: [[&str; 2]; 4] = [
    ["gelu", "gelu"],
    ["relu", "relu"],
    ["gelu_new", "geluapproximate"],
    ["gelu_pytorch_tanh", "geluapproximate"],
];

fn any_bert(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "hidden_act": "gelu", "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512, "type_vocab_size": 2, "initializer_range": 0.02, "layer_norm_eps": 1e-12,
        "pad_token_id": 0, "position_embedding_type": "absolute",
    }));
    keys.fixed(json!({
        "is_decoder": false, "is_causal": false, "add_cross_attention": false, "position_embedding_type": "absolute",
    }))?;
    keys.require_divisor("num_attention_heads", "hidden_size")
}

/// Stock's field has no value for none.
fn require_padding_id(keys: &Keys) -> Outcome {
    match keys.size("pad_token_id")? < keys.size("vocab_size")? {
        true => Ok(()),
        false => Err(keys.complaint("pad_token_id", "an id below vocab_size")),
    }
}

pub(super) fn bert(keys: &mut Keys) -> Outcome {
    any_bert(keys)?;
    require_padding_id(keys)?;
    keys.activation_among("hidden_act", &BERT_ACTIVATIONS)
}

pub(super) fn distilbert(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "activation": "gelu", "max_position_embeddings": 512, "initializer_range": 0.02, "pad_token_id": 0,
        "seq_classif_dropout": 0.2,
    }));
    keys.fixed(json!({ "is_causal": false }))?;
    keys.require_divisor("n_heads", "dim")?;
    require_padding_id(keys)?;
    keys.pass_on(&["initializer_range", "tie_word_embeddings"]);
    keys.set_extra("classifier_dropout", keys.get("seq_classif_dropout").clone());
    keys.activation_among("activation", &BERT_ACTIVATIONS[..2])
}

pub(super) fn modernbert(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "max_position_embeddings": 8192, "norm_eps": 1e-5, "pad_token_id": 50283, "local_attention": 128,
        "global_attn_every_n_layers": 3, "global_rope_theta": 160_000.0, "local_rope_theta": 1e4,
        "classifier_pooling": "cls",
    }));
    keys.fixed(json!({
        "hidden_activation": "gelu", "classifier_activation": "gelu", "norm_bias": false, "attention_bias": false,
        "mlp_bias": false, "classifier_bias": false, "decoder_bias": true, "is_causal": false,
    }))?;
    keys.require_divisor("num_attention_heads", "hidden_size")?;
    let head_dim = keys.size("hidden_size")? / keys.size("num_attention_heads")?;
    keys.fixed(json!({ "head_dim": head_dim }))?;
    require_small_rotary_table(keys, head_dim)?;
    require_padding_id(keys)?;
    keys.set("layer_norm_eps", keys.get("norm_eps").clone());
    if let Some(reach) = keys.get("sliding_window").as_u64() {
        keys.set("local_attention", reach.saturating_mul(2));
    }
    if let Some(second) = keys.first_layer_of_type("full_attention", 1) {
        keys.set("global_attn_every_n_layers", second.max(1));
    }
    let period = keys.size("global_attn_every_n_layers")?;
    keys.require_layer_types(|layer| layer % period != 0)?;
    rope::take_plain(keys, "full_attention", "global_rope_theta")?;
    rope::take_plain(keys, "sliding_attention", "local_rope_theta")?;
    // Stock would drop all that it knows of the classifier if one of its keys did not fit.
    if !["cls", "mean"].iter().any(|kind| keys.get("classifier_pooling") == kind) {
        return Err(keys.complaint("classifier_pooling", "cls or mean"));
    }
    keys.name_labels(|id| id.to_string().into());
    keys.pass_on(&["initializer_range", "initializer_cutoff_factor", "tie_word_embeddings"]);
    Ok(())
}

pub(super) fn xlm_roberta(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "pad_token_id": 1 }));
    any_bert(keys)?;
    require_padding_id(keys)?;
    keys.pass_on(&["initializer_range", "classifier_dropout", "tie_word_embeddings"]);
    keys.activation("hidden_act")
}

pub(super) fn debertav2(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "type_vocab_size": 0, "layer_norm_eps": 1e-7, "relative_attention": false, "max_relative_positions": -1,
        "position_biased_input": true, "pos_att_type": [], "pooler_dropout": 0.0, "pooler_hidden_act": "gelu",
        "pooler_hidden_size": keys.size("hidden_size")?, "conv_act": "tanh",
    }));
    // Some published configs have "relative", which this model never reads.
    keys.remove("position_embedding_type");
    any_bert(keys)?;
    keys.fixed(json!({ "z_steps": 0 }))?;
    let parts = |key: &str| -> Option<Vec<String>> {
        Some(keys.get(key).as_str()?.split('|').map(|part| part.trim().to_lowercase()).collect())
    };
    let (kinds, norms) = (parts("pos_att_type"), parts("norm_rel_ebd"));
    let has_norm = norms.is_some_and(|norms| norms.iter().any(|norm| norm == "layer_norm"));
    keys.set("norm_rel_ebd", if has_norm { "layer_norm" } else { "none" });
    if let Some(kinds) = kinds {
        keys.set("pos_att_type", kinds);
    }
    for key in ["position_buckets", "max_relative_positions"] {
        if keys.get(key).as_i64().is_some_and(|size| size > 1 << 24) {
            return Err(keys.complaint(key, "at most 16777216"));
        }
    }
    let far = keys.size("max_relative_positions").ok().filter(|&far| far > 0);
    let far = far.unwrap_or(keys.size("max_position_embeddings")?);
    if keys.size("position_buckets").is_ok_and(|buckets| buckets > 0 && buckets / 2 + 1 == far) {
        let limit = "max_relative_positions, or else max_position_embeddings";
        return Err(
            keys.complaint("position_buckets", &format!("half of it to be less than {limit}"))
        );
    }
    // Without names, the caller gives them to the model.
    if !keys.get("id2label").is_null() || !keys.get("num_labels").is_null() {
        keys.name_labels(Value::from);
    }
    keys.activation_among("conv_act", &[["tanh", "tanh"], ["gelu", "gelu"], ["relu", "relu"]])?;
    keys.activation_among("pooler_hidden_act", &BERT_ACTIVATIONS)?;
    keys.activation_among("hidden_act", &BERT_ACTIVATIONS)
}

pub(super) fn t5(keys: &mut Keys) -> Outcome {
    let is_mt5 = keys.get("model_type") == "mt5";
    keys.defaults(json!({
        "relative_attention_num_buckets": 32, "dropout_rate": 0.1, "layer_norm_epsilon": 1e-6, "initializer_factor": 1.0,
        "feed_forward_proj": if is_mt5 { "gated-gelu" } else { "relu" }, "is_encoder_decoder": true,
        "pad_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": true,
    }));
    keys.fixed(json!({ "is_decoder": false, "is_causal": true }))?;
    let kind = keys.get("feed_forward_proj").as_str().unwrap_or_default().to_owned();
    let activation =
        if kind == "gated-gelu" { "gelu_new" } else { kind.trim_start_matches("gated-") };
    keys.defaults(json!({
        "dense_act_fn": activation, "is_gated_act": kind.starts_with("gated-"),
        "scale_decoder_outputs": keys.get("tie_word_embeddings") != false,
    }));
    keys.activation("dense_act_fn").map_err(|error| format!("feed_forward_proj: {error}"))?;
    let layer =
        json!({ "gated": keys.get("is_gated_act"), "activation": keys.get("dense_act_fn") });
    keys.set("feed_forward_proj", layer);
    // In stock this field decides the scaling. Whether the head is tied is up to the files.
    keys.set("tie_word_embeddings", !is_mt5 && keys.get("scale_decoder_outputs") == true);
    keys.size("pad_token_id").map(drop)
}
