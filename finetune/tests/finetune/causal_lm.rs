//! The decoder against transformers, from configs of both ages.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use candle_finetune::causal_lm::{Cache, CausalLm, Config, Pass};
use candle_fused::{VarMap, backward, evaluating, manual_seed, no_grad, training};
use reference_fixtures::{Fixture, Formula, SEED, device, gap, number};
use serde_json::json;

use crate::support::{assert_error, fixture, names_in};

/// Those of the companion, which has these families too.
pub const OLDER: [&str; 13] = [
    "llama",
    "qwen2",
    "qwen2-window",
    "qwen3",
    "mistral",
    "mixtral",
    "gemma",
    "gemma3-window",
    "phi3",
    "gemma2",
    "olmo2",
    "qwen3-moe",
    "smollm3",
];

fn newer(name: &str) -> Fixture {
    Fixture::read_in(&fixture("decoders"), name.trim_end_matches(".json"))
}

fn all_newer() -> Vec<Fixture> {
    names_in(&fixture("decoders")).iter().map(|name| newer(name)).collect()
}

pub fn config_of(fixture: &Fixture) -> candle_core::Result<Config> {
    let mut json = fixture.config.clone();
    if json["model_type"].is_null() {
        json["model_type"] = fixture.family.replace("gemma3", "gemma3_text").into();
    }
    Config::from_json(&json)
}

fn built(fixture: &Fixture, dtype: DType) -> Result<(VarMap, CausalLm)> {
    let (vars, vb) = fixture.variables(dtype)?;
    Ok((vars, CausalLm::new(&config_of(fixture)?.limited_to(20), vb)?))
}

fn ids_of(fixture: &Fixture) -> Result<Tensor> {
    Ok(fixture.inputs(DType::F32)?.ids)
}

/// By the log-probabilities, with the fixture's mask.
pub fn loss_of(model: &CausalLm, fixture: &Fixture, checkpoint_layers: bool) -> Result<Tensor> {
    let (inputs, targets) = (fixture.inputs(DType::F32)?, fixture.targets()?);
    let pass = Pass { mask: Some(&inputs.mask), checkpoint_layers, ..Pass::default() };
    let log_probs = model.log_probs(&model.hidden_states(&inputs.ids, pass)?, &targets)?;
    Ok((log_probs.sum_all()? / -number(&targets.ge(0i64)?)?)?)
}

#[test]
fn every_family_has_transformers_loss_and_gradients() -> Result<()> {
    let older = OLDER.into_iter().chain(["llama-3-padded", "phi3-long", "mixtral-window"]);
    for fixture in all_newer().into_iter().chain(older.map(Fixture::read)) {
        let check = |checkpoint_layers: bool| {
            let (vars, model) = built(&fixture, DType::F32)?;
            let loss_of = || match checkpoint_layers || fixture.padded {
                true => loss_of(&model, &fixture, checkpoint_layers),
                false => Ok(model.loss(&ids_of(&fixture)?, &fixture.targets()?, false)?),
            };
            fixture.check_loss(&no_grad(|| evaluating(loss_of))?, fixture.held_out_loss)?;
            manual_seed(SEED);
            let loss = training(loss_of)?;
            fixture.check_loss(&loss, fixture.loss)?;
            fixture.check_gradients(&vars, &backward(&loss)?)
        };
        check(false).and_then(|()| check(true)).context(fixture.name.clone())?;
    }
    Ok(())
}

#[test]
fn a_cache_a_mask_and_positions_give_the_states_of_the_plain_call() -> Result<()> {
    // LongRoPE's short factors would serve the first part, and its long ones the whole.
    for fixture in all_newer().into_iter().filter(|fixture| fixture.name != "phi4-mini") {
        let ((_, model), ids) = (built(&fixture, DType::F32)?, ids_of(&fixture)?);
        let expected = model.hidden_states(&ids, Pass::default())?;

        let (mut cache, mut parts) = (Cache::default(), Vec::new());
        for (start, len) in [(0, 5), (5, 1), (6, 3)] {
            let wrong = Pass { cache: Some(&mut cache), ..Pass::default() };
            assert!(model.hidden_states(&Tensor::new(&[[29u32], [0]], &device())?, wrong).is_err());
            let pass = Pass { cache: Some(&mut cache), ..Pass::default() };
            parts.push(model.hidden_states(&ids.narrow(1, start, len)?, pass)?);
        }
        assert!(
            cache.len() == 9 && gap(&Tensor::cat(&parts, 1)?, &expected)? < 1e-5,
            "{}",
            fixture.name
        );

        let padded = Tensor::cat(&[&ids.narrow(1, 3, 2)?, &ids], 1)?;
        let mask = Tensor::new(&[[0u8, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1]; 2], &device())?;
        let positions = Tensor::new(&[[7i64, 7, 0, 1, 2, 3, 4, 5, 6, 7, 8]; 2], &device())?;
        let pass = Pass { mask: Some(&mask), positions: Some(&positions), ..Pass::default() };
        assert!(
            gap(&model.hidden_states(&padded, pass)?.narrow(1, 2, 9)?, &expected)? < 1e-5,
            "{}",
            fixture.name
        );
        let spread = Tensor::arange_step(0u32, 18, 2, &device())?;
        let pass = Pass { positions: Some(&spread), ..Pass::default() };
        assert!(gap(&model.hidden_states(&ids, pass)?, &expected)? > 1e-3, "{}", fixture.name);
    }
    Ok(())
}

