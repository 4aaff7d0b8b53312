//! One block of the decoder: attention and a feed-forward network, each on a residual branch.

use candle_core::{Result, Tensor};
use candle_fused::{Mode, VarBuilder, ops};

use super::attention::{Attention, Past};
use super::config::{Config, LayerConfig};
use super::experts::Experts;
use super::family::Family;
use super::mlp::Mlp;
use super::norm::Norm;
use super::rotary::Angles;
use crate::precision::for_branch;

enum FeedForward {
    Dense(Mlp),
    Sparse(Experts),
}

/// What surrounds the sublayer of a residual branch.
struct Branch {
    norm_before: Option<Norm>,
    norm_after: Option<Norm>,
    dropout: f32,
}

impl Branch {
    fn add_to(
        &self,
        x: &Tensor,
        sublayer: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let normed = for_branch(x)?.apply(&self.norm_before.as_ref())?;
        let mut y = sublayer(&normed)?.apply(&self.norm_after.as_ref())?;
        if candle_fused::mode() == Mode::Training && self.dropout > 0.0 {
            y = ops::dropout(&y, self.dropout)?;
        }
        ops::add(x, &ops::to_dtype(&y, x.dtype())?)
    }
}

pub(super) struct Layer {
    attention: Attention,
    attention_branch: Branch,
    feed_forward: FeedForward,
    feed_forward_branch: Branch,
}

impl Layer {
    pub fn new(config: &Config, layer: LayerConfig, vb: VarBuilder) -> Result<Self> {
        let [input, post_attention, pre_mlp, post_mlp] =
            ["input", "post_attention", "pre_feedforward", "post_feedforward"].map(Some);
        let [attention_norms, mlp_norms] = match config.family {
            Family::Olmo2 => [[None, post_attention], [None, post_mlp]],
            Family::Gemma2 | Family::Gemma3 | Family::Gemma3WithVision => {
                [[input, post_attention], [pre_mlp, post_mlp]]
            }
            _ => [[input, None], [post_attention, None]],
        };
        let norm =
            |name: &str| Norm::new(config, config.hidden_size, vb.pp(format!("{name}_layernorm")));
        let branch = |[before, after]: [Option<&str>; 2]| -> Result<Branch> {
            Ok(Branch {
                norm_before: before.map(norm).transpose()?,
                norm_after: after.map(norm).transpose()?,
                dropout: config.residual_dropout,
            })
        };
        let mlp = vb.pp(if config.family == Family::Mixtral { "block_sparse_moe" } else { "mlp" });
        Ok(Self {
            attention: Attention::new(config, layer.window, vb.pp("self_attn"))?,
            attention_branch: branch(attention_norms)?,
            feed_forward: match layer.experts {
                Some(experts) => FeedForward::Sparse(Experts::new(config, experts, mlp)?),
                None => FeedForward::Dense(Mlp::new(config, config.mlp.width, mlp)?),
            },
            feed_forward_branch: branch(mlp_norms)?,
        })
    }

    pub fn forward(
        &self,
        x: &Tensor,
        angles: Option<&Angles>,
        mask: Option<&Tensor>,
        past: Option<&mut Past>,
    ) -> Result<Tensor> {
        let x =
            self.attention_branch.add_to(x, |x| self.attention.forward(x, angles, mask, past))?;
        self.feed_forward_branch.add_to(&x, |x| match &self.feed_forward {
            FeedForward::Dense(mlp) => x.apply(mlp),
            FeedForward::Sparse(experts) => x.apply(experts),
        })
    }
}
