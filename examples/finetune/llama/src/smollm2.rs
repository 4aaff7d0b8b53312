//! A model in the shape of SmolLM2-135M, with no files.

use anyhow::Result;
use candle_core::{DType, Device, Var};
use candle_fused::{VarBuilder, VarMap};

use crate::{Config, Llama};

/// The model with random weights in bf16, and its variables.
pub fn new(device: &Device) -> Result<(Llama, Vec<Var>)> {
    let config = Config::parse(
        r#"{"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
            "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
            "rms_norm_eps": 1e-5, "rope_theta": 100000, "tie_word_embeddings": true}"#,
    )?;
    // Candle draws no bf16 values on a GPU, so the weights start in f32.
    let vars = VarMap::new();
    Llama::new(config.clone(), VarBuilder::from_varmap(&vars, DType::F32, device))?;
    for var in vars.data().lock().expect("no other thread has the map").values_mut() {
        *var = Var::from_tensor(&var.detach().to_dtype(DType::BF16)?)?;
    }
    Ok((Llama::new(config, VarBuilder::from_varmap(&vars, DType::BF16, device))?, vars.all_vars()))
}