#[test]
fn generation_picks_the_likeliest_tokens_and_stops() -> Result<()> {
    for fixture in all_newer() {
        let ((_, model), prompt) = (built(&fixture, DType::F32)?, [3, 9, 27, 14]);
        let (reply, mut tokens) = (model.generate(&prompt, 5, &[])?, prompt.to_vec());
        for &token in &reply {
            let hidden = model.hidden_states(
                &Tensor::new(&tokens[..], &device())?.unsqueeze(0)?,
                Pass::default(),
            )?;
            let likeliest: Vec<u32> = model.logits(&hidden)?.argmax(2)?.flatten_all()?.to_vec1()?;
            assert_eq!(likeliest.last(), Some(&token), "{}", fixture.name);
            tokens.push(token);
        }
        assert!(reply.len() == 5 && model.generate(&prompt, 5, &reply[..1])?.is_empty());
        assert_eq!(model.generate(&[3; 18], usize::MAX, &[])?.len(), 2);
    }
    Ok(())
}

#[test]
fn capped_logits_give_the_same_gradients_in_chunks_and_half_weights_an_f32_loss() -> Result<()> {
    let fixture = newer("gemma2");
    let (vars, vb) =
        Formula::var_builder(Some(fixture.shapes.keys().cloned().collect()), |_| true, DType::F32);
    let (model, ids) =
        (CausalLm::new(&config_of(&fixture)?, vb)?, ids_of(&fixture)?.repeat((15, 1))?);
    let targets = fixture.targets()?.repeat((15, 1))?;
    let loss = model.loss(&ids, &targets, false)?;
    fixture.check_loss(&loss, fixture.held_out_loss)?;
    fixture.check_gradients(&vars, &backward(&loss)?)?;
    for fixture in ["gemma2", "llama", "qwen3-moe"].map(newer) {
        let (vars, model) = built(&fixture, DType::BF16)?;
        let loss = model.loss(&ids_of(&fixture)?, &fixture.targets()?, false)?;
        assert!(
            loss.dtype() == DType::F32 && number(&loss)? != number(&loss.to_dtype(DType::BF16)?)?
        );
        assert!((number(&loss)? / fixture.held_out_loss - 1.0).abs() < 0.02);
        let grads = backward(&loss)?;
        assert!(
            vars.all_vars()
                .iter()
                .all(|var| grads.get(var).is_some_and(|grad| grad.dtype() == DType::BF16))
        );
    }
    Ok(())
}

#[test]
fn bad_arguments_are_errors() -> Result<()> {
    let ((_, model), ids) = (built(&newer("llama"), DType::F32)?, ids_of(&newer("llama"))?);
    let (short, far) = (ids.narrow(1, 0, 3)?, (ids.to_dtype(DType::I64)? + 20.0)?);
    let additive = (ids.to_dtype(DType::F32)? * -1e9)?;
    for (pass, cause) in [
        (Pass { mask: Some(&short), ..Pass::default() }, "the mask has shape [2, 3]"),
        (Pass { mask: Some(&additive), ..Pass::default() }, "negative values"),
        (Pass { positions: Some(&short), ..Pass::default() }, "the positions have shape"),
        (Pass { positions: Some(&far), ..Pass::default() }, "below 20"),
        (
            Pass { cache: Some(&mut Cache::default()), checkpoint_layers: true, ..Pass::default() },
            "one of the two",
        ),
    ] {
        assert_error(model.hidden_states(&ids, pass), cause);
    }
    assert_error(
        model.loss(&ids.repeat((1, 3))?, &ids, false),
        "27 positions, expected at most 20",
    );
    assert_error(model.generate(&[], 1, &[]), "expected [batch, positions]");
    Ok(())
}

#[test]
fn a_config_that_the_model_cannot_follow_is_refused() {
    for (name, key, value, message) in [
        ("llama", "model_type", json!("gpt2"), "expected one of llama"),
        ("llama", "num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("llama", "num_hidden_layers", json!(1u64 << 40), "expected 1 to 4096"),
        ("llama", "head_dim", json!(1u64 << 31), "expected 1 to 4096"),
        ("llama", "rope_scaling", json!({ "type": "spiral" }), "unknown variant `spiral`"),
        ("llama", "rope_scaling", json!({ "type": "linear" }), "missing field `factor`"),
        ("llama", "rope_scaling", json!(7), "expected an object"),
        ("llama", "hidden_act", json!("quick"), "hidden_act is \"quick\""),
        ("gemma", "use_bidirectional_attention", json!(true), "expected false"),
        ("qwen2", "layer_types", json!(["sliding_attention"]), "layer_types has"),
        (
            "qwen2",
            "quantization_config",
            json!({ "load_in_4bit": true }),
            "quantized, as by bitsandbytes",
        ),
        ("mixtral", "output_router_logits", json!(true), "output_router_logits is true"),
    ] {
        let mut json = newer(name).config;
        json[key] = value;
        assert_error(Config::from_json(&json), message);
    }
}
