//! The rotary embedding. Besides its keys, a file may have tensors with a factor that slows each pair.

use anyhow::{Result, bail, ensure};
use candle_fused::pretrained::RopeScaling;
use serde_json::{Value, json};

use super::{CONTEXT, Keys};
use crate::causal_lm::Config;
use crate::gguf::architecture::Architecture::*;
use crate::gguf::container::{Container, Metadata, quoted};

const THETA: &str = "rope.freq_base";
const SLIDING_THETA: &str = "rope.freq_base_swa";
const ROTATED: &str = "rope.dimension_count";
const KIND: &str = "rope.scaling.type";
const FACTOR: &str = "rope.scaling.factor";
const GAIN: &str = "rope.scaling.attn_factor";
const FIRST_CONTEXT: &str = "rope.scaling.original_context_length";

const TENSORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// Llama 3's factors, which always hold, and LongRoPE's for a short and a long context.
#[derive(Default)]
pub struct RopeFactors([Option<Vec<f32>>; 3]);

impl RopeFactors {
    pub fn in_file(container: &Container) -> Result<Self> {
        let [always, short, long] = TENSORS.map(|name| container.vector(name));
        Ok(Self([always?, short?, long?]))
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, &[f32])> {
        TENSORS
            .into_iter()
            .zip(&self.0)
            .filter_map(|(name, factors)| Some((name, factors.as_deref()?)))
    }
}

/// YaRN's own factor of the sines and cosines, by which llama.cpp multiplies the file's.
fn yarn_gain(factor: f64) -> f64 {
    1.0 + 0.1 * factor.max(1.0).ln()
}

/// The keys of a `config.json`.
pub(super) fn read(
    keys: &Keys<&Metadata>,
    factors: &RopeFactors,
    head_dim: usize,
) -> Result<Value> {
    let rotated = keys.optional(ROTATED)?.unwrap_or(head_dim);
    ensure!(
        rotated == head_dim || keys.architecture == Phi3 && rotated < head_dim,
        "the rotary embedding covers {rotated} of a head's {head_dim} dimensions, expected all"
    );
    let theta = keys.optional(THETA)?.unwrap_or(1e4);
    let context: usize =
        keys.optional(FIRST_CONTEXT)?.map_or_else(|| keys.required(CONTEXT), Ok)?;
    let mut scaling = scaling(keys, factors, context)?;
    scaling["rope_theta"] = json!(theta);
    let sliding_theta = keys.optional::<f64>(SLIDING_THETA)?;
    Ok(match keys.architecture {
        Gemma2 if sliding_theta.is_some_and(|own| own != theta) => {
            bail!("its sliding layers have their own {SLIDING_THETA}, expected {THETA}")
        }
        Gemma3 => {
            ensure!(keys.optional(GAIN)?.unwrap_or(1.0) == 1.0, "it has a {GAIN}, expected none");
            let sliding =
                json!({ "rope_type": "default", "rope_theta": sliding_theta.unwrap_or(1e4) });
            json!({ "rope_parameters": { "full_attention": scaling, "sliding_attention": sliding } })
        }
        Phi3 => {
            // Phi-3's config takes this name for LongRoPE.
            ensure!(scaling["rope_type"] != "yarn", "its {KIND} is yarn, expected LongRoPE");
            // The share is rounded down to a count of features, and must not lose one.
            let share = rotated as f64 / head_dim as f64;
            let is_exact = (head_dim as f64 * share) as usize == rotated;
            scaling["partial_rotary_factor"] =
                json!(if is_exact { share } else { share.next_up() });
            json!({ "rope_parameters": scaling, "original_max_position_embeddings": context })
        }
        _ => json!({ "rope_parameters": scaling }),
    })
}

