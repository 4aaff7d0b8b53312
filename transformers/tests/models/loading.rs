//! Models that start from an empty `VarMap`, or from a folder.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use candle::{DType, safetensors};
use candle_fused_transformers::{evaluating, training};
use candle_nn::pretrained::{Lora, LoraConfig, Weights, read_json};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, backward, gradcheck};
use serde_json::json;

use crate::fixture::{Fixture, Group, WithOptions, device, folder, for_each, number};
use crate::modes::assert_error;
use crate::ours;

#[test]
fn an_empty_var_map_builds_the_model_of_the_reference_ready_to_train() {
    let small = ["convnext-atto", "mobilenetv4-small", "mobilenetv4-hybrid"];
    for_each(
        |fixture| fixture.takes_options() || small.contains(&&*fixture.name),
        |fixture| {
            // Under some seeds, stochastic depth drops a branch for every sample, and its gradient is rightly zero.
            candle_nn::manual_seed(0);
            let (vars, inputs) = (VarMap::new(), fixture.inputs(DType::F32)?);
            let mut model =
                ours::build(fixture, VarBuilder::from_varmap(&vars, DType::F32, &device()))?;
            let made: BTreeSet<String> = vars.data().lock().unwrap().keys().cloned().collect();
            let expected: BTreeSet<String> = fixture.shapes.keys().cloned().collect();
            let constants = ["model.encoder.embed_positions.weight", "cls.predictions.bias"];
            let differing: Vec<_> = made
                .symmetric_difference(&expected)
                .filter(|key| !constants.contains(&key.as_str()))
                .collect();
            ensure!(differing.is_empty(), "{differing:?}");
            let grads = backward(&training(|| fixture.loss_of(&mut model, &inputs))?)?;
            // An expert may get no token.
            let audit = gradcheck::audit(&vars, &grads)?;
            ensure!(audit.passed() || fixture.family == "mixtral", "{audit}");
            for (name, var) in vars.data().lock().unwrap().iter().filter(|(_, var)| var.rank() > 1)
            {
                let size = grads.get(var).map(|gradient| number(&gradient.abs()?)).transpose()?;
                ensure!(size != Some(0.0), "the gradient of {name} is zero");
            }
            Ok(())
        },
    );
}

#[test]
fn every_step_reaches_the_model_and_the_saved_folder() {
    for_each(
        |fixture| !fixture.is_convolutional(),
        |fixture| {
            let (scratch, inputs) = (tempfile::tempdir()?, fixture.inputs(DType::F32)?);
            safetensors::save(
                &fixture.tensors(DType::F32)?,
                scratch.path().join("model.safetensors"),
            )?;
            let open = || Weights::open(scratch.path(), DType::F32, &device());
            let weights = open()?;
            let mut model = ours::build(fixture, weights.var_builder())?;
            let before = number(&evaluating(|| fixture.loss_of(&mut model, &inputs))?)?;
            let mut optimizer = AdamW::new_lr(weights.trainable()?.all_vars(), 1e-3)?;
            for _ in 0..2 {
                optimizer.backward_step(&evaluating(|| fixture.loss_of(&mut model, &inputs))?)?;
            }
            weights.save(scratch.path())?;
            let mut fresh = ours::build(fixture, open()?.var_builder())?;
            let [trained, loaded] = [&mut model, &mut fresh]
                .map(|model| number(&evaluating(|| fixture.loss_of(model, &inputs))?));
            let (trained, loaded) = (trained?, loaded?);
            ensure!(
                trained < before && trained == loaded,
                "{before}, then {trained}, and {loaded} once loaded"
            );
            Ok(())
        },
    );
}

#[test]
fn a_saved_adapter_has_the_keys_and_settings_that_peft_writes() -> Result<()> {
    let (fixture, scratch) = (Fixture::read("llama-lora"), tempfile::tempdir()?);
    let config = LoraConfig::new(&["lm_head", "q_proj", "v_proj"]).rank(3).alpha(5.0).dropout(0.1);
    let lora =
        Lora::new(fixture.variables(DType::F32)?.1, config.modules_to_save(&["model.norm"]))?;
    let _model = ours::build(&fixture, lora.var_builder())?;
    lora.save(scratch.path())?;
    let [ours, peft] = [scratch.path(), &folder().join("llama-lora")].map(|folder| -> Result<_> {
        let tensors =
            safetensors::load(folder.join("adapter_model.safetensors"), &candle::Device::Cpu)?;
        let shapes: BTreeSet<_> =
            tensors.iter().map(|(key, tensor)| (key.clone(), tensor.dims().to_vec())).collect();
        let config: serde_json::Value =
            serde_json::from_slice(&std::fs::read(folder.join("adapter_config.json"))?)?;
        Ok((shapes, config))
    });
    let ((shapes, config), (peft_shapes, peft_config)) = (ours?, peft?);
    assert_eq!(shapes, peft_shapes);
    for (key, value) in config.as_object().unwrap() {
        let theirs = &peft_config[key];
        assert!(value == theirs || value.is_number() && value.as_f64() == theirs.as_f64(), "{key}");
    }
    Ok(())
}

#[test]
fn a_config_that_was_changed_in_code_is_saved_with_the_change_or_refused() -> Result<()> {
    for (name, key, value, is_saved) in [
        ("bert", "num_hidden_layers", json!(1), true),
        ("qwen2", "tie_word_embeddings", json!(true), true),
        ("llama", "hidden_act", json!("gelu"), true),
        ("modernbert-classes", "classifier_pooling", json!("cls"), true),
        ("dinov2", "layer_norm_eps", json!(0.5), true),
        ("whisper", "encoder_layers", json!(1), true),
        ("mistral", "rope_parameters", json!({ "rope_theta": 7.0 }), false),
    ] {
        let (mut fixture, scratch) = (Fixture::read(name), tempfile::tempdir()?);
        if fixture.generates() {
            // As today's transformers writes it.
            fixture.config = Group::all_of(name)?.remove(0).config;
        }
        let (config, inputs) = (scratch.path().join("config.json"), fixture.inputs(DType::F32)?);
        let mut tensors = fixture.tensors(DType::F32)?;
        tensors.retain(|stored, _| key != "tie_word_embeddings" || stored != "lm_head.weight");
        safetensors::save(&tensors, scratch.path().join("model.safetensors"))?;
        std::fs::write(&config, fixture.config.to_string())?;
        fixture.config[key] = value;
        let open = || Weights::open(scratch.path(), DType::F32, &device());
        let loss = |fixture: &Fixture, weights: &Weights| {
            let mut model = ours::build(fixture, weights.var_builder())?;
            number(&evaluating(|| fixture.loss_of(&mut model, &inputs))?)
        };
        let mut weights = open()?;
        let in_memory = loss(&fixture, &weights)?;
        if !is_saved {
            assert_error(weights.trainable(), "expected `with_config`");
            weights = open()?.with_config(fixture.config.clone());
            loss(&fixture, &weights)?;
        }
        weights.save(scratch.path())?;
        fixture.config = read_json(&config)?;
        assert_eq!(loss(&fixture, &open()?)?, in_memory, "{name}");
    }
    Ok(())
}

#[test]
fn a_missing_key_is_an_error() -> Result<()> {
    let fixture = Fixture::read("llama");
    let mut tensors = fixture.tensors(DType::F32)?;
    tensors.remove("model.layers.1.mlp.up_proj.weight");
    assert_error(
        ours::build(&fixture, VarBuilder::from_tensors(tensors, DType::F32, &device())),
        "up_proj",
    );
    Ok(())
}
