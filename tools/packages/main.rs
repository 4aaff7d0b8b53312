//! What a user writes: it teaches candle-transformers' Qwen3 to count, and lets it generate.

use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::{Activation, AdamW, Optimizer, VarBuilder, VarMap};
use candle_transformers::models::qwen3::{Config, ModelForCausalLM};

fn main() -> Result<()> {
    let config = Config {
        extras: Default::default(),
        vocab_size: 8,
        hidden_size: 16,
        intermediate_size: 16,
        num_hidden_layers: 1,
        num_attention_heads: 2,
        num_key_value_heads: 1,
        head_dim: 8,
        attention_bias: false,
        max_position_embeddings: 16,
        sliding_window: None,
        use_sliding_window: false,
        max_window_layers: 1,
        tie_word_embeddings: false,
        rope_theta: 1e4,
        rms_norm_eps: 1e-6,
        hidden_act: Activation::Silu,
    };
    let (vars, cpu) = (VarMap::new(), &Device::Cpu);
    let vb = VarBuilder::from_varmap(&vars, DType::F32, cpu);
    let mut model = ModelForCausalLM::new(&config, vb)?;
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 2e-2)?;

    let text = Tensor::arange(0u32, 8, cpu)?.unsqueeze(0)?;
    let (inputs, targets) = (text.narrow(1, 0, 7)?, text.narrow(1, 1, 7)?);
    for _ in 0..40 {
        let logits = candle_transformers::training(|| model.forward(&inputs, 0))?;
        optimizer.backward_step(&candle_nn::loss::cross_entropy(&logits, &targets)?)?;
    }

    let mut token = text.narrow(1, 0, 1)?;
    for offset in 0..7 {
        token = model.forward(&token, offset)?.argmax(D::Minus1)?;
        assert_eq!(token.to_vec2::<u32>()?, [[offset as u32 + 1]]);
    }
    println!("it counts to 7");
    Ok(())
}
