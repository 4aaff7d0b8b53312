//! How much memory the decoder takes, from its config alone.

use super::config::{Config, LayerConfig};
use super::family::Family;
use crate::footprint::Footprint;

impl Config {
    /// What its weights and activations add up to.
    pub fn footprint(&self) -> Footprint {
        let (attention, hidden) = (self.attention, self.hidden_size);
        let [q, kv] = [attention.heads, attention.kv_heads].map(|heads| heads * attention.head_dim);
        let mut matrices = vec![([self.vocab_size, hidden], if self.is_tied { 1.0 } else { 2.0 })];
        let mut values_per_rank = 0.0;
        for layer in &self.layers {
            let (width, mlps) =
                layer.experts.map_or((self.mlp.width, 1), |all| (all.width, all.count));
            let projections = [([q, hidden], 1.0), ([kv, hidden], 2.0), ([hidden, q], 1.0)];
            let mlp = [([width, hidden], 2.0 * mlps as f64), ([hidden, width], mlps as f64)];
            let has_experts = matches!(self.family, Family::Mixtral | Family::Qwen3Moe);
            for ([rows, columns], count) in
                projections.iter().chain(mlp.iter().filter(|_| !has_experts))
            {
                values_per_rank += (rows + columns) as f64 * count;
            }
            matrices.extend(projections.into_iter().chain(mlp));
        }
        Footprint {
            matrices,
            values_per_rank,
            saved_by_layers: self
                .layers
                .iter()
                .map(|layer| self.saved_by(layer, [q, kv]))
                .collect(),
            copies_of_logits: if self.logit_cap.is_some() { 6.0 } else { 2.5 },
            vocab_size: self.vocab_size,
            hidden_size: hidden,
        }
    }

    fn saved_by(&self, layer: &LayerConfig, [q, kv]: [usize; 2]) -> f64 {
        let (family, hidden) = (self.family, self.hidden_size);
        // Each norm's input, and the inputs of the two branches' first matmuls.
        let stream = if family == Family::Gemma2 || family.is_gemma3() { 6 } else { 4 };
        let has_norms = matches!(family, Family::Qwen3 | Family::Qwen3Moe | Family::Olmo2)
            || family.is_gemma3();
        let attention = 2 * q + 2 * kv + if has_norms { q + kv } else { 0 };
        // The gate, what it multiplies, and their product.
        let mlp = match layer.experts {
            Some(experts) => experts.per_token * (3 * experts.width + 4 * hidden),
            None => 3 * self.mlp.width,
        };
        (stream * hidden + attention + mlp) as f64
    }
}
