//! Every key of a config is followed or refused. tools/pytorch/make_config_key_fixtures.py varies them.
#![cfg(not(feature = "cuda"))]

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, ensure};
use candle::{DType, Device, Shape, Tensor, Var};
use candle_fused_transformers::causal_lm;
use candle_fused_transformers::{evaluating, training};
use candle_nn::pretrained::read_json;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap, backward, manual_seed};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::fixture::{Fixture, SEED, folder, noise, number, weight};
use crate::modes::assert_error;
use crate::ours;

#[derive(Deserialize)]
struct Group {
    config: Value,
    variants: Vec<Variant>,
}

#[derive(Deserialize)]
struct Variant {
    /// Empty for the config as it is.
    #[serde(default)]
    path: Vec<String>,
    #[serde(default)]
    value: Value,
    /// The keys of the weights that the change adds or removes.
    #[serde(default)]
    other_keys: BTreeSet<String>,
    /// Both losses, the norm of all gradients and their product with a probe, unless transformers fails.
    results: Option<[f64; 4]>,
}

impl Variant {
    fn apply(&self, mut config: Value) -> Value {
        let Some((key, outer)) = self.path.split_last() else { return config };
        let part = outer.iter().fold(&mut config, |part, key| &mut part[key]);
        part[key] = self.value.clone();
        if self.value == "absent" {
            part.as_object_mut().unwrap().remove(key);
        }
        config
    }
}

/// Has these keys, in any shape that the model asks for.
struct Formula(BTreeSet<String>, VarMap);

impl SimpleBackend for Formula {
    fn get(
        &self,
        shape: Shape,
        key: &str,
        _: Init,
        dtype: DType,
        _: &Device,
    ) -> candle::Result<Tensor> {
        if !self.contains_tensor(key) {
            candle::bail!("no weight {key}")
        }
        let var = Var::from_tensor(&weight(key, shape.dims(), dtype)?)?;
        Ok(self.1.data().lock().unwrap().entry(key.to_owned()).or_insert(var).as_tensor().clone())
    }

    fn get_unchecked(&self, key: &str, _: DType, _: &Device) -> candle::Result<Tensor> {
        candle::bail!("no shape for {key}")
    }

    fn contains_tensor(&self, key: &str) -> bool {
        self.0.contains(key)
    }
}

fn results(fixture: &Fixture, other_keys: &BTreeSet<String>) -> Result<[f64; 4]> {
    let (vars, usual) = (VarMap::new(), fixture.shapes.keys().cloned().collect());
    // Some variants saturate the attention, which magnifies roundings. Not all models take f64.
    let dtype = if fixture.takes_options() { DType::F64 } else { DType::F32 };
    let backend = Formula(other_keys ^ &usual, vars.clone());
    let mut model =
        ours::build(fixture, VarBuilder::from_backend(Box::new(backend), dtype, Device::Cpu))?;
    let inputs = fixture.inputs(dtype)?;
    let held_out = number(&evaluating(|| fixture.loss_of(&mut model, &inputs))?)?;
    manual_seed(SEED);
    let loss = training(|| fixture.loss_of(&mut model, &inputs))?;
    let (grads, mut squares, mut product) = (backward(&loss)?, 0.0, 0.0);
    for (name, var) in vars.data().lock().unwrap().iter() {
        let Some(gradient) = grads.get(var) else { continue };
        let gradient = gradient.to_dtype(DType::F64)?;
        squares += number(&gradient.sqr()?)?;
        product += number(&(noise(&format!("probe {name}"), gradient.dims())? * gradient)?)?;
    }
    Ok([held_out, number(&loss)?, squares.sqrt(), product])
}

/// Whether the variant was followed, refused, or beyond transformers too.
fn check(fixture: &Fixture, variant: &Variant) -> Result<&'static str> {
    let found = catch_unwind(AssertUnwindSafe(|| results(fixture, &variant.other_keys)));
    match (found.or_else(|_| anyhow::bail!("a panic"))?, variant.results) {
        (_, None) => Ok("invalid"),
        (Ok(found), Some(expected)) => {
            let scales = [expected[0], expected[1], expected[2], expected[2]];
            let is_near =
                |at: usize| (found[at] - expected[at]).abs() <= fixture.tolerance() * scales[at];
            ensure!((0..4).all(is_near), "{found:?}, expected {expected:?}");
            Ok("followed")
        }
        (Err(error), Some(_)) => {
            let message = error.to_string();
            ensure!(variant.path.iter().any(|key| message.contains(key)), "{message}");
            println!("{}: {message}", fixture.name);
            Ok("refused")
        }
    }
}

