// Builds tiny language models. It is included twice, so the same calls compile against both crates.

use candle::{Device, Result, Tensor};
use candle_nn::VarBuilder;
use models::*;
use serde_json::{Value, json};

use crate::unreferenced::{config, random};

/// Takes tokens and their offset.
pub type Model = Box<dyn FnMut(&Tensor, usize) -> Result<Tensor>>;

macro_rules! with_offset {
    ($model:expr) => {{
        let mut model = $model?;
        Box::new(move |ids, offset| model.forward(ids, offset))
    }};
}

macro_rules! counting {
    ($model:expr) => {{
        let mut model = $model?;
        Box::new(move |ids, _| model.forward(ids))
    }};
}

/// For a model that takes a token at a time.
fn stepping(mut step: impl FnMut(&Tensor) -> Result<Tensor> + 'static) -> Model {
    Box::new(move |ids, _| {
        let steps = (0..ids.dim(1)?).map(|at| step(&ids.narrow(1, at, 1)?.contiguous()?));
        Tensor::stack(&steps.collect::<Result<Vec<_>>>()?, 1)
    })
}

fn glm_keys() -> Value {
    json!({
        "num_layers": 1, "padded_vocab_size": 29, "ffn_hidden_size": 32, "kv_channels": 8,
        "seq_length": 1024, "layernorm_epsilon": 1e-5, "rmsnorm": true, "post_layer_norm": true,
        "apply_residual_connection_post_layernorm": false, "add_bias_linear": false,
        "add_qkv_bias": true, "bias_dropout_fusion": true, "multi_query_attention": true,
        "multi_query_group_num": 1, "apply_query_key_layer_scaling": true,
        "attention_softmax_in_fp32": true, "fp32_residual_connection": false,
    })
}

