//! The configs of models for images and sound. The defaults are transformers'.

use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json};

use super::keys::{Keys, Outcome};
use crate::models::clip::text_model::{Activation, ClipTextConfig};
use crate::models::clip::{ClipConfig, vision_model::ClipVisionConfig};

pub(super) fn whisper(keys: &mut Keys) -> Outcome {
    keys.defaults(
        json!({ "pad_token_id": 50256, "encoder_ffn_dim": 1536, "decoder_ffn_dim": 1536 }),
    );
    keys.fixed(json!({ "activation_function": "gelu", "is_causal": true }))?;
    keys.require_divisor("encoder_attention_heads", "d_model")?;
    keys.require_divisor("decoder_attention_heads", "d_model")?;
    keys.off_in_training(&["encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment"]);
    keys.pass_on(&["tie_word_embeddings", "encoder_ffn_dim", "decoder_ffn_dim"]);
    keys.pass_on_padding()
}

fn any_encoder(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({
        "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
    }));
    keys.require_divisor("num_attention_heads", "hidden_size")?;
    let head_dim = keys.size("hidden_size")? / keys.size("num_attention_heads")?;
    keys.fixed(json!({ "head_dim": head_dim }))
}

/// What all encoders of patches share.
pub(crate) fn images(keys: &mut Keys) -> Outcome {
    keys.defaults(
        json!({ "image_size": 224, "patch_size": 16, "num_channels": 3, "qkv_bias": true }),
    );
    any_encoder(keys)?;
    keys.fixed(json!({ "is_causal": false }))?;
    match keys.size("patch_size")? <= keys.size("image_size")? {
        true => Ok(()),
        false => Err(keys.complaint("patch_size", "at most image_size")),
    }
}

pub(super) fn vit(keys: &mut Keys) -> Outcome {
    keys.defaults(json!({ "hidden_act": "gelu", "layer_norm_eps": 1e-12 }));
    images(keys)?;
    keys.activation("hidden_act")
}

/// The config of one of a model's two encoders. Old files have its true values under a second key.
fn tower(keys: &mut Keys, name: &str, model_type: &str) -> Outcome<Keys> {
    let mut json = keys.remove(name).unwrap_or(json!({}));
    if let (Some(part), Some(Value::Object(newer))) =
        (json.as_object_mut(), keys.remove(&format!("{name}_dict")))
    {
        part.extend(newer);
    }
    let tower = Keys::new(json, &[model_type])?;
    let advice = |error| format!("{error}; `Options::attention_dropout` sets the rate");
    tower.fixed(json!({ "attention_dropout": 0.0 })).map_err(advice)?;
    Ok(tower)
}

pub(super) fn siglip(keys: &mut Keys) -> Outcome {
    let mut text = tower(keys, "text_config", "siglip_text_model")?;
    let mut vision = tower(keys, "vision_config", "siglip_vision_model")?;
    any_encoder(&mut text)?;
    text.fixed(json!({ "is_causal": false }))?;
    text.fixed(json!({ "projection_size": text.size("hidden_size")? }))
        .map_err(|error| format!("{error}, which is its hidden_size"))?;
    ["pad_token_id", "bos_token_id", "eos_token_id"]
        .iter()
        .for_each(|key| text.remove_unless_id(key));
    images(&mut vision)?;
    for (name, mut tower) in [("text_config", text), ("vision_config", vision)] {
        tower.defaults(json!({ "hidden_act": "gelu_pytorch_tanh" }));
        tower.activation("hidden_act")?;
        keys.set(name, tower.finish()?);
    }
    Ok(())
}

impl<'de> Deserialize<'de> for ClipConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        clip(Value::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

fn clip(json: Value) -> Outcome<ClipConfig> {
    let mut keys = Keys::new(json, &["clip"])?;
    keys.defaults(json!({ "projection_dim": 512 }));
    let mut text = tower(&mut keys, "text_config", "clip_text_model")?;
    let mut vision = tower(&mut keys, "vision_config", "clip_vision_model")?;
    text.defaults(json!({
        "vocab_size": 49408, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8,
        "max_position_embeddings": 77, "eos_token_id": 49407,
    }));
    vision.defaults(json!({ "patch_size": 32 }));
    any_encoder(&mut text)?;
    images(&mut vision)?;
    for tower in [&text, &vision] {
        tower.fixed(json!({ "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5 }))?;
    }
    text.fixed(json!({ "is_causal": true }))?;
    // A text stands for its highest id, which is also transformers' meaning of the id 2.
    if text.get("eos_token_id") != 2 {
        text.fixed(json!({ "eos_token_id": text.size("vocab_size")? - 1 }))?;
    }
    let size = |keys: &Keys, key: &str| keys.size(key).map(|size| size as usize);
    Ok(ClipConfig {
        text_config: ClipTextConfig {
            vocab_size: size(&text, "vocab_size")?,
            embed_dim: size(&text, "hidden_size")?,
            activation: Activation::QuickGelu,
            intermediate_size: size(&text, "intermediate_size")?,
            max_position_embeddings: size(&text, "max_position_embeddings")?,
            pad_with: None,
            num_hidden_layers: size(&text, "num_hidden_layers")?,
            num_attention_heads: size(&text, "num_attention_heads")?,
            projection_dim: size(&keys, "projection_dim")?,
        },
        vision_config: ClipVisionConfig {
            embed_dim: size(&vision, "hidden_size")?,
            activation: Activation::QuickGelu,
            intermediate_size: size(&vision, "intermediate_size")?,
            num_hidden_layers: size(&vision, "num_hidden_layers")?,
            num_attention_heads: size(&vision, "num_attention_heads")?,
            projection_dim: size(&keys, "projection_dim")?,
            num_channels: size(&vision, "num_channels")?,
            image_size: size(&vision, "image_size")?,
            patch_size: size(&vision, "patch_size")?,
        },
        logit_scale_init_value: keys.get("logit_scale_init_value").as_f64().unwrap_or(2.6592)
            as f32,
        image_size: size(&vision, "image_size")?,
    })
}
