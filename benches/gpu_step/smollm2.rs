//! A model in the shape of SmolLM2-135M, with no files.

use anyhow::Result;
use candle_core::{Device, Tensor};

use crate::llama::{Config, Llama};

pub fn new(
    device: &Device,
    weight: impl Fn(&[usize]) -> candle_core::Result<Tensor>,
) -> Result<Llama> {
    let config = Config::parse(
        r#"{"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
            "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
            "rms_norm_eps": 1e-5, "rope_theta": 100000, "tie_word_embeddings": true}"#,
    )?;
    let block: [(&str, &[usize]); 9] = [
        ("input_layernorm", &[576]),
        ("self_attn.q_proj", &[576, 576]),
        ("self_attn.k_proj", &[192, 576]),
        ("self_attn.v_proj", &[192, 576]),
        ("self_attn.o_proj", &[576, 576]),
        ("post_attention_layernorm", &[576]),
        ("mlp.gate_proj", &[1536, 576]),
        ("mlp.up_proj", &[1536, 576]),
        ("mlp.down_proj", &[576, 1536]),
    ];
    let blocks =
        (0..30).flat_map(|at| block.map(|(name, dims)| (format!("layers.{at}.{name}"), dims)));
    let ends = [("embed_tokens".to_owned(), &[49152, 576][..]), ("norm".to_owned(), &[576][..])];
    let named = |(name, dims)| Ok((format!("model.{name}.weight"), weight(dims)?));
    Ok(Llama::new(config, blocks.chain(ends).map(named), None, device)?)
}
