//! Causal self-attention, with grouped keys and values.

use candle_core::{Result, Tensor};
use candle_fused::ops::{self, Sdpa};
use candle_fused::{Linear, Mode, VarBuilder, linear_b};

use super::config::{AttentionConfig, Config};
use super::family::Family;
use super::norm::Norm;
use super::rotary::Angles;

/// The keys and values of a layer's earlier positions.
pub(super) type Past = Option<[Tensor; 2]>;

enum Projections {
    Separate([Linear; 3]),
    /// Phi-3 has the queries, keys and values side by side.
    Joined(Linear),
}

pub(super) struct Attention {
    config: AttentionConfig,
    window: Option<usize>,
    projections: Projections,
    /// Norms of the queries and the keys: over all heads together, or over each head.
    joint_norms: [Option<Norm>; 2],
    head_norms: [Option<Norm>; 2],
    output: Linear,
}

impl Attention {
    pub fn new(model: &Config, window: Option<usize>, vb: VarBuilder) -> Result<Self> {
        let (config, hidden) = (model.attention, model.hidden_size);
        let [q, kv] = [config.heads, config.kv_heads].map(|heads| heads * config.head_dim);
        let project = |name: &str, size| linear_b(hidden, size, config.has_qkv_bias, vb.pp(name));
        let projections = match model.family {
            Family::Phi3 => Projections::Joined(project("qkv_proj", q + 2 * kv)?),
            _ => Projections::Separate([
                project("q_proj", q)?,
                project("k_proj", kv)?,
                project("v_proj", kv)?,
            ]),
        };
        let norms = |are_wanted: bool, q: usize, k: usize| -> Result<_> {
            let norm = |name: &str, size| {
                are_wanted.then(|| Norm::new(model, size, vb.pp(name))).transpose()
            };
            Ok([norm("q_norm", q)?, norm("k_norm", k)?])
        };
        let norms_each_head =
            matches!(model.family, Family::Qwen3 | Family::Qwen3Moe) || model.family.is_gemma3();
        Ok(Self {
            config,
            window,
            projections,
            joint_norms: norms(model.family == Family::Olmo2, q, kv)?,
            head_norms: norms(norms_each_head, config.head_dim, config.head_dim)?,
            output: linear_b(q, hidden, config.has_output_bias, vb.pp("o_proj"))?,
        })
    }

    pub fn forward(
        &self,
        x: &Tensor,
        angles: Option<&Angles>,
        mask: Option<&Tensor>,
        past: Option<&mut Past>,
    ) -> Result<Tensor> {
        let AttentionConfig { heads, kv_heads, scale, cap, dropout, .. } = self.config;
        let [q, k, v] = self.project(x)?;
        let prepare = |x: Tensor, heads: usize, which: usize| {
            let x = ops::split_heads(&x.apply(&self.joint_norms[which].as_ref())?, heads)?;
            let x = x.apply(&self.head_norms[which].as_ref())?;
            angles.map_or(Ok(x.clone()), |angles| angles.rotate(&x))
        };
        let q = prepare(q, heads, 0)?;
        let (mut k, mut v) = (prepare(k, kv_heads, 1)?, ops::split_heads(&v, kv_heads)?);
        if let Some(past) = past {
            if let Some([earlier_k, earlier_v]) = &*past {
                (k, v) = (Tensor::cat(&[earlier_k, &k], 2)?, Tensor::cat(&[earlier_v, &v], 2)?);
            }
            *past = Some([k.clone(), v.clone()]);
        }
        let attention = Sdpa::new()
            .causal(true)
            .window(self.window.map_or(usize::MAX, |window| window - 1), 0)
            .scale(scale)
            .softcap(cap)
            .mask(mask)
            .dropout(if candle_fused::mode() == Mode::Training { dropout } else { 0.0 });
        ops::merge_heads(&attention.forward(&q, &k, &v)?)?.apply(&self.output)
    }

    /// The queries, keys and values.
    fn project(&self, x: &Tensor) -> Result<[Tensor; 3]> {
        match &self.projections {
            Projections::Separate([q, k, v]) => Ok([x.apply(q)?, x.apply(k)?, x.apply(v)?]),
            Projections::Joined(layer) => {
                let AttentionConfig { heads, kv_heads, head_dim, .. } = self.config;
                let (all, q, kv) = (x.apply(layer)?, heads * head_dim, kv_heads * head_dim);
                Ok([all.narrow(2, 0, q)?, all.narrow(2, q, kv)?, all.narrow(2, q + kv, kv)?])
            }
        }
    }
}
