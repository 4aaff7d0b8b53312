//! Picks a token from logits, by the rules of transformers' `generate`.

use std::collections::BTreeSet;

use candle_core::{DType, Error, Result, Tensor, bail};
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::StdRng;

/// How tokens are picked. The default takes the likeliest. The rules apply in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Above 1, it makes each token less likely that the text has already.
    pub repetition_penalty: f64,
    /// What the logits are divided by. With 0, the likeliest token is taken.
    pub temperature: f64,
    /// Only so many of the likeliest tokens are drawn from. With 0, all are.
    pub top_k: usize,
    /// Of those, only the fewest are drawn from that have this share of the probability.
    pub top_p: f64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { repetition_penalty: 1.0, temperature: 0.0, top_k: 0, top_p: 1.0 }
    }
}

/// Draws tokens from a stream of random numbers of its own.
#[derive(Clone, Debug)]
pub struct Sampler {
    sampling: Sampling,
    random: StdRng,
}

impl Sampler {
    /// The same seed gives the same tokens for the same logits.
    pub fn new(sampling: Sampling, seed: u64) -> Result<Self> {
        let Sampling { repetition_penalty: penalty, temperature, top_p, .. } = sampling;
        if !(penalty > 0.0 && penalty.is_finite()) {
            bail!("the repetition penalty is {penalty}, expected a number above 0")
        }
        if !(temperature >= 0.0 && temperature.is_finite()) {
            bail!("the temperature is {temperature}, expected 0 or more")
        }
        if !(0.0..=1.0).contains(&top_p) {
            bail!("top-p is {top_p}, expected a number from 0 to 1")
        }
        Ok(Self { sampling, random: StdRng::seed_from_u64(seed) })
    }

    /// The token after `text`, for the vector of its logits.
    pub fn pick(&mut self, logits: &Tensor, text: &[u32]) -> Result<u32> {
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        let mut ranked = self.penalized(logits, text)?;
        let count = match top_k {
            _ if temperature == 0.0 => 1,
            0 => ranked.len(),
            _ => top_k.min(ranked.len()),
        };
        let likeliest_first =
            |a: &(u32, f64), b: &(u32, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        ranked.select_nth_unstable_by(count - 1, likeliest_first);
        ranked.truncate(count);
        ranked.sort_unstable_by(likeliest_first);
        let (likeliest, largest) = ranked[0];
        if count == 1 {
            return Ok(likeliest);
        }

        let weights = ranked.iter().map(|(_, logit)| ((logit - largest) / temperature).exp());
        let (mut lacking, mut kept) = (top_p * weights.clone().sum::<f64>(), Vec::new());
        for weight in weights {
            kept.push(weight);
            lacking -= weight;
            if lacking <= 0.0 {
                break;
            }
        }
        Ok(ranked[WeightedIndex::new(kept).map_err(Error::msg)?.sample(&mut self.random)].0)
    }

    /// Each token with its logit.
    fn penalized(&self, logits: &Tensor, text: &[u32]) -> Result<Vec<(u32, f64)>> {
        let mut logits: Vec<f64> =
            logits.to_dtype(DType::F32)?.to_vec1::<f32>()?.into_iter().map(f64::from).collect();
        if logits.is_empty() || !logits.iter().all(|logit| logit.is_finite()) {
            bail!("the logits are NaN or infinite; check the model's weights")
        }
        let penalty = self.sampling.repetition_penalty;
        for &token in BTreeSet::from_iter(text) {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
            }
        }
        Ok((0..).zip(logits).collect())
    }
}