fn scaling(keys: &Keys<&Metadata>, factors: &RopeFactors, context: usize) -> Result<Value> {
    let kind = keys.optional(KIND)?.unwrap_or("linear");
    ensure!(
        ["none", "linear", "yarn", "longrope"].contains(&kind),
        "{KIND} is {}, expected none, linear, yarn or longrope",
        quoted(kind)
    );
    let factor = keys.optional(FACTOR)?.or(keys.optional::<f64>("rope.scale_linear")?);
    let factor = factor.filter(|&factor| factor != 0.0 && kind != "none").unwrap_or(1.0);
    let gain = keys.optional(GAIN)?.unwrap_or(1.0);
    let has_long_rope =
        keys.architecture == Phi3 || keys.architecture == Llama && kind == "longrope";
    let lists = match &factors.0 {
        [None, None, None] => None,
        [Some(always), None, None] if keys.architecture == Llama && !has_long_rope => {
            Some([always; 2])
        }
        [None, Some(short), Some(long)] if has_long_rope => Some([short, long]),
        _ => bail!("{} takes no such factors for the rotary embedding", keys.architecture.name()),
    };
    Ok(match (lists, kind) {
        (Some(_), "yarn") => {
            bail!("it has YaRN and factors for the rotary embedding, expected one of them")
        }
        // Of transformers' kinds, only LongRoPE takes a list, so it stands for Llama 3's too.
        (Some(lists), _) => {
            let [short, long] =
                lists.map(|list| Vec::from_iter(list.iter().map(|&own| f64::from(own) * factor)));
            json!({
                "rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain,
                "factor": 1.0, "original_max_position_embeddings": context,
            })
        }
        (None, "yarn") => json!({
            "rope_type": "yarn", "factor": factor, "attention_factor": gain * yarn_gain(factor),
            "original_max_position_embeddings": context,
        }),
        (None, _) if gain != 1.0 => {
            bail!("it has a {GAIN}, expected that only with YaRN or LongRoPE")
        }
        (None, _) if factor != 1.0 => json!({ "rope_type": "linear", "factor": factor }),
        (None, _) => json!({ "rope_type": "default" }),
    })
}

pub(super) fn write(keys: &mut Keys<&mut Metadata>, config: &Config) -> RopeFactors {
    let (rotary, mut gain) = (&config.rotaries[0], config.rotaries[0].gain);
    let pairs = rotary.speeds(0).len();
    let slowing = |speeds: &[f32]| {
        let usual = |pair: usize| rotary.theta.powf(-(pair as f64) / pairs as f64);
        Some(
            speeds
                .iter()
                .enumerate()
                .map(|(pair, &own)| (usual(pair) / f64::from(own)) as f32)
                .collect(),
        )
    };
    keys.set(THETA, rotary.theta);
    keys.set(ROTATED, 2 * pairs);
    if let Some(sliding) = config.rotaries.get(1) {
        keys.set(SLIDING_THETA, sliding.theta);
    }
    let mut factors = RopeFactors::default();
    let long = rotary
        .long
        .as_ref()
        .filter(|(_, long)| keys.architecture == Phi3 || long != rotary.speeds(0));
    match (rotary.scaling, long) {
        (Some(RopeScaling::Default), _) => {}
        (Some(RopeScaling::Linear { factor }), _) => {
            keys.set(KIND, "linear");
            keys.set(FACTOR, factor);
        }
        (Some(RopeScaling::Yarn { factor, original_max_position_embeddings, .. }), _) => {
            keys.set(KIND, "yarn");
            keys.set(FACTOR, factor);
            keys.set(FIRST_CONTEXT, original_max_position_embeddings as usize);
            gain /= yarn_gain(factor);
        }
        (_, Some((context, long))) => {
            keys.set(KIND, "longrope");
            keys.set(FIRST_CONTEXT, *context);
            factors.0 = [None, slowing(rotary.speeds(0)), slowing(long)];
        }
        (_, None) => factors.0[0] = slowing(rotary.speeds(0)),
    }
    if gain as f32 != 1.0 {
        keys.set(GAIN, gain);
    }
    factors
}
