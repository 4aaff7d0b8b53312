//! Attention's options, and the checks of a call.

use candle_core::{DType, Result, Tensor, bail};

use super::{Attention, CHECK, Sequences};
use crate::autograd;
use crate::base::{Operand, compute_dtype, require};
use crate::ops::cast::to_dtype;
use crate::ops::dropout::Mask;
use crate::primitives::{converted, copy_of, require_room, untracked, widened};

/// [`sdpa`](crate::ops::sdpa) with options: `dropout(softmax(cap(q kᵀ * scale) + mask + bias)) v`.
///
/// The last query stands at the last key, and each earlier query one key earlier, as a KV cache
/// needs. A query that sees no key gives zeros.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fused::ops::Sdpa;
///
/// let x = Tensor::randn(0f32, 1.0, (2, 4, 3, 8), &Device::Cpu)?;
/// let is_token = Tensor::new(&[[1u8, 1, 1], [1, 1, 0]], &Device::Cpu)?.reshape((2, 1, 1, 3))?;
/// let y = Sdpa::new().causal(true).mask(&is_token).dropout(0.1).forward(&x, &x, &x)?;
/// assert_eq!(y.dims(), x.dims());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Sdpa {
    scale: Option<f64>,
    causal: bool,
    window: Option<(usize, usize)>,
    cap: Option<f64>,
    dropout: f32,
    mask: Option<Tensor>,
    bias: Option<Tensor>,
    lengths: Option<Vec<usize>>,
}

impl Sdpa {
    /// Every query sees every key, and the scale is `1 / sqrt(dim)`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the factor of `q kᵀ`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides the keys after each query's place.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// A query sees only the key at its place, and so many `before` and `after` it. The time then grows
    /// with the window, not with the keys. transformers' `sliding_window` of n is `window(n - 1, 0)`.
    pub fn window(self, before: usize, after: usize) -> Self {
        Self { window: Some((before, after)), ..self }
    }

    /// Turns each scaled score `s` into `cap * tanh(s / cap)`.
    pub fn softcap(self, cap: impl Into<Option<f64>>) -> Self {
        Self { cap: cap.into(), ..self }
    }

    /// Drops this share of the weights, in any mode, with the mask that
    /// [`dropout`](crate::ops::dropout()) would draw for `[batch, heads, queries, keys]`.
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// A constant that broadcasts to `[batch, heads, queries, keys]`. Floats are added to the scores.
    /// Of u8, u32 or i64, a 0 hides its key and any other value shows it.
    pub fn mask<'a>(self, mask: impl Into<Option<&'a Tensor>>) -> Self {
        Self { mask: mask.into().cloned(), ..self }
    }

    /// Floats that are added like a mask and get a gradient, such as T5's relative positions. They are
    /// written out for every head, query and key, and for every sample unless the samples share them.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// Takes a batch of 1 as sequences of these lengths that lie end to end, each of which attends only to
    /// itself, as FlashAttention's `varlen` functions do.
    ///
    /// The result is that of a batch which is padded on the right, with the same dropout. A bias is shared by
    /// all the sequences, and broadcasts to `[1, heads, longest, longest]`. There can be no mask. The CPU
    /// computes no padding. Other devices pad within this call.
    pub fn sequences(self, lengths: &[usize]) -> Self {
        Self { lengths: Some(lengths.to_vec()), ..self }
    }

    /// `q` is `[batch, heads, queries, dim]`, `k` is `[batch, kv_heads, keys, dim]` and `v` is
    /// `[batch, kv_heads, keys, v_dim]`, where `kv_heads` divides `heads`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        require_matching(q, k, v)?;
        let ((batch, heads, queries, dim), (_, kv_heads, keys, v_dim)) = (q.dims4()?, v.dims4()?);
        let scale = self.scale.unwrap_or(1.0 / (dim.max(1) as f64).sqrt());
        CHECK.finite("scale", scale)?;
        if let Some(cap) = self.cap {
            require!(
                CHECK,
                cap > 0.0 && cap.is_finite(),
                "softcapping is {cap}, expected a finite number above 0"
            );
        }
        Mask::require_share(CHECK, "dropout", self.dropout)?;
        let mut scores = [batch, heads, queries, keys];
        let sequences = self.lengths.as_ref().map(|all| Sequences::new(all, scores)).transpose()?;
        if let Some(sequences) = &sequences {
            require!(
                CHECK,
                self.mask.is_none(),
                "both `sequences` and `mask` are set, expected only one of the two"
            );
            scores = [batch, heads, sequences.longest, sequences.longest];
            self.bias.iter().try_for_each(|bias| broadcast("bias", bias, scores).map(drop))?;
            if !q.device().is_cpu() && q.elem_count() > 0 && v.elem_count() > 0 {
                return self.forward_padded(sequences, [q, k, v]);
            }
        }
        let mask = self.mask.as_ref().map(|mask| compact(mask, q, scores)).transpose()?;
        let bias = self.bias.as_ref().map(|bias| written_out(bias, q, scores)).transpose()?;
        let drops = self.dropout > 0.0 && !scores.contains(&0);
        let dropout = drops.then(|| Mask::next(self.dropout, q.device()));
        let (before, after) = self.window.unwrap_or((keys, queries));
        let mut op = Attention {
            q: Operand::new(q),
            k: Operand::new(k),
            v: Operand::new(v),
            bias: bias.as_ref().map(Operand::new),
            mask,
            dropout,
            sequences,
            y: None,
            before: before.min(keys),
            after: if self.causal { 0 } else { after.min(queries) },
            scale,
            cap: self.cap,
            batch,
            heads,
            kv_heads,
            queries,
            keys,
            dim,
            v_dim,
        };
        op.round_for_fused_kernels()?;
        let y = to_dtype(&autograd::apply(op)?, q.dtype())?;
        dropout.into_iter().for_each(Mask::use_up);
        Ok(y)
    }

    fn forward_padded(&self, sequences: &Sequences, inputs: [&Tensor; 3]) -> Result<Tensor> {
        let [q, k, v] = inputs.map(|x| sequences.padded(x));
        let mask = Some(sequences.is_key(inputs[0])?);
        let y = Self { mask, lengths: None, ..self.clone() }.forward(&q?, &k?, &v?)?;
        sequences.packed(&y)
    }
}

