//! Predicts one token after another, and computes each position only once.

use candle_core::{Result, Tensor};
use candle_fused::{evaluating, no_grad};

use super::{Cache, CausalLm, Pass};

/// The tokens that a model has last read, with their keys and values. It starts empty, and belongs to one model.
#[derive(Clone, Debug, Default)]
pub struct Seen {
    tokens: Vec<u32>,
    cache: Cache,
}

impl Seen {
    /// How many of `tokens` need no pass. The last always does, for its logits.
    pub fn shared_with(&self, tokens: &[u32]) -> usize {
        let earlier = &tokens[..tokens.len().saturating_sub(1)];
        self.tokens.iter().zip(earlier).take_while(|(own, other)| own == other).count()
    }

    fn truncate(&mut self, len: usize) -> Result<()> {
        let mut cache = if len == 0 { Cache::default() } else { self.cache.clone() };
        for past in cache.layers.iter_mut().flatten().flatten() {
            *past = past.narrow(2, 0, len)?;
        }
        self.cache = Cache { len, ..cache };
        self.tokens.truncate(len);
        Ok(())
    }
}

impl CausalLm {
    /// The logits of the token after `tokens`, as a vector. The start that those share with `seen` is not computed
    /// again, and `seen` then holds them all.
    pub fn next_logits(&self, tokens: &[u32], seen: &mut Seen) -> Result<Tensor> {
        // Where LongRoPE turns to its other factors, the cached keys no longer fit.
        let rotary = &self.config.rotaries[0];
        let fits = rotary.speeds(tokens.len()) == rotary.speeds(seen.tokens.len());
        seen.truncate(if fits { seen.shared_with(tokens) } else { 0 })?;

        let new = &tokens[seen.tokens.len()..];
        let ids = Tensor::new(new, self.device())?.unsqueeze(0)?;
        no_grad(|| {
            let pass = Pass { cache: Some(&mut seen.cache), ..Pass::default() };
            let hidden = evaluating(|| self.hidden_states(&ids, pass))?;
            seen.tokens.extend(new);
            self.logits(&hidden.narrow(1, new.len() - 1, 1)?)?.flatten_all()
        })
    }

    /// The likeliest token each time, until one of `stops`, `count` tokens, or the model's limit.
    pub fn generate(&self, prompt: &[u32], count: usize, stops: &[u32]) -> Result<Vec<u32>> {
        let (mut tokens, mut seen) = (prompt.to_vec(), Seen::default());
        while tokens.len() < prompt.len().saturating_add(count).min(self.config.max_length()) {
            let next = self.next_logits(&tokens, &mut seen)?.argmax(0)?.to_scalar()?;
            if stops.contains(&next) {
                break;
            }
            tokens.push(next);
        }
        Ok(tokens.split_off(prompt.len()))
    }
}
