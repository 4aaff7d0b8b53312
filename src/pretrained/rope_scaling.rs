//! A config's settings for rotary embeddings, under their old keys and their new ones.

use std::f64::consts::TAU;

use candle_core::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// How a model slows its rotary embedding down, for a longer context. It deserializes from
/// [`settings`](Self::settings), and the fields have transformers' names and meanings.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
#[non_exhaustive]
#[expect(missing_docs)]
pub enum RopeScaling {
    /// The dynamic kind acts only past `max_position_embeddings`.
    #[default]
    #[serde(alias = "dynamic")]
    Default,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: f64,
    },
    Yarn {
        factor: f64,
        original_max_position_embeddings: f64,
        attention_factor: Option<f64>,
        beta_fast: Option<f64>,
        beta_slow: Option<f64>,
        mscale: Option<f64>,
        mscale_all_dim: Option<f64>,
        truncate: Option<bool>,
    },
}

impl RopeScaling {
    /// Joins a config's `rope_scaling` and `rope_parameters` as transformers does, for the layers of a type
    /// such as `full_attention`. The result has a `rope_type`, and no nulls.
    pub fn settings(
        rope_scaling: &Value,
        rope_parameters: &Value,
        layer_type: &str,
    ) -> Result<Map<String, Value>> {
        let (old, new) = (rope_scaling, rope_parameters);
        let has_layer_types =
            ["full_attention", "sliding_attention"].iter().any(|kind| new.get(kind).is_some());
        let given = match has_layer_types {
            true if layer_type == "full_attention" => vec![&new[layer_type], old],
            true => vec![&new[layer_type]],
            false if layer_type != "full_attention" => vec![],
            false => vec![if old.is_null() { new } else { old }],
        };
        let mut settings = Map::new();
        for part in given.into_iter().filter(|part| !part.is_null()) {
            let Value::Object(part) = part else {
                bail!("rope_scaling or rope_parameters is {part}, expected an object")
            };
            settings.extend(part.clone());
        }
        settings.retain(|_, value| !value.is_null());
        let kind = settings.get("type").cloned().unwrap_or(json!("default"));
        settings.entry("rope_type").or_insert(kind);
        Ok(settings)
    }

    /// Takes each pair's angle per position, for the base `theta`. Returns the scaled ones, and the factor
    /// of the sines and cosines.
    pub fn apply(self, speeds: Vec<f32>, theta: f64) -> (Vec<f32>, f64) {
        let pairs = speeds.len() as f64;
        // A pair is slowed by `factor` to the extent that `share` says.
        let slowed = |factor: f64, share: &dyn Fn(f64, f64) -> f64| {
            let blend = |(pair, &speed): (usize, &f32)| {
                let share = share(pair as f64, speed.into()).clamp(0.0, 1.0);
                (f64::from(speed) * (1.0 - share + share / factor)) as f32
            };
            speeds.iter().enumerate().map(blend).collect()
        };
        match self {
            Self::Default => (speeds, 1.0),
            Self::Linear { factor } => (slowed(factor, &|_, _| 1.0), 1.0),
            Self::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: context,
            } => (slowed(factor, &|_, speed| (high - context * speed / TAU) / (high - low)), 1.0),
            Self::Yarn {
                factor,
                original_max_position_embeddings: context,
                attention_factor,
                beta_fast,
                beta_slow,
                mscale,
                mscale_all_dim,
                truncate,
            } => {
                let pair_with_turns =
                    |turns: f64| pairs * (context / (turns * TAU)).ln() / theta.ln();
                let [mut low, mut high] =
                    [beta_fast.unwrap_or(32.0), beta_slow.unwrap_or(1.0)].map(pair_with_turns);
                if truncate != Some(false) {
                    (low, high) = (low.floor(), high.ceil());
                }
                let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
                let gain = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let usual = mscale
                    .zip(mscale_all_dim)
                    .filter(|&(own, all)| own != 0.0 && all != 0.0)
                    .map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
                let width = if low == high { 1e-3 } else { high - low };
                (slowed(factor, &|pair, _| (pair - low) / width), attention_factor.unwrap_or(usual))
            }
        }
    }
}
