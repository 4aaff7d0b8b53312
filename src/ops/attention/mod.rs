//! Attention, a block of queries at a time. With the cap c, or without tanh if there is none, and
//! dropout's factors m:
//!
//! ```text
//! s = c tanh(scale q kᵀ / c) + mask + bias       p = softmax(s)       y = (p m) v
//! dp = (dy vᵀ) m       dbias = p (dp - Σ p dp)       ds = dbias scale (1 - tanh²)
//! dq = ds k       dk = dsᵀ q       dv = (p m)ᵀ dy
//! ```
//!
//! A block holds whole rows of p, so backward makes it again and nothing is saved. A block leaves out
//! the keys that are outside the windows of all its queries. The fused CUDA kernels go a tile of keys at a
//! time instead, and save y and each query's log-sum-exp.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod options;
mod sequences;

use std::ops::Range;

use candle_core::{D, DType, Result, Shape, Tensor};
pub use options::Sdpa;
use sequences::Sequences;

use crate::autograd::Operator;
use crate::base::{Check, Operand};
use crate::ops::dropout::Mask;
use crate::primitives::widened;

const CHECK: Check = Check("sdpa");

struct Attention {
    q: Operand,
    k: Operand,
    v: Operand,
    /// `[batch or 1, heads, queries, keys]`, of the compute type.
    bias: Option<Operand>,
    /// Contiguous, of rank 4 and of the compute type, with size 1 where it broadcasts.
    mask: Option<Tensor>,
    dropout: Option<Mask>,
    /// Only the CPU's kernels take them. The bias and dropout then go by the places in a padded batch.
    sequences: Option<Sequences>,
    /// The output, which the fused CUDA backward reads.
    y: Option<Tensor>,
    /// How many keys a query sees on each side of its place: at most `keys`, and at most `queries`.
    before: usize,
    after: usize,
    scale: f64,
    cap: Option<f64>,
    batch: usize,
    heads: usize,
    kv_heads: usize,
    queries: usize,
    keys: usize,
    dim: usize,
    v_dim: usize,
}

impl Attention {
    /// How many query heads share one head of keys and values.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The most queries and the most keys of one sequence.
    fn longest(&self) -> [usize; 2] {
        self.sequences.as_ref().map_or([self.queries, self.keys], |all| [all.longest; 2])
    }

    /// The same attention, as a batch that is padded on the right.
    fn compose_padded(&self, sequences: &Sequences) -> Result<Tensor> {
        let padded = |x: &Tensor| sequences.padded(&widened(x)?).map(|x| Operand::new(&x));
        let (q, longest) = (padded(&self.q)?, sequences.longest);
        let batch = Self {
            mask: Some(sequences.is_key(&q)?.to_dtype(q.dtype())?.log()?),
            q,
            k: padded(&self.k)?,
            v: padded(&self.v)?,
            bias: self.bias.as_deref().map(Operand::new),
            sequences: None,
            y: None,
            batch: sequences.spans.len(),
            queries: longest,
            keys: longest,
            ..*self
        };
        sequences.packed(&batch.compose()?)?.to_dtype(self.q.dtype())
    }

    /// The keys that this query sees, in whichever sequence.
    fn visible(&self, query: usize) -> Range<usize> {
        let first = (query + self.keys).saturating_sub(self.queries + self.before);
        let end = (query + self.keys + self.after + 1).saturating_sub(self.queries);
        first..end.min(self.keys)
    }

    /// The keys that any of these queries sees.
    fn visible_to_any(&self, queries: &Range<usize>) -> Range<usize> {
        self.visible(queries.start).start..self.visible(queries.end - 1).end
    }

    /// Under `Precision::Bf16`, f32 inputs become bf16 if the fused CUDA kernels then take them.
    fn round_for_fused_kernels(&mut self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if self.q.dtype() == DType::F32
            && crate::primitives::matmul::rounds_to_bf16(self.q.device())
            && self.fused_form_for(DType::BF16).is_some()
        {
            for input in [&mut self.q, &mut self.k, &mut self.v] {
                *input = Operand::new(&crate::ops::cast::to_dtype(input, DType::BF16)?);
            }
        }
        Ok(())
    }

    /// Whether all samples have the same bias.
    fn shares_bias(&self) -> bool {
        self.bias.as_ref().is_some_and(|bias| bias.dims()[0] == 1)
    }

