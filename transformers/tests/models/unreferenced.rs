//! Corrections to the models that are not supported, on tiny ones with random weights.
#![cfg(not(feature = "cuda"))]

mod images;
mod multimodal;
mod text;

use anyhow::ensure;
use candle::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::fixture::{gap, noise, weight};

/// Has every key, with the values that a fixture would have. It scales those of queries and keys.
struct Weights(f64);

impl SimpleBackend for Weights {
    fn get(&self, shape: Shape, key: &str, _: Init, dtype: DType, _: &Device) -> Result<Tensor> {
        let names = ["q_proj", "k_proj", "qkv", "query_key_value", "q_norm", "k_norm"];
        let scale = if names.iter().any(|name| key.contains(name)) { self.0 } else { 1.0 };
        weight(key, shape.dims(), dtype)? * scale
    }

    fn get_unchecked(&self, key: &str, dtype: DType, _: &Device) -> Result<Tensor> {
        // RWKV-7 reads its ranks from the shapes.
        weight(key, &[16, 4], dtype)
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

fn weights() -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Weights(1.0)), DType::F32, Device::Cpu)
}

/// Attention then picks a few keys, so that the output depends on their positions.
fn sharp_weights(dtype: DType) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Weights(2.0)), dtype, Device::Cpu)
}

/// The keys that most models share, and `own` ones.
fn keys(own: Value) -> Value {
    let mut all = json!({
        "vocab_size": 29, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "attention_bias": false,
        "max_position_embeddings": 1024, "rope_theta": 100.0, "hidden_act": "silu",
        "rms_norm_eps": 1e-5, "layer_norm_eps": 1e-5, "layer_norm_epsilon": 1e-5, "use_cache": true,
        "tie_word_embeddings": false, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    });
    for (key, value) in own.as_object().into_iter().flatten() {
        all[key] = value.clone();
    }
    all
}

fn config<T: DeserializeOwned>(own: Value) -> Result<T> {
    serde_json::from_value(keys(own)).map_err(candle::Error::msg)
}

fn random(dims: &[usize]) -> Result<Tensor> {
    noise("image", dims)?.to_dtype(DType::F32)
}

fn tokens(dims: &[usize]) -> Result<Tensor> {
    noise("ids", dims)?.affine(13.0, 14.0)?.to_dtype(DType::U32)
}

/// Checks that two rows together give what each gives alone.
fn check_rows(input: &Tensor, forward: impl Fn(&Tensor) -> Result<Tensor>) -> anyhow::Result<()> {
    let alone = [forward(&input.narrow(0, 0, 1)?)?, forward(&input.narrow(0, 1, 1)?)?];
    ensure!(gap(&alone[0], &alone[1])? > 1e-3, "the rows cannot be told apart");
    let gap = gap(&forward(input)?, &Tensor::cat(&alone, 0)?)?;
    ensure!(gap < 1e-5, "the batch is off by {gap:e}");
    Ok(())
}

/// Runs `check` on each model, and names all that fail.
fn for_all(names: &[&str], check: impl Fn(&str) -> anyhow::Result<()>) {
    let failure = |name: &&str| Some(format!("{name}: {:#}", check(name).err()?));
    let failures: Vec<String> = names.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
