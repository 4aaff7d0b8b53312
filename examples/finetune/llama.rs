//! A Llama model for training, with optional LoRA adapters and checkpointing.

use std::collections::HashMap;

use anyhow::ensure;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fused::loss::CrossEntropy;
use candle_fused::{Embedding, Init, Linear, Module, RmsNorm, VarBuilder, VarMap, ops, rotary_emb};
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
    rms_norm_eps: f64,
    rope_theta: Option<f64>,
    #[serde(alias = "rope_parameters")]
    rope_scaling: Option<Rope>,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    model_type: String,
}

#[derive(Clone, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    rope_theta: Option<f64>,
}

impl Config {
    pub fn parse(json: &str) -> anyhow::Result<Self> {
        let config: Self = serde_json::from_str(json)?;
        ensure!(
            config.model_type == "llama",
            "the model_type is {:?}, expected \"llama\"",
            config.model_type
        );
        let is_scaled = config
            .rope_scaling
            .as_ref()
            .is_some_and(|rope| rope.rope_type.as_deref() != Some("default"));
        ensure!(!is_scaled, "the model has scaled rotary embeddings, which this example lacks");
        ensure!(config.num_attention_heads > 0, "the model has no attention heads");
        Ok(config)
    }

    pub fn head_dim(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }

    /// The cosines and sines of the rotary embedding.
    pub fn angles(&self, length: usize, device: &Device) -> Result<[Tensor; 2]> {
        let theta = self
            .rope_theta
            .or(self.rope_scaling.as_ref().and_then(|rope| rope.rope_theta))
            .unwrap_or(1e4);
        let pairs = self.head_dim() / 2;
        let angles = (0..length * pairs)
            .map(|at| (at / pairs) as f64 * theta.powf(-((at % pairs) as f64) / pairs as f64));
        let table = |wave: fn(f64) -> f64| {
            Tensor::from_iter(angles.clone().map(|angle| wave(angle) as f32), device)?
                .reshape((length, pairs))
        };
        Ok([table(f64::cos)?, table(f64::sin)?])
    }
}

/// A linear layer, plus a low-rank update if it is adapted.
#[derive(Clone)]
pub struct Projection {
    base: Linear,
    adapter: Option<[Linear; 2]>,
}

impl Module for Projection {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.base.forward(x)?;
        self.adapter
            .as_ref()
            .map_or(Ok(y.clone()), |[down, up]| ops::add(&y, &x.apply(down)?.apply(up)?))
    }
}

#[derive(Clone)]
pub struct Block {
    pub attention_norm: RmsNorm,
    /// Queries, keys, values and output.
    pub attention: [Projection; 4],
    pub mlp_norm: RmsNorm,
    /// Gate, up and down.
    pub mlp: [Linear; 3],
}

