//! One block of the encoder: attention and a feed-forward network, each added to its input and then normalized.

use candle_core::{Context, Result, Tensor};
use candle_fused::ops::{self, Sdpa};
use candle_fused::{Activation, LayerNorm, Linear, Mode, VarBuilder, layer_norm, linear};

use super::Config;
use super::family::Family;
use crate::precision::for_branch;

pub(super) struct Layer {
    heads: usize,
    projections: [Linear; 3],
    attention_output: Linear,
    attention_end: BranchEnd,
    up: Linear,
    activation: Activation,
    down: Linear,
    feed_forward_end: BranchEnd,
}

struct BranchEnd {
    dropout: f32,
    norm: LayerNorm,
}

impl BranchEnd {
    fn join(&self, stream: &Tensor, branch: &Tensor) -> Result<Tensor> {
        let branch = ops::to_dtype(&dropout(branch, self.dropout)?, stream.dtype())?;
        normalized(&ops::add(stream, &branch)?, &self.norm)
    }
}

impl Layer {
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (names, hidden) = (config.family.layer_names(), config.hidden_size);
        let [q, k, v, output, up, down] = names.linears;
        let square = |name: &str| linear(hidden, hidden, vb.pp(name));
        let end = |name: &str, dropout: f32| -> Result<BranchEnd> {
            Ok(BranchEnd { dropout, norm: layer_norm(hidden, config.norm_eps, vb.pp(name))? })
        };
        let after_attention =
            if config.family == Family::DistilBert { 0.0 } else { config.hidden_dropout };
        Ok(Self {
            heads: config.heads,
            projections: [square(q)?, square(k)?, square(v)?],
            attention_output: square(output)?,
            attention_end: end(names.norms[0], after_attention)?,
            up: linear(hidden, config.mlp_width, vb.pp(up))?,
            activation: config.activation,
            down: linear(config.mlp_width, hidden, vb.pp(down))?,
            feed_forward_end: end(names.norms[1], config.hidden_dropout)?,
        })
    }

    /// `x` is `[1, tokens, features]`. With `rows`, of the shape `[1, count]`, the result has only those tokens.
    pub fn forward(&self, x: &Tensor, attention: &Sdpa, rows: Option<&Tensor>) -> Result<Tensor> {
        let input = for_branch(x)?;
        let [q, k, v] = self
            .projections
            .each_ref()
            .map(|layer| ops::split_heads(&input.apply(layer)?, self.heads));
        let mixed = ops::merge_heads(&attention.forward(&q?, &k?, &v?)?)?;
        let pick = |all: &Tensor| match rows {
            Some(rows) => ops::embedding(rows, &all.squeeze(0)?),
            None => Ok(all.clone()),
        };
        let x =
            self.attention_end.join(&pick(x)?, &pick(&mixed)?.apply(&self.attention_output)?)?;
        let inner = ops::activate(&for_branch(&x)?.apply(&self.up)?, self.activation)?;
        self.feed_forward_end.join(&x, &inner.apply(&self.down)?)
    }
}

/// The residual stream may be in f32 beside weights in bf16.
pub(super) fn normalized(stream: &Tensor, norm: &LayerNorm) -> Result<Tensor> {
    let widened = |parameter: &Tensor| ops::to_dtype(parameter, stream.dtype());
    let bias = norm.bias().context("the norm has no bias")?;
    stream.apply(&LayerNorm::new(widened(norm.weight())?, widened(bias)?, norm.eps()))
}

/// The share that is dropped in the present mode.
pub(super) fn dropped(share: f32) -> f32 {
    if candle_fused::mode() == Mode::Training { share } else { 0.0 }
}

pub(super) fn dropout(x: &Tensor, share: f32) -> Result<Tensor> {
    ops::dropout(x, dropped(share))
}
