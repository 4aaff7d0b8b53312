//! Language models: batches, far positions in bf16, and sliding windows.

use anyhow::ensure;
use candle::{DType, Device, IndexOp, Result, Tensor};
use candle_fused_transformers::evaluating;
use candle_fused_transformers::models::rwkv_v7;
use serde_json::{Value, json};

use super::{check_rows, config, for_all, sharp_weights, tokens, weights};
use crate::fixture::{Fixture, Inputs, gap};
use crate::modes::assert_error;
use crate::ours;

mod mended {
    use candle_fused_transformers::models;
    include!("builders.rs");
}

mod theirs {
    use ::stock::models;
    include!("builders.rs");
}

/// The outputs for five tokens, and then for a sixth.
fn generate(mut model: mended::Model, ids: &Tensor) -> Result<Tensor> {
    let prompt = model(&ids.i((.., ..5))?.contiguous()?, 0)?.flatten_from(1)?;
    let next = model(&ids.i((.., 5..))?.contiguous()?, 5)?.flatten_from(1)?;
    Tensor::cat(&[prompt, next], 1)
}

#[test]
fn a_batch_of_prompts_and_their_next_tokens_gives_what_each_row_gives_alone() {
    let names =
        ["based", "falcon", "glm4_new", "lfm2", "mamba", "parler_tts", "rwkv_v5", "rwkv_v6"];
    for_all(&names, |name| {
        let (ids, one) = (tokens(&[2, 6])?, tokens(&[1, 6])?);
        let run = |ids: &Tensor| generate(mended::build(name, ids.dim(0)?, weights())?, ids);
        let gap = gap(&run(&one)?, &generate(theirs::build(name, 1, weights())?, &one)?)?;
        ensure!(gap < 1e-5, "one row is off stock's by {gap:e}");
        check_rows(&ids, run)
    });
}

#[test]
fn far_positions_in_bf16_stay_near_those_in_f32() {
    // granitemoehybrid has sound angles, and is here for the logits of all positions.
    let names = [
        "based",
        "chatglm",
        "codegeex4_9b",
        "falcon",
        "gemma2",
        "gemma4",
        "glm4",
        "glm4_new",
        "mamba2",
        "marian",
        "nvembed_v2",
        "olmo",
        "olmo2",
        "qwen2_moe",
        "recurrent_gemma",
        "stable_lm",
        "starcoder2",
        "stella_en_v5",
        "granitemoehybrid",
    ];
    for_all(&names, |name| {
        let ids = tokens(&[1, 768])?;
        let far = |dtype| {
            let mut model = mended::build(name, 1, sharp_weights(dtype))?;
            evaluating(|| model(&ids, 0))?.i((.., 700..))
        };
        let gap = gap(&far(DType::BF16)?, &far(DType::F32)?)?;
        ensure!(gap < 0.05, "off by {gap:e}");
        Ok(())
    });
}

#[test]
fn rwkv_7_refuses_a_batch() -> Result<()> {
    let config = config(json!({"version": "V7", "head_size": 8}))?;
    let model = rwkv_v7::Model::new(&config, weights())?;
    let mut state = rwkv_v7::State::new(&config, &Device::Cpu)?;
    model.forward(&tokens(&[1, 1])?, &mut state, &[])?;
    assert_error(model.forward(&tokens(&[2, 1])?, &mut state, &[]), "expected a batch of one");
    Ok(())
}

/// The keys that give a fixture a window, and transformers' held-out loss with them.
fn windowed(name: &str) -> (Value, f64) {
    let asked = json!({"sliding_window": 3, "use_sliding_window": true});
    match name {
        "gemma2" => (json!({"sliding_window": 3, "query_pre_attn_scalar": 5}), 4.6962287),
        "qwen2-moe" => (asked, 3.7991942),
        "qwen3-moe" => (asked, 3.6047674),
        "smollm3" => (asked, 3.8069171),
        _ => (json!({"sliding_window": 3}), 3.4859932),
    }
}

fn changed(name: &str, keys: Value) -> Result<(Fixture, crate::fixture::Model, Inputs)> {
    let mut fixture = Fixture::read(name);
    for (key, value) in keys.as_object().into_iter().flatten() {
        fixture.config[key] = value.clone();
    }
    let model = ours::build(&fixture, fixture.variables(DType::F32)?.1)?;
    let inputs = fixture.inputs(DType::F32)?;
    Ok((fixture, model, inputs))
}

#[test]
fn sliding_windows_are_those_of_transformers_and_hold_in_the_cache() {
    for_all(&["gemma2", "qwen2-moe", "qwen3-moe", "smollm3", "starcoder2"], |name| {
        let (keys, loss) = windowed(name);
        let (fixture, mut model, inputs) = changed(name, keys)?;
        fixture.check_loss(&evaluating(|| fixture.loss_of(&mut model, &inputs))?, loss)?;
        let all = evaluating(|| model(&inputs))?;
        for (offset, len) in [(0, 4), (4, 1), (5, 3)] {
            let ids = inputs.ids.narrow(1, offset, len)?.contiguous()?;
            let next = model(&Inputs { ids, offset, ..inputs.clone() })?.squeeze(1)?;
            let gap = gap(&next, &all.i((.., offset + len - 1))?)?;
            ensure!(gap < 1e-5, "off by {gap:e} at {offset}");
        }
        Ok(())
    });
}

#[test]
fn qwen2_moe_has_no_window_unless_the_config_asks() -> anyhow::Result<()> {
    let (fixture, mut model, inputs) = changed("qwen2-moe", json!({"sliding_window": 3}))?;
    fixture.check_loss(&evaluating(|| fixture.loss_of(&mut model, &inputs))?, fixture.held_out_loss)
}
