//! From the hidden states of a text's tokens to one vector.

use candle_core::{Result, Tensor};
use candle_fused::ops;

use super::Texts;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pooling {
    First,
    Max,
    Mean,
    /// The sum over the root of the length.
    MeanByRoot,
    /// With the weights 1, 2, 3 and so on.
    WeightedMean,
    Last,
}

/// Each with its name in sentence-transformers, and its flag in older files. Several are joined in this order.
pub(super) const POOLINGS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::MeanByRoot, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

impl Pooling {
    /// From `[tokens, features]` to `[texts, features]`.
    pub fn apply(self, states: &Tensor, texts: &Texts) -> Result<Tensor> {
        let device = states.device();
        match self {
            Self::First => ops::embedding(&texts.rows(|span| span.start, device)?, states),
            Self::Last => ops::embedding(&texts.rows(|span| span.end - 1, device)?, states),
            Self::Max => {
                let largest =
                    texts.spans().map(|span| states.narrow(0, span.start, span.len())?.max(0));
                Tensor::stack(&largest.collect::<Result<Vec<_>>>()?, 0)
            }
            Self::Mean => weighted_sums(states, texts, |_, length| 1.0 / length),
            Self::MeanByRoot => weighted_sums(states, texts, |_, length| 1.0 / length.sqrt()),
            Self::WeightedMean => weighted_sums(states, texts, |place, length| {
                2.0 * place / (length * (length + 1.0))
            }),
        }
    }
}

/// `weight` takes a token's place, which counts from 1, and its text's length.
fn weighted_sums(states: &Tensor, texts: &Texts, weight: fn(f64, f64) -> f64) -> Result<Tensor> {
    let (mut owners, mut weights) = (Vec::new(), Vec::new());
    for (text, &length) in (0u32..).zip(texts.lengths()) {
        owners.resize(owners.len() + length, text);
        weights.extend((1..=length).map(|place| weight(place as f64, length as f64)));
    }
    let (dtype, device) = (states.dtype(), states.device());
    let weights =
        Tensor::new(weights, &candle_core::Device::Cpu)?.to_dtype(dtype)?.to_device(device)?;
    let terms = ops::broadcast_mul(states, &weights.unsqueeze(1)?)?;
    let sums = Tensor::zeros((texts.lengths().len(), states.dim(1)?), dtype, device)?;
    sums.index_add(&Tensor::new(owners, device)?, &terms, 0)
}
