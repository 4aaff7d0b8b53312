//! What a `config.json` says and stock's `Config` has no field for. It reaches a model while that is built.

use std::cell::Cell;
use std::f64::consts::TAU;

use candle_nn::Activation;
use serde::Deserialize;

/// The defaults are what stock assumes.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Extras {
    #[serde(skip)]
    pub rope: RopeScaling,
    pub head_dim: Option<usize>,
    pub hidden_act: Option<Activation>,
    pub attention_bias: bool,
    pub mlp_bias: bool,
}

thread_local! {
    static CURRENT: Cell<Extras> = Cell::default();
}

pub fn extras() -> Extras {
    CURRENT.get()
}

impl Extras {
    pub fn enter<T>(self, build: impl FnOnce() -> T) -> T {
        struct Restore(Extras);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        build()
    }
}

/// How a model slows its rotary embedding down, for a longer context.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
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
    /// Each pair's angle per position, and the factor of the sines and cosines.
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
                    .map_or(gain(1.0), |(own, all)| gain(own) / gain(all));
                let width = if low == high { 1e-3 } else { high - low };
                (slowed(factor, &|pair, _| (pair - low) / width), attention_factor.unwrap_or(usual))
            }
        }
    }
}