#[test]
fn each_key_is_followed_or_named_in_an_error() -> Result<()> {
    let (mut outcomes, mut failures) = (Vec::new(), Vec::new());
    for entry in std::fs::read_dir(folder().join("config-keys"))? {
        let path = entry?.path();
        let mut fixture = Fixture::read(path.file_stem().unwrap().to_str().unwrap());
        for group in Vec::<Group>::deserialize(read_json(&path)?)? {
            ensure!(
                group.variants[0].results.is_some(),
                "{path:?} lacks the plain config's results"
            );
            for variant in &group.variants {
                fixture.config = variant.apply(group.config.clone());
                match check(&fixture, variant) {
                    Ok(outcome) => outcomes.push(outcome),
                    Err(error) => failures.push(format!(
                        "{} {:?} = {}: {error}",
                        fixture.name, variant.path, variant.value
                    )),
                }
            }
        }
    }
    let [followed, refused, invalid] = ["followed", "refused", "invalid"]
        .map(|kind| outcomes.iter().filter(|&&outcome| outcome == kind).count());
    println!("{followed} followed, {refused} refused, and {invalid} that transformers refuses");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(followed >= 2937, "fewer variants are followed than were");
    Ok(())
}

#[test]
fn no_number_in_a_config_is_a_panic_or_an_abort() -> Result<()> {
    for entry in std::fs::read_dir(folder().join("config-keys"))? {
        let path = entry?.path();
        let mut fixture = Fixture::read(path.file_stem().unwrap().to_str().unwrap());
        let vb = VarBuilder::from_tensors(fixture.tensors(DType::F32)?, DType::F32, &Device::Cpu);
        let inputs = fixture.inputs(DType::F32)?;
        for group in Vec::<Group>::deserialize(read_json(&path)?)? {
            let numbers = group.variants.iter().filter(|variant| variant.value.is_number());
            for path in numbers.map(|variant| &variant.path).collect::<BTreeSet<_>>() {
                for value in [json!(0), json!(1), json!(-3), json!(1u64 << 40), json!(u64::MAX)] {
                    println!("{} {path:?} = {value}", fixture.name);
                    let variant = Variant {
                        path: path.clone(),
                        value,
                        other_keys: BTreeSet::new(),
                        results: None,
                    };
                    fixture.config = variant.apply(group.config.clone());
                    // Some of these values are valid.
                    drop(ours::build(&fixture, vb.clone()).and_then(|mut model| model(&inputs)));
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_key_that_only_changes_the_training_is_refused_there() -> Result<()> {
    for (name, key) in [("mixtral", "output_router_logits"), ("whisper", "apply_spec_augment")] {
        let mut fixture = Fixture::read(name);
        fixture.config[key] = true.into();
        let (mut model, inputs) =
            (ours::build(&fixture, fixture.variables(DType::F32)?.1)?, fixture.inputs(DType::F32)?);
        model(&inputs)?;
        assert_error(training(|| model(&inputs)), &format!("cannot train: {key} is true"));
    }
    Ok(())
}

#[test]
fn a_foreign_or_oversized_config_is_refused() {
    let mut bert = Fixture::read("bert");
    bert.config["model_type"] = "roberta".into();
    assert_error(
        ours::build(&bert, VarBuilder::zeros(DType::F32, &Device::Cpu)),
        "model_type is \"roberta\"",
    );
    for (name, key, value) in [
        ("llama", "num_hidden_layers", json!(1u64 << 40)),
        ("llama", "head_dim", json!(1u64 << 31)),
        ("qwen3", "max_position_embeddings", json!(1 << 24)),
        ("gemma3", "sliding_window_pattern", json!(0)),
        ("qwen2", "quantization_config", json!({ "quant_method": "fp8" })),
    ] {
        let mut json = Fixture::read(&format!("configs/{name}")).config;
        json[key] = value;
        assert_error(causal_lm::Config::from_json(&json), key);
    }
}