pub fn build(name: &str, rows: usize, vb: VarBuilder<'static>) -> Result<Model> {
    let (dtype, cpu) = (vb.dtype(), &Device::Cpu);
    let rwkv = || {
        config(
            json!({"attention_hidden_size": 16, "num_attention_heads": 8, "head_size": 8, "rescale_every": 6}),
        )
    };
    Ok(match name {
        "based" => with_offset!(based::Model::new(
            &config(json!({
                "n_embd": 16, "n_inner": 32, "n_layer": 3, "n_head": 2,
                "alt_mixer_layers": [1], "alt_mixer_2_layers": [2],
                "alt_mixer": {"num_heads": 2, "feature_dim": 4, "feature_map": {"input_dim": 4}},
                "alt_mixer_2": {"num_heads": 2, "window_size": 16},
            }))?,
            vb
        )),
        "chatglm" => {
            let mut config = chatglm::Config::glm3_6b();
            (config.num_layers, config.padded_vocab_size, config.seq_length) = (1, 29, 1024);
            (config.hidden_size, config.ffn_hidden_size, config.kv_channels) = (16, 32, 8);
            (config.num_attention_heads, config.multi_query_group_num) = (2, 1);
            counting!(chatglm::Model::new(&config, vb))
        }
        "codegeex4_9b" => counting!(codegeex4_9b::Model::new(&config(glm_keys())?, vb)),
        "glm4" => counting!(glm4::Model::new(&config(glm_keys())?, vb)),
        "glm4_new" => with_offset!(glm4_new::ModelForCausalLM::new(
            &config(json!({"partial_rotary_factor": 0.5}))?,
            vb
        )),
        "falcon" => counting!(falcon::Falcon::load(
            vb,
            config(json!({
                "initializer_range": 0.02, "hidden_dropout": 0.0, "attention_dropout": 0.0, "alibi": false,
                "new_decoder_architecture": false, "multi_query": true, "parallel_attn": true, "bias": false,
            }))?
        )),
        "gemma2" => with_offset!(gemma2::Model::new(
            false,
            &config(json!({
                "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 8,
            }))?,
            vb
        )),
        "gemma4" => with_offset!(gemma4::text::TextModel::new(
            &config(json!({
                "sliding_window": 1024, "layer_types": ["sliding_attention"],
            }))?,
            vb
        )),
        "lfm2" => {
            let own = json!({"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]});
            let config = config::<lfm2::Lfm2Config>(own)?.into_config(false);
            let (mut cache, model) =
                (lfm2::Cache::new(true, dtype, &config, cpu)?, lfm2::Model::new(&config, vb)?);
            Box::new(move |ids, offset| model.forward(ids, offset, &mut cache))
        }
        "mamba" => {
            let config =
                config(json!({"d_model": 16, "n_layer": 1, "pad_vocab_size_multiple": 1}))?;
            let (mut state, model) =
                (mamba::State::new(rows, &config, dtype, cpu)?, mamba::Model::new(&config, vb)?);
            stepping(move |ids| model.forward(&ids.squeeze(1)?, &mut state))
        }
        "mamba2" => {
            let config = config(json!({"pad_vocab_size_multiple": 1, "state_size": 4}))?;
            let (mut state, model) =
                (mamba2::State::new(rows, &config, dtype, cpu)?, mamba2::Model::new(&config, vb)?);
            Box::new(move |ids, _| model.forward_prefill(ids, &mut state, 256))
        }
        "marian" => {
            let mut config = marian::Config::opus_mt_fr_en();
            (config.vocab_size, config.decoder_vocab_size, config.d_model) = (29, None, 16);
            (config.encoder_layers, config.decoder_layers) = (0, 0);
            config.max_position_embeddings = 1024;
            let mut model = marian::MTModel::new(&config, vb)?;
            Box::new(move |ids, offset| model.encoder().forward(ids, offset))
        }
        "nvembed_v2" => {
            let mut model = nvembed_v2::embedding::Model::new(&config(json!({}))?, vb)?;
            Box::new(move |ids, _| model.forward(&ids.ones_like()?, ids, dtype))
        }
        "olmo" => with_offset!(olmo::Model::new(&config(json!({}))?, vb)),
        "olmo2" => with_offset!(olmo2::Model::new(&config(json!({}))?, vb)),
        "parler_tts" => {
            let mut model = parler_tts::Decoder::new(
                &config(json!({
                    "ffn_dim": 32, "activation_function": "gelu", "scale_embedding": false,
                    "num_codebooks": 1, "rope_embeddings": false,
                }))?,
                vb,
            )?;
            let text = random(&[1, 3, 16])?.repeat(rows)?;
            Box::new(move |ids, offset| {
                Ok(model.forward(&ids.unsqueeze(1)?, None, None, &text, None, offset)?.remove(0))
            })
        }
        "qwen2_moe" => with_offset!(qwen2_moe::Model::new(
            &config(json!({
                "sliding_window": 1024, "max_window_layers": 1, "use_sliding_window": false,
                "decoder_sparse_step": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8,
                "num_experts_per_tok": 2, "num_experts": 2, "norm_topk_prob": false,
            }))?,
            vb
        )),
        "recurrent_gemma" => with_offset!(recurrent_gemma::Model::new(
            &config(json!({
                "num_hidden_layers": 2, "block_types": ["attention", "recurrent"], "conv1d_width": 4,
                "attention_window_size": 1024, "logits_soft_cap": 30.0, "partial_rotary_factor": 0.5,
                "hidden_activation": "gelu_pytorch_tanh",
            }))?,
            vb
        )),
        "rwkv_v5" => {
            let (mut state, model) =
                (rwkv_v5::State::new(rows, &rwkv()?, cpu)?, rwkv_v5::Model::new(&rwkv()?, vb)?);
            stepping(move |ids| model.forward(ids, &mut state))
        }
        "rwkv_v6" => {
            let (mut state, model) =
                (rwkv_v6::State::new(rows, &rwkv()?, cpu)?, rwkv_v6::Model::new(&rwkv()?, vb)?);
            stepping(move |ids| model.forward(ids, &mut state))
        }
        "stable_lm" => {
            with_offset!(stable_lm::Model::new(&config(json!({"partial_rotary_factor": 0.5}))?, vb))
        }
        "starcoder2" => with_offset!(starcoder2::Model::new(
            &config(json!({"norm_epsilon": 1e-5, "use_bias": true}))?,
            vb
        )),
        "stella_en_v5" => {
            let mut model = stella_en_v5::Model::new(
                &config(json!({
                    "variant": "Large", "embed_head": {"in_features": 16, "out_features": 8}, "norm_eps": 1e-5,
                    "activation_fn": "silu", "type_vocab_size": 2, "scaling_factor": 0.0,
                }))?,
                vb,
            )?;
            Box::new(move |ids, _| model.forward(ids, &ids.ones_like()?))
        }
        "granitemoehybrid" => {
            let config =
                config::<granitemoehybrid::GraniteMoeHybridConfig>(json!({}))?.into_config(false);
            let (mut cache, model) = (
                granitemoehybrid::GraniteMoeHybridCache::new(true, dtype, &config, cpu)?,
                granitemoehybrid::GraniteMoeHybrid::load(vb, &config)?,
            );
            Box::new(move |ids, offset| model.forward(ids, offset, &mut cache))
        }
        other => candle::bail!("no builder for {other}"),
    })
}