fn require_matching(q: &Tensor, k: &Tensor, v: &Tensor) -> Result<()> {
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
    Ok(())
}

fn broadcast(name: &str, tensor: &Tensor, scores: [usize; 4]) -> Result<Tensor> {
    let Ok(view) = tensor.broadcast_as(&scores) else {
        bail!(
            "{}: {name} has shape {:?}, expected one that broadcasts to {scores:?}",
            CHECK.0,
            tensor.dims()
        )
    };
    Ok(view)
}

/// What the mask adds to the scores, without the copies that broadcasting would make.
fn compact(mask: &Tensor, q: &Tensor, scores: [usize; 4]) -> Result<Tensor> {
    let is_boolean = matches!(mask.dtype(), DType::U8 | DType::U32 | DType::I64);
    if is_boolean {
        CHECK.size("mask", mask.dims())?;
        CHECK.device("mask", mask, q)?;
    } else {
        CHECK.constant("mask", mask, q)?;
    }
    let mut compact = broadcast("mask", &mask.detach(), scores)?;
    if scores.contains(&0) {
        return Ok(compact);
    }
    for dim in 0..4 {
        if compact.stride()[dim] == 0 {
            compact = compact.narrow(dim, 0, 1)?;
        }
    }
    let wide = compute_dtype(q.dtype());
    if is_boolean {
        require_room(3 * compact.elem_count(), wide, q.device())?;
        return compact.ne(0u8)?.to_dtype(wide)?.log();
    }
    let wide = converted(&compact, wide)?;
    Ok(if wide.is_contiguous() { wide } else { untracked(copy_of(&wide)?, wide.shape()) })
}

/// The bias as `[batch or 1, heads, queries, keys]` of the compute type. Candle sums its gradient back.
fn written_out(bias: &Tensor, q: &Tensor, mut scores: [usize; 4]) -> Result<Tensor> {
    CHECK.parameter("bias", bias, q)?;
    broadcast("bias", bias, scores)?;
    scores[0] = if bias.rank() == 4 { bias.dims()[0] } else { 1 };
    CHECK.size("bias", &scores)?;
    let wide = widened(&autograd::as_recorded(bias))?;
    if wide.dims() == scores { Ok(wide) } else { wide.broadcast_as(&scores) }
}
