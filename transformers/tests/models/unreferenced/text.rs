//! Language models: batches, far positions in bf16, and sliding windows.

use anyhow::ensure;
use candle::{DType, Device, IndexOp, Result, Tensor};
use candle_fused_transformers::evaluating;
use candle_fused_transformers::models::{gemma4, recurrent_gemma, rwkv_v7};
use serde_json::{Value, json};

use super::{check_rows, config, for_all, sharp_weights, tokens, weights};
use crate::fixture::{Fixture, Inputs, WithOptions, gap};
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
        let stock = generate(theirs::build(name, 1, weights())?, &one)?;
        // Stock's based is right only for the prompt.
        let len = stock.dim(1)? / if name == "based" { 2 } else { 1 };
        let gap = gap(&run(&one)?.i((.., ..len))?, &stock.i((.., ..len))?)?;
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
            if name == "gemma4" {
                // The modes refuse it, so it takes the far positions one at a time.
                model(&ids.i((.., ..700))?, 0)?;
                let steps = (700..768).map(|at| model(&ids.narrow(1, at, 1)?, at));
                return Tensor::cat(&steps.collect::<Result<Vec<_>>>()?, 1);
            }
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

#[test]
fn a_window_of_three_holds_the_query_and_two_keys_before_it_in_the_cache_too() {
    for_all(&["gemma4", "recurrent_gemma"], |name| {
        let keys = json!({
            "sliding_window": 3, "layer_types": ["sliding_attention"], "attention_window_size": 3,
            "block_types": ["attention"], "conv1d_width": 4, "logits_soft_cap": 30.0,
            "partial_rotary_factor": 0.5, "hidden_activation": "gelu_pytorch_tanh",
        });
        let last = |chunks: &[&[u32]]| -> Result<Tensor> {
            let mut model: mended::Model = if name == "gemma4" {
                let mut model = gemma4::text::TextModel::new(&config(keys.clone())?, weights())?;
                Box::new(move |ids, offset| model.forward(ids, offset))
            } else {
                let mut model = recurrent_gemma::Model::new(&config(keys.clone())?, weights())?;
                Box::new(move |ids, offset| model.forward(ids, offset))
            };
            let (mut logits, mut offset) = (Vec::new(), 0);
            for &chunk in chunks {
                logits.push(model(&Tensor::new(chunk, &Device::Cpu)?.unsqueeze(0)?, offset)?);
                offset += chunk.len();
            }
            Ok(logits.remove(chunks.len() - 1))
        };
        let window = last(&[&[5, 6, 7]])?;
        ensure!(gap(&last(&[&[9, 6, 7]])?, &window)? > 1e-3, "the window is too narrow");
        ensure!(gap(&last(&[&[2, 3, 4, 5, 6, 7]])?, &window)? < 1e-5, "the prompt's is too wide");
        ensure!(
            gap(&last(&[&[2, 3, 4, 5], &[6], &[7]])?, &window)? < 1e-5,
            "the cache's is too wide"
        );
        Ok(())
    });
}

#[test]
fn based_generates_the_logits_of_training_beyond_its_window() -> Result<()> {
    let (mut model, ids) = (mended::build("based", 2, weights())?, tokens(&[2, 12])?);
    let mut logits = |offset, len| model(&ids.narrow(1, offset, len)?.contiguous()?, offset);
    let (all, mut theirs) = (evaluating(|| logits(0, 12))?, theirs::build("based", 1, weights())?);
    assert!(gap(&all.i((..1, 11..))?, &theirs(&ids.i(..1)?, 0)?)? < 1e-5);
    logits(0, 4)?;
    for at in 4..12 {
        assert!(gap(&logits(at, 1)?, &all.narrow(1, at, 1)?)? < 1e-5, "at {at}");
    }
    assert_error(logits(4, 2), "one at a time");
    assert_error(evaluating(|| logits(4, 1)), "the offset must be 0");
    Ok(())
}
