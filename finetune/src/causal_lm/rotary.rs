//! Rotary embeddings: their speeds, and their angles at some positions.

use candle_core::{D, Error, Result, Tensor, bail};
use candle_fused::pretrained::RopeScaling;
use candle_fused::rotary_emb;
use serde::Deserialize;
use serde_json::Value;

use super::family::Family;
use crate::keys::{Keys, LENGTH};
use crate::precision::wide;

const CONTEXT: &str = "original_max_position_embeddings";

#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    /// The base of the periods, and how those were slowed, unless by LongRoPE.
    pub theta: f64,
    pub scaling: Option<RopeScaling>,
    /// Each pair's angle per position.
    speeds: Vec<f32>,
    /// LongRoPE has other speeds for a sequence of more than so many tokens.
    pub long: Option<(usize, Vec<f32>)>,
    /// The factor of the sines and cosines.
    pub gain: f64,
}

impl Rotary {
    pub(super) fn read(
        family: Family,
        keys: &Keys,
        layer_type: &str,
        head_dim: usize,
    ) -> Result<Self> {
        let settings = RopeScaling::settings(
            keys.get("rope_scaling"),
            keys.get("rope_parameters"),
            layer_type,
        )?;
        let mut settings = Value::from(settings);
        let theta_key =
            if layer_type == "full_attention" { "rope_theta" } else { "rope_local_base_freq" };
        for (key, outer) in [
            ("rope_theta", theta_key),
            ("partial_rotary_factor", "partial_rotary_factor"),
            (CONTEXT, "max_position_embeddings"),
        ] {
            if settings[key].is_null() {
                settings[key] = keys.get(outer).clone();
            }
        }
        if !keys.get(CONTEXT).is_null() {
            settings[CONTEXT] = keys.get(CONTEXT).clone();
        }
        let max_length = keys.size("max_position_embeddings", LENGTH)?;
        Self::new(family, &settings, head_dim, max_length).map_err(|error| {
            Error::msg(format!("the rotary embedding (rope_parameters, rope_scaling): {error}"))
        })
    }

    fn new(family: Family, json: &Value, head_dim: usize, max_length: usize) -> Result<Self> {
        let settings = &Keys::new(json);
        let positive = |key: &str| settings.optional(key, |key| settings.positive(key));
        let (theta, factor) = (settings.positive("rope_theta")?, positive("factor")?);
        let share = positive("partial_rotary_factor")?.unwrap_or(1.0);
        if share > 1.0 || share < 1.0 && family != Family::Phi3 {
            return Err(settings.complaint("partial_rotary_factor", "1"));
        }
        let dim = (head_dim as f64 * share) as usize;
        if dim == 0 || !dim.is_multiple_of(2) {
            bail!(
                "the rotary embedding covers {dim} of a head's {head_dim} dimensions, expected an even number; check partial_rotary_factor, head_dim, hidden_size and num_attention_heads"
            )
        }
        // In f32, as transformers has them.
        let periods = (0..dim).step_by(2).map(|at| theta.powf(at as f64 / dim as f64) as f32);
        let kind = settings.get("rope_type");
        if kind != "longrope" && !(family == Family::Phi3 && (kind == "su" || kind == "yarn")) {
            let scaling = RopeScaling::deserialize(json).map_err(Error::msg)?;
            let (speeds, gain) = scaling.apply(periods.map(f32::recip).collect(), theta);
            if !gain.is_finite() || speeds.iter().any(|speed| !speed.is_finite()) {
                bail!("its settings give angles that are not finite")
            }
            return Ok(Self { theta, scaling: Some(scaling), speeds, long: None, gain });
        }

        let slowed_by = |key: &str| match Vec::<f32>::deserialize(settings.get(key)) {
            Ok(factors)
                if factors.len() == dim / 2 && factors.iter().all(|&factor| factor > 0.0) =>
            {
                Ok(periods
                    .clone()
                    .zip(factors)
                    .map(|(period, factor)| 1.0 / (factor * period))
                    .collect())
            }
            _ => Err(settings.complaint(key, &format!("{} numbers above 0", dim / 2))),
        };
        let context = settings.size(CONTEXT, 2..=*LENGTH.end())?;
        let factor = factor.unwrap_or(max_length as f64 / context as f64).max(1.0);
        Ok(Self {
            theta,
            scaling: None,
            speeds: slowed_by("short_factor")?,
            long: Some((context, slowed_by("long_factor")?)),
            gain: positive("attention_factor")?
                .unwrap_or((1.0 + factor.ln() / (context as f64).ln()).sqrt()),
        })
    }

    /// The speeds in a sequence of this length.
    pub fn speeds(&self, length: usize) -> &[f32] {
        match &self.long {
            Some((context, speeds)) if length > *context => speeds,
            _ => &self.speeds,
        }
    }

    /// The angles at `positions`, which have the shape `dims`, for heads with the dtype and device of `like`.
    pub(super) fn angles(
        &self,
        positions: &[u32],
        dims: &[usize],
        like: &Tensor,
    ) -> Result<Angles> {
        let speeds = self.speeds(positions.iter().max().map_or(0, |&last| last as usize + 1));
        let angles: Vec<f32> = positions
            .iter()
            .flat_map(|&at| speeds.iter().map(move |speed| at as f32 * speed))
            .collect();
        let table = |wave: fn(f32) -> f32| {
            let values = angles.iter().map(|&angle| wave(angle) * self.gain as f32).collect();
            let table = Tensor::from_vec(values, [dims, &[speeds.len()]].concat(), like.device())?;
            table.to_dtype(wide(like.dtype()))
        };
        Ok(Angles { cos: table(f32::cos)?, sin: table(f32::sin)? })
    }
}

#[derive(Clone)]
pub(super) struct Angles {
    cos: Tensor,
    sin: Tensor,
}

impl Angles {
    /// Rotates `[batch, heads, positions, features]`. Features past the angles' pairs stay as they are.
    pub fn rotate(&self, heads: &Tensor) -> Result<Tensor> {
        let (rotated, all) = (2 * self.cos.dim(D::Minus1)?, heads.dim(3)?);
        if rotated == all {
            return rotary_emb::rope(heads, &self.cos, &self.sin);
        }
        let first = rotary_emb::rope(&heads.narrow(3, 0, rotated)?, &self.cos, &self.sin)?;
        Tensor::cat(&[first, heads.narrow(3, rotated, all - rotated)?], 3)
    }
}