impl Block {
    fn new(config: &Config, vb: VarBuilder, lora: Option<(usize, VarBuilder)>) -> Result<Self> {
        let (hidden, wide) = (config.hidden_size, config.intermediate_size);
        let kv =
            config.num_key_value_heads.unwrap_or(config.num_attention_heads) * config.head_dim();
        let projection = |name: &str, outputs: usize, adapted: bool| -> Result<Projection> {
            let base = candle_fused::linear_b(
                hidden,
                outputs,
                config.attention_bias,
                vb.pp("self_attn").pp(name),
            )?;
            let Some((rank, vb)) = lora.as_ref().filter(|_| adapted) else {
                return Ok(Projection { base, adapter: None });
            };
            let (vb, bound) = (vb.pp("self_attn").pp(name), 1.0 / (hidden as f64).sqrt());
            let down = vb.get_with_hints(
                (*rank, hidden),
                "lora_A.weight",
                Init::Uniform { lo: -bound, up: bound },
            )?;
            // Zeros, so that training starts from the model as it is.
            let up = vb.get_with_hints((outputs, *rank), "lora_B.weight", Init::Const(0.0))?;
            Ok(Projection { base, adapter: Some([Linear::new(down, None), Linear::new(up, None)]) })
        };
        let mlp = |name: &str, inputs, outputs| {
            candle_fused::linear_b(inputs, outputs, config.mlp_bias, vb.pp("mlp").pp(name))
        };
        let norm = |name: &str| candle_fused::rms_norm(hidden, config.rms_norm_eps, vb.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            attention: [
                projection("q_proj", hidden, true)?,
                projection("k_proj", kv, false)?,
                projection("v_proj", kv, true)?,
                projection("o_proj", hidden, false)?,
            ],
            mlp_norm: norm("post_attention_layernorm")?,
            mlp: [
                mlp("gate_proj", hidden, wide)?,
                mlp("up_proj", hidden, wide)?,
                mlp("down_proj", wide, hidden)?,
            ],
        })
    }

    fn forward(&self, x: &Tensor, [cos, sin]: &[Tensor; 2]) -> Result<Tensor> {
        let head_dim = 2 * cos.dim(1)?;
        let ([q, k, v, output], [gate, up, down]) = (&self.attention, &self.mlp);
        let normed = x.apply(&self.attention_norm)?;
        let heads = |layer: &Projection| {
            let projected = normed.apply(layer)?;
            ops::split_heads(&projected, projected.dim(2)? / head_dim.max(1))
        };
        let (q, k) =
            (rotary_emb::rope(&heads(q)?, cos, sin)?, rotary_emb::rope(&heads(k)?, cos, sin)?);
        let attended =
            ops::sdpa(&q, &k, &heads(v)?, None, true, 1.0 / (head_dim as f32).sqrt(), 1.0)?;
        let x = ops::add(x, &ops::merge_heads(&attended)?.apply(output)?)?;
        let normed = x.apply(&self.mlp_norm)?;
        ops::add(&x, &ops::silu_mul(&normed.apply(gate)?, &normed.apply(up)?)?.apply(down)?)
    }
}

pub struct Llama {
    pub config: Config,
    pub embedding: Embedding,
    pub blocks: Vec<Block>,
    pub norm: RmsNorm,
    pub head: Tensor,
    /// What is trained: every weight, or with LoRA the adapters alone.
    pub vars: VarMap,
}

impl Llama {
    /// Trains in the dtype of `weights`, which all have the same.
    pub fn new(
        config: Config,
        weights: impl Iterator<Item = Result<(String, Tensor)>>,
        lora_rank: Option<usize>,
        device: &Device,
    ) -> Result<Self> {
        let (vars, mut tensors, mut dtype) = (VarMap::new(), HashMap::new(), DType::F32);
        for entry in weights {
            let (name, weight) = entry?;
            let mut weight = weight.to_device(device)?;
            dtype = weight.dtype();
            let is_unused = name.ends_with("inv_freq")
                || config.tie_word_embeddings && name == "lm_head.weight";
            if lora_rank.is_none() && !is_unused {
                let var = Var::from_tensor(&weight)?;
                weight = var.as_tensor().clone();
                vars.data().lock().expect("no other thread has the map").insert(name.clone(), var);
            }
            tensors.insert(name, weight);
        }
        let vb = VarBuilder::from_tensors(tensors, dtype, device);
        // The adapters have the names that the PEFT library expects.
        let adapters = VarBuilder::from_varmap(&vars, dtype, device).pp("base_model.model");
        let block = |layer: usize| {
            let path = format!("model.layers.{layer}");
            Block::new(&config, vb.pp(&path), lora_rank.map(|rank| (rank, adapters.pp(&path))))
        };
        let embedding = candle_fused::embedding(
            config.vocab_size,
            config.hidden_size,
            vb.pp("model.embed_tokens"),
        )?;
        let table = embedding.embeddings();
        Ok(Self {
            head: if config.tie_word_embeddings {
                table.clone()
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
            vars,
        })
    }

    /// The mean loss of predicting each token of `[batch, length + 1]` from those before it.
    pub fn loss(&self, tokens: &Tensor, checkpointing: bool) -> Result<Tensor> {
        let length = tokens.dim(1)? - 1;
        let angles = self.config.angles(length, tokens.device())?;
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
