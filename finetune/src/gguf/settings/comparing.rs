//! Whether two configs compute the same, as far as the second one's context goes.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use candle_fused::Activation;

use crate::causal_lm::Config;

/// A file has its numbers in f32.
const TOLERANCE: f64 = 1e-5;

pub(super) fn require_same(here: &Config, there: &Config) -> Result<()> {
    let context = there.max_length();
    let theirs = BTreeMap::from_iter(traits(there, context));
    for (name, own) in traits(here, context) {
        if let Some(other) = theirs.get(&name).filter(|&other| *other != own) {
            bail!("{name} is {own}, and would be {other} in llama.cpp")
        }
    }
    let is_close = |a: f64, b: f64| (a - b).abs() <= TOLERANCE * a.abs();
    for (own, other) in here.rotaries.iter().zip(&there.rotaries) {
        let has_same_speeds = |length: usize| {
            let (own, other) = (own.speeds(length), other.speeds(length));
            own.len() == other.len()
                && own.iter().zip(other).all(|(&a, &b)| is_close(a.into(), b.into()))
        };
        ensure!(
            is_close(own.gain, other.gain) && has_same_speeds(0) && has_same_speeds(context),
            "GGUF cannot store all the settings of this rotary embedding (rope_parameters, rope_scaling)"
        );
    }
    Ok(())
}

/// The settings that a file has no key for, or not for every value.
fn traits(config: &Config, context: usize) -> Vec<(String, String)> {
    let shown = |number: Option<f64>| number.map_or("none".to_owned(), |x| (x as f32).to_string());
    let activation = match config.mlp.activation {
        Activation::Swish => Activation::Silu,
        Activation::NewGelu => Activation::GeluPytorchTanh,
        other => other,
    };
    let whole = [
        ("the activation", format!("{activation:?}")),
        ("attention_bias", config.attention.has_output_bias.to_string()),
        ("mlp_bias", config.mlp.has_bias.to_string()),
        ("the scale of attention (query_pre_attn_scalar)", shown(Some(config.attention.scale))),
        ("attn_logit_softcapping", shown(config.attention.cap)),
        ("final_logit_softcapping", shown(config.logit_cap)),
    ];
    let mut traits = Vec::from(whole.map(|(name, value)| (name.to_owned(), value)));
    for (at, layer) in config.layers.iter().enumerate() {
        let window = layer.window.filter(|&window| window < context);
        let rotary = ["the usual one", "that of the sliding layers"];
        let feed_forward = match layer.experts {
            Some(experts) if experts.normalizes => "experts with norm_topk_prob",
            Some(_) => "experts without norm_topk_prob",
            None => "an MLP",
        };
        let own = [
            ("sliding window", shown(window.map(|window| window as f64))),
            ("rotary embedding", layer.rotary.map_or("none", |which| rotary[which]).to_owned()),
            ("feed-forward network", feed_forward.to_owned()),
        ];
        traits.extend(own.map(|(name, value)| (format!("the {name} of layer {at}"), value)));
    }
    traits
}
