//! `CausalLm`, from configs of both ages.

use anyhow::{Context, Result};
use candle::{DType, Tensor};
use candle_fused_transformers::causal_lm::{CausalLm, Config};
use candle_fused_transformers::{evaluating, training};
use candle_nn::{VarMap, backward, manual_seed};
use serde_json::json;

use crate::fixture::{Fixture, SEED, device, number};

const NEWER: [&str; 9] =
    ["llama", "llama-yarn", "qwen2", "qwen3", "mistral", "mixtral", "gemma", "gemma3", "phi3"];
const OLDER: [&str; 8] =
    ["llama", "qwen2", "qwen3", "mistral", "mixtral", "gemma", "gemma3", "phi3-long"];

fn built(fixture: &Fixture) -> Result<(VarMap, CausalLm)> {
    let mut json = fixture.config.clone();
    json["model_type"] = fixture.family.replace("gemma3", "gemma3_text").into();
    let (vars, vb) = fixture.variables(DType::F32)?;
    Ok((vars, CausalLm::new(&Config::from_json(&json)?.limited_to(20), vb)?))
}

#[test]
fn every_model_type_has_transformers_loss_and_gradients() -> Result<()> {
    for name in
        NEWER.map(|name| format!("configs/{name}")).into_iter().chain(OLDER.map(str::to_owned))
    {
        let fixture = Fixture::read(&name);
        let check = || {
            let ((vars, mut model), ids) = (built(&fixture)?, fixture.inputs(DType::F32)?.ids);
            let targets = fixture.targets()?;
            manual_seed(SEED);
            let loss = training(|| model.loss(&ids, &targets, true))?;
            fixture.check_loss(&loss, fixture.loss)?;
            fixture.check_gradients(&vars, &backward(&loss)?)
        };
        check().context(name)?;
    }
    Ok(())
}

#[test]
fn generation_picks_the_likeliest_tokens_and_stops() -> Result<()> {
    for name in NEWER {
        let (_, mut model) = built(&Fixture::read(&format!("configs/{name}")))?;
        let prompt = [3, 9, 27, 14];
        let reply = model.generate(&prompt, 5, &[]).context(name)?;
        let inputs = Tensor::new([&prompt[..], &reply[..4]].concat(), &device())?.unsqueeze(0)?;
        let mut loss_of = |last: u32| {
            let targets = Tensor::new([vec![-100; 7], vec![i64::from(last)]].concat(), &device())?;
            number(&evaluating(|| model.loss(&inputs, &targets.unsqueeze(0)?, false))?)
        };
        let least = loss_of(reply[4])?;
        assert!((0..29).step_by(4).all(|other| loss_of(other).unwrap() >= least), "{name}");
        assert_eq!(model.generate(&prompt, 5, &[])?, reply, "{name}");
        assert!(model.generate(&prompt, 5, &reply[..1])?.is_empty());
        assert_eq!(model.generate(&[3; 18], usize::MAX, &[])?.len(), 2);
    }
    Ok(())
}

#[test]
fn a_config_that_the_model_cannot_follow_is_refused() {
    for (name, key, value, message) in [
        ("llama", "model_type", json!("gpt2"), "expected one of llama"),
        ("llama", "num_attention_heads", json!(0), "num_attention_heads is 0"),
        ("llama", "rope_scaling", json!({ "type": "spiral" }), "unknown variant `spiral`"),
        ("llama", "rope_scaling", json!({ "type": "linear" }), "missing field `factor`"),
        ("llama", "rope_scaling", json!(7), "expected an object"),
        ("llama", "hidden_act", json!("quick"), "hidden_act is \"quick\""),
        ("gemma", "use_bidirectional_attention", json!(true), "expected false"),
        ("qwen2", "layer_types", json!(["sliding_attention"]), "layer_types has"),
    ] {
        let mut json = Fixture::read(&format!("configs/{name}")).config;
        json[key] = value;
        let error = Config::from_json(&json).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