    /// Whether candle-nn's kernels take this call. The one for a single query ignores a mask.
    fn suits_stock(&self) -> bool {
        let Self { queries, keys, dim, v_dim, .. } = *self;
        let suits_form = match queries {
            1 => self.mask.is_none(),
            _ => {
                self.cap.is_none() && queries <= keys && (dim < 512 || self.q.dtype() != DType::F32)
            }
        };
        let suits_heads = dim == v_dim && [32, 64, 72, 80, 96, 128, 256, 512].contains(&dim);
        let has_window = self.before < keys || ![0, queries].contains(&self.after);
        let is_plain = !has_window && self.bias.is_none() && self.dropout.is_none();
        self.q.device().is_metal() && is_plain && self.cap != Some(1.0) && suits_form && suits_heads
    }

    /// The mask's strides over `[batch, heads, queries, keys]`.
    fn mask_strides(&self) -> [usize; 4] {
        let stride =
            |mask: &Tensor, dim: usize| if mask.dims()[dim] == 1 { 0 } else { mask.stride()[dim] };
        std::array::from_fn(|dim| self.mask.as_ref().map_or(0, |mask| stride(mask, dim)))
    }
}

impl Operator for Attention {
    fn name(&self) -> &'static str {
        CHECK.0
    }

    fn inputs(&self) -> Vec<&Operand> {
        [&self.q, &self.k, &self.v].into_iter().chain(&self.bias).collect()
    }

    fn constants(&self) -> Vec<&Tensor> {
        self.mask.iter().chain(&self.y).collect()
    }

    #[cfg(feature = "cuda")]
    fn save(&mut self, output: &Tensor) {
        self.y = self.fused_form().map(|_| output.clone());
    }

    fn output_shape(&self) -> Shape {
        (self.batch, self.heads, self.queries, self.v_dim).into()
    }

    fn working_memory(&self) -> usize {
        self.cpu_memory()
    }

    fn compose(&self) -> Result<Tensor> {
        if let Some(sequences) = &self.sequences {
            return self.compose_padded(sequences);
        }
        let (device, [k, v]) =
            (self.q.device(), [&self.k, &self.v].map(|tensor| widened(tensor)?.contiguous()));
        let grouped = |tensor: Tensor| {
            tensor
                .reshape((self.batch, self.kv_heads, self.group() * self.queries, ()))?
                .contiguous()
        };
        let scores = grouped(widened(&self.q)?)?.matmul(&k?.t()?)?;
        let mut scores =
            (scores.reshape((self.batch, self.heads, self.queries, self.keys))? * self.scale)?;
        if let Some(cap) = self.cap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        for addend in self.mask.iter().chain(self.bias.as_deref()) {
            scores = scores.broadcast_add(addend)?;
        }
        if self.before < self.keys || self.after < self.queries {
            let bounds = |bound: fn(Range<usize>) -> usize| {
                let bounds = (0..self.queries).map(|query| bound(self.visible(query)) as i64);
                Tensor::from_iter(bounds, device)?.unsqueeze(1)
            };
            let keys = Tensor::arange(0, self.keys as i64, device)?;
            let seen = (bounds(|keys| keys.start)?.broadcast_le(&keys)?
                * bounds(|keys| keys.end)?.broadcast_gt(&keys)?)?;
            scores = scores.broadcast_add(&seen.to_dtype(scores.dtype())?.log()?)?;
        }
        let max = scores.detach().max_keepdim(D::Minus1)?;
        let blind = max.eq(f64::NEG_INFINITY)?;
        let weights = scores.broadcast_sub(&blind.where_cond(&max.zeros_like()?, &max)?)?.exp()?;
        let total = (weights.sum_keepdim(D::Minus1)? + blind.to_dtype(max.dtype())?)?;
        let mut weights = weights.broadcast_div(&total)?;
        if let Some(dropout) = self.dropout {
            weights = dropout.compose(&weights)?;
        }
        grouped(weights)?.matmul(&v?)?.reshape(self.output_shape())?.to_dtype(self.q.dtype())
    }

    fn stock(&self) -> Result<Option<Tensor>> {
        if !self.suits_stock() {
            return Ok(None);
        }
        let scores = (self.batch, self.heads, self.queries, self.keys);
        let mask =
            self.mask.as_ref().map(|mask| mask.to_dtype(self.q.dtype())?.broadcast_as(scores));
        let (scale, cap) = (self.scale as f32, self.cap.unwrap_or(1.0) as f32);
        candle_nn::ops::sdpa(
            &self.q,
            &self.k,
            &self.v,
            mask.transpose()?.as_ref(),
            self.after == 0,
            scale,
            cap,
        )
        .map(Some)
    }
}
