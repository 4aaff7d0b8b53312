//! The keys with which llama.cpp builds a given model.

use anyhow::{Result, ensure};

use super::comparing::require_same;
use super::rope::{self, RopeFactors};
use super::{
    ATTENTION_CAP, CONTEXT, EXPERT_WIDTH, EXPERTS, EXPERTS_PER_TOKEN, HEAD_DIM, HEADS, HIDDEN_SIZE,
    KV_HEADS, Keys, LAYERS, LOGIT_CAP, NORM_EPS, WIDTH, WINDOW, WINDOW_PERIOD, config_json,
};
use crate::causal_lm::Config;
use crate::gguf::architecture::{self, Architecture};
use crate::gguf::container::Metadata;
use crate::gguf::layout::Slot;

/// It is an error if llama.cpp would make another model of them. What the user should know is added to `notes`.
pub fn describe(
    config: &Config,
    slots: &[Slot],
    notes: &mut Vec<String>,
) -> Result<(Metadata, RopeFactors)> {
    let (architecture, mut metadata) = (Architecture::of(config)?, Metadata::default());
    metadata.set(architecture::KEY, architecture.name());
    let keys = &mut Keys { architecture, metadata: &mut metadata };
    sizes(keys, config);
    let has = |slides: bool| config.layers.iter().any(|layer| layer.window.is_some() == slides);
    ensure!(
        architecture.usual_window_period().is_none() || has(true) && has(false),
        "its layers are all of one kind, and llama.cpp needs both sliding and full attention for this family"
    );
    let context = windows(keys, config);
    keys.set(CONTEXT, context);
    if context < config.max_length() {
        notes.push(format!(
            "llama.cpp has no sliding window for this model, so the file's context is the window's {context} tokens, and not {}",
            config.max_length()
        ));
    }
    let factors = rope::write(keys, config);

    let has = |name: &str| slots.iter().any(|slot| slot.name == name);
    let there = Config::from_json(&config_json(&metadata, &has, &factors, config.vocab_size)?)?;
    require_same(config, &there)?;
    Ok((metadata, factors))
}

fn sizes(keys: &mut Keys<&mut Metadata>, config: &Config) {
    let attention = config.attention;
    for (key, size) in [
        ("vocab_size", config.vocab_size),
        (HIDDEN_SIZE, config.hidden_size),
        (LAYERS, config.layers.len()),
        (WIDTH, config.mlp.width),
        (HEADS, attention.heads),
        (KV_HEADS, attention.kv_heads),
        (HEAD_DIM, attention.head_dim),
        ("attention.value_length", attention.head_dim),
    ] {
        keys.set(key, size);
    }
    keys.set(NORM_EPS, config.norm_eps);
    for (key, cap) in [(ATTENTION_CAP, attention.cap), (LOGIT_CAP, config.logit_cap)] {
        if let Some(cap) = cap {
            keys.set(key, cap);
        }
    }
    if let Some(experts) = config.layers.iter().find_map(|layer| layer.experts) {
        keys.set(EXPERTS, experts.count);
        keys.set(EXPERTS_PER_TOKEN, experts.per_token);
        keys.set(EXPERT_WIDTH, experts.width);
    }
}

/// Returns the longest context in which llama.cpp's attention is the model's.
fn windows(keys: &mut Keys<&mut Metadata>, config: &Config) -> usize {
    let (layers, max_length) = (&config.layers, config.max_length());
    let window = layers.iter().find_map(|layer| layer.window).map(|window| window.min(max_length));
    let Some(usual_period) = keys.architecture.usual_window_period() else {
        return window.unwrap_or(max_length);
    };
    keys.set(WINDOW, window.unwrap_or(max_length));
    let first_full = layers.iter().position(|layer| layer.window.is_none());
    let period = first_full.map_or(usual_period.max(layers.len() + 1), |at| at + 1);
    if period != usual_period {
        keys.set(WINDOW_PERIOD, period);
    }
    max_length
}
