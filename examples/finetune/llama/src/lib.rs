//! A Llama model for training, written with the crate's fused calls.

pub mod smollm2;
pub mod trainee;

use std::f64::consts::TAU;

use anyhow::ensure;
use candle_core::{DType, Device, Result, Tensor};
use candle_fused::loss::CrossEntropy;
use candle_fused::pretrained::tied_weight;
use candle_fused::{Activation, Embedding, Linear, Module, RmsNorm, VarBuilder, ops, rotary_emb};
use serde::Deserialize;

/// The part of a Hugging Face `config.json` that matters here.
#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: Option<Activation>,
    rms_norm_eps: f64,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    /// The same, in newer files.
    rope_parameters: Option<Rope>,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    model_type: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

impl Rope {
    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default")
    }

    /// Llama 3 slows down only the pairs that turn few times within its original context.
    fn scaled(&self, speed: f64) -> f64 {
        let turns = self.original_max_position_embeddings * speed / TAU;
        let kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor);
        match self.kind() {
            "linear" => speed / self.factor,
            "llama3" => speed * (kept.clamp(0.0, 1.0) + (1.0 - kept.clamp(0.0, 1.0)) / self.factor),
            _ => speed,
        }
    }
}

impl Config {
    pub fn parse(json: &str) -> anyhow::Result<Self> {
        let config: Self = serde_json::from_str(json.trim_start_matches('\u{feff}'))?;
        ensure!(
            config.model_type == "llama",
            "the model_type is {:?}, expected \"llama\"",
            config.model_type
        );
        let kind = config.rope().kind().to_owned();
        ensure!(
            ["default", "linear", "llama3"].contains(&&*kind),
            "the model has rotary embeddings of type {kind}, which this example lacks"
        );
        ensure!(config.num_attention_heads > 0, "the model has no attention heads");
        Ok(config)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    fn rope(&self) -> Rope {
        self.rope_scaling.clone().or(self.rope_parameters.clone()).unwrap_or_default()
    }

    /// The cosines and sines of the rotary embedding, in f32 unless `weight` is finer.
    pub fn angles(&self, length: usize, weight: &Tensor) -> Result<[Tensor; 2]> {
        let dtype = if weight.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let (rope, pairs) = (self.rope(), self.head_dim() / 2);
        let theta = rope.rope_theta.or(self.rope_theta).unwrap_or(1e4);
        let speeds: Vec<f64> =
            (0..pairs).map(|pair| rope.scaled(theta.powf(-(pair as f64) / pairs as f64))).collect();
        let angles = (0..length * pairs).map(|at| (at / pairs) as f64 * speeds[at % pairs]);
        let table = |wave: fn(f64) -> f64| {
            let table = Tensor::from_iter(angles.clone().map(wave), &Device::Cpu)?;
            table.to_dtype(dtype)?.to_device(weight.device())?.reshape((length, pairs))
        };
        Ok([table(f64::cos)?, table(f64::sin)?])
    }
}

#[derive(Clone)]
pub struct Block {
    pub attention_norm: RmsNorm,
    /// Queries, keys, values and output.
    pub attention: [Linear; 4],
    pub mlp_norm: RmsNorm,
    /// Gate, up and down.
    pub mlp: [Linear; 3],
    activation: Activation,
}

impl Block {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (hidden, wide, heads) =
            (config.hidden_size, config.intermediate_size, config.num_attention_heads);
        let [q, kv] = [heads, config.num_key_value_heads.unwrap_or(heads)]
            .map(|heads| heads * config.head_dim());
        let projection = |name: &str, inputs, outputs| {
            candle_fused::linear_b(
                inputs,
                outputs,
                config.attention_bias,
                vb.pp("self_attn").pp(name),
            )
        };
        let mlp = |name: &str, inputs, outputs| {
            candle_fused::linear_b(inputs, outputs, config.mlp_bias, vb.pp("mlp").pp(name))
        };
        let norm = |name: &str| candle_fused::rms_norm(hidden, config.rms_norm_eps, vb.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            attention: [
                projection("q_proj", hidden, q)?,
                projection("k_proj", hidden, kv)?,
                projection("v_proj", hidden, kv)?,
                projection("o_proj", q, hidden)?,
            ],
            mlp_norm: norm("post_attention_layernorm")?,
            mlp: [
                mlp("gate_proj", hidden, wide)?,
                mlp("up_proj", hidden, wide)?,
                mlp("down_proj", wide, hidden)?,
            ],
            activation: config.hidden_act.unwrap_or(Activation::Silu),
        })
    }

    fn forward(&self, x: &Tensor, [cos, sin]: &[Tensor; 2]) -> Result<Tensor> {
        let head_dim = 2 * cos.dim(1)?;
        let ([q, k, v, output], [gate, up, down]) = (&self.attention, &self.mlp);
        let normed = x.apply(&self.attention_norm)?;
        let heads = |layer: &Linear| {
            let projected = normed.apply(layer)?;
            ops::split_heads(&projected, projected.dim(2)? / head_dim.max(1))
        };
        let (q, k) =
            (rotary_emb::rope(&heads(q)?, cos, sin)?, rotary_emb::rope(&heads(k)?, cos, sin)?);
        let attended =
            ops::sdpa(&q, &k, &heads(v)?, None, true, 1.0 / (head_dim as f32).sqrt(), 1.0)?;
        let x = ops::add(x, &ops::merge_heads(&attended)?.apply(output)?)?;
        let normed = x.apply(&self.mlp_norm)?;
        let gated = ops::activate_mul(&normed.apply(gate)?, &normed.apply(up)?, self.activation)?;
        ops::add(&x, &gated.apply(down)?)
    }
}

pub struct Llama {
    pub config: Config,
    pub embedding: Embedding,
    pub blocks: Vec<Block>,
    pub norm: RmsNorm,
    pub head: Tensor,
}

impl Llama {
    /// Whether a weight trains, and whether it has an adapter, is up to `vb`.
    pub fn new(config: Config, vb: VarBuilder) -> Result<Self> {
        let block = |layer: usize| Block::new(&config, vb.pp("model.layers").pp(layer));
        let embedding = candle_fused::embedding(
            config.vocab_size,
            config.hidden_size,
            vb.pp("model.embed_tokens"),
        )?;
        let table = embedding.embeddings();
        Ok(Self {
            head: if config.tie_word_embeddings {
                tied_weight(table, &vb, "lm_head.weight")?
            } else {
                vb.get(table.shape(), "lm_head.weight")?
            },
            blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: candle_fused::rms_norm(
                config.hidden_size,
                config.rms_norm_eps,
                vb.pp("model.norm"),
            )?,
            embedding,
            config,
        })
    }

    /// The mean loss of predicting each token of `[batch, length + 1]` from those before it.
    pub fn loss(&self, tokens: &Tensor, checkpointing: bool) -> Result<Tensor> {
        let length = tokens.dim(1)? - 1;
        let angles = self.config.angles(length, &self.head)?;
        let mut x = self.embedding.forward(&tokens.narrow(1, 0, length)?)?;
        for block in &self.blocks {
            x = if checkpointing {
                let (block, angles) = (block.clone(), angles.clone());
                candle_fused::checkpoint(move |xs| block.forward(&xs[0], &angles), &[x])?
            } else {
                block.forward(&x, &angles)?
            };
        }
        CrossEntropy::new().forward_linear(
            &x.apply(&self.norm)?,
            &self.head,
            None,
            &tokens.narrow(1, 1, length)?,
        )
    }
}
