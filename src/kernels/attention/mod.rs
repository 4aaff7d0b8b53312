//! Attention, a block of queries at a time. With the cap c, or without tanh if there is none:
//!
//! ```text
//! s = c tanh(scale q kᵀ / c) + mask       p = softmax(s)       y = p v
//! dp = dy vᵀ       ds = p (dp - Σ p dp) scale (1 - tanh²)      dq = ds k      dk = dsᵀ q      dv = pᵀ dy
//! ```
//!
//! A block holds whole rows of p, so backward makes it again and nothing is saved. Under a causal
//! mask a block leaves out the keys that none of its queries sees.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{D, DType, Result, Shape, Tensor};

use crate::base::{Check, Operand, compute_dtype, require};
use crate::op::{self, Operator};
use crate::primitives::{converted, copy_of, untracked, widened};

const CHECK: Check = Check("sdpa");

struct Attention {
    q: Operand,
    k: Operand,
    v: Operand,
    /// Contiguous, of rank 4 and of the compute type, with size 1 where it broadcasts.
    mask: Option<Tensor>,
    causal: bool,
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

pub(crate) fn attention(
    [q, k, v]: [&Tensor; 3],
    mask: Option<&Tensor>,
    causal: bool,
    scale: f64,
    softcapping: f64,
) -> Result<Tensor> {
    CHECK.float("q", q)?;
    for (name, tensor) in [("q", q), ("k", k), ("v", v)] {
        CHECK.operand(name, tensor, q)?;
        require!(
            CHECK,
            tensor.rank() == 4,
            "{name} has shape {:?}, expected [batch, heads, length, dim]",
            tensor.dims()
        );
    }
    let ((batch, heads, queries, dim), (_, kv_heads, keys, _), v_dim) =
        (q.dims4()?, k.dims4()?, v.dim(3)?);
    CHECK.shape("k", k, &[batch, kv_heads, keys, dim])?;
    CHECK.shape("v", v, &[batch, kv_heads, keys, v_dim])?;
    CHECK.size("the output", &[batch, heads, queries, v_dim])?;
    require!(
        CHECK,
        heads.is_multiple_of(kv_heads),
        "k has {kv_heads} heads, expected a divisor of the {heads} of q"
    );
    require!(
        CHECK,
        dim > 0 || v.elem_count() == 0,
        "q has shape {:?}, expected a last dimension of 1 or more",
        q.dims()
    );
    require!(CHECK, scale.is_finite(), "scale is {scale}, expected a finite number");
    require!(
        CHECK,
        softcapping > 0.0 && softcapping.is_finite(),
        "softcapping is {softcapping}, expected a finite number above 0; 1 means no cap"
    );
    let mask = mask.map(|mask| compact(mask, q, [batch, heads, queries, keys])).transpose()?;
    let ([q, k, v], cap) =
        ([q, k, v].map(Operand::new), (softcapping != 1.0).then_some(softcapping));
    op::apply(Attention {
        q,
        k,
        v,
        mask,
        causal,
        scale,
        cap,
        batch,
        heads,
        kv_heads,
        queries,
        keys,
        dim,
        v_dim,
    })
}

/// The mask without the copies that broadcasting would make.
fn compact(mask: &Tensor, q: &Tensor, scores: [usize; 4]) -> Result<Tensor> {
    CHECK.constant("mask", mask, q)?;
    let Ok(mut compact) = mask.detach().broadcast_as(&scores) else {
        candle_core::bail!(
            "{}: mask has shape {:?}, expected one that broadcasts to {scores:?}",
            CHECK.0,
            mask.dims()
        )
    };
    if scores.contains(&0) {
        return Ok(compact);
    }
    for dim in 0..4 {
        if compact.stride()[dim] == 0 {
            compact = compact.narrow(dim, 0, 1)?;
        }
    }
    let wide = converted(&compact, compute_dtype(q.dtype()))?;
    Ok(if wide.is_contiguous() { wide } else { untracked(copy_of(&wide)?, wide.shape()) })
}

impl Attention {
    /// How many query heads share one head of keys and values.
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// How many keys, from the first on, this query sees.
    fn visible(&self, query: usize) -> usize {
        if self.causal { (query + 1 + self.keys).saturating_sub(self.queries) } else { self.keys }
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
        self.q.device().is_metal() && suits_form && suits_heads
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
        vec![&self.q, &self.k, &self.v]
    }

    fn constants(&self) -> Vec<&Tensor> {
        self.mask.iter().collect()
    }

    fn output_shape(&self) -> Shape {
        (self.batch, self.heads, self.queries, self.v_dim).into()
    }

    fn working_memory(&self) -> usize {
        self.cpu_memory()
    }

    fn compose(&self) -> Result<Tensor> {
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
        if let Some(mask) = &self.mask {
            scores = scores.broadcast_add(mask)?;
        }
        if self.causal {
            let visible = Tensor::from_iter(
                (0..self.queries).map(|query| self.visible(query) as i64),
                device,
            )?;
            let seen = visible.unsqueeze(1)?.broadcast_gt(&Tensor::arange(
                0,
                self.keys as i64,
                device,
            )?)?;
            scores = scores.broadcast_add(&seen.to_dtype(scores.dtype())?.log()?)?;
        }
        let max = scores.detach().max_keepdim(D::Minus1)?;
        let blind = max.eq(f64::NEG_INFINITY)?;
        let weights = scores.broadcast_sub(&blind.where_cond(&max.zeros_like()?, &max)?)?.exp()?;
        let total = (weights.sum_keepdim(D::Minus1)? + blind.to_dtype(max.dtype())?)?;
        grouped(weights.broadcast_div(&total)?)?
            .matmul(&v?)?
            .reshape(self.output_shape())?
            .to_dtype(self.q.dtype())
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
            self.causal,
            scale,
            cap,
        )
        .map(Some)
    }
}
