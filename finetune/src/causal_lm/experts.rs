//! A mixture of experts: each token goes through the few MLPs that a router picks for it.

use candle_core::{DType, Module, Result, Tensor};
use candle_fused::{Linear, VarBuilder, linear_no_bias, ops};

use super::config::{Config, ExpertsConfig};
use super::mlp::Mlp;
use crate::precision::wide;

pub(super) struct Experts {
    config: ExpertsConfig,
    router: Linear,
    experts: Vec<Mlp>,
}

impl Experts {
    pub fn new(model: &Config, config: ExpertsConfig, vb: VarBuilder) -> Result<Self> {
        let expert = |at: usize| Mlp::new(model, config.width, vb.pp("experts").pp(at));
        Ok(Self {
            config,
            router: linear_no_bias(model.hidden_size, config.count, vb.pp("gate"))?,
            experts: (0..config.count).map(expert).collect::<Result<_>>()?,
        })
    }

    /// The experts of each token in turn, and their weights as `[tokens, per_token]`.
    fn route(&self, tokens: &Tensor) -> Result<(Vec<u32>, Tensor)> {
        let ExpertsConfig { count, per_token, normalizes, .. } = self.config;
        let logits = tokens.apply(&self.router)?.to_dtype(wide(tokens.dtype()))?;
        let mut choices = Vec::new();
        for row in logits.detach().to_dtype(DType::F32)?.to_vec2::<f32>()? {
            let mut ranked: Vec<u32> = (0..count as u32).collect();
            ranked.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
            choices.extend(&ranked[..per_token]);
        }
        let chosen = Tensor::from_slice(&choices, ((), per_token), tokens.device())?;
        let weights = match normalizes {
            true => ops::softmax_last_dim(&logits.gather(&chosen, 1)?)?,
            false => ops::softmax_last_dim(&logits)?.gather(&chosen, 1)?,
        };
        Ok((choices, weights.to_dtype(tokens.dtype())?))
    }
}

impl Module for Experts {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (tokens, per_token) = (x.flatten_to(1)?, self.config.per_token);
        let (choices, weights) = self.route(&tokens)?;

        // Sorted by expert, each one's tokens lie together. `places` leads back to the tokens' order.
        let mut order: Vec<usize> = (0..choices.len()).collect();
        order.sort_by_key(|&choice| choices[choice]);
        let (mut places, mut loads) = (vec![0; order.len()], vec![0; self.experts.len()]);
        for (place, &choice) in order.iter().enumerate() {
            places[choice] = place as u32;
            loads[choices[choice] as usize] += 1;
        }
        let rows = order.iter().map(|choice| (choice / per_token) as u32);
        let sorted = ops::embedding(&Tensor::from_iter(rows, x.device())?, &tokens)?;

        let (mut outputs, mut start) = (Vec::new(), 0);
        for (expert, load) in self.experts.iter().zip(loads) {
            // As in transformers, an idle expert gets a gradient of zeros, so that AdamW still steps it.
            if load > 0 || candle_fused::is_grad_enabled() {
                outputs.push(sorted.narrow(0, start, load)?.apply(expert)?);
            }
            start += load;
        }
        let places = Tensor::from_vec(places, weights.shape(), x.device())?;
        let outputs = ops::embedding(&places, &Tensor::cat(&outputs, 0)?)?;
        outputs.broadcast_mul(&weights.unsqueeze(2)?)?.sum(1)?.reshape(x.shape())
    }
}
