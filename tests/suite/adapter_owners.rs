//! What was trained is saved, or there is an error.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use candle_core::DType;
use candle_fused::manual_seed;
use candle_fused::pretrained::{Architecture, Lora, LoraConfig, Weights};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::pretrained::open;
use crate::support::assert_error;
use crate::table::device;
use crate::tiny_lm::{TinyLm, adapted_logits, assert_same_logits, folder, json_in, saved_logits};

fn up() -> LoraConfig {
    LoraConfig::new(&["up"]).rank(2)
}

fn trained(weights: &Weights, config: LoraConfig) -> Result<(Lora<'static>, TinyLm)> {
    let (lora, model) = TinyLm::adapted(weights.var_builder(), config)?;
    model.train(&lora.trainable()?, false)?;
    Ok((lora, model))
}

#[test]
fn the_base_is_not_saved_without_its_adapter() -> Result<()> {
    let folder = folder(false)?;
    let weights = open(&folder)?;
    let (lora, model) = trained(&weights, up())?;
    assert_error(weights.save(&folder), "expected `Lora::merge` first");
    assert_error(Lora::new(lora.var_builder(), up()), "the base is another LoRA");
    drop((lora, model));
    assert_error(weights.save(&folder), "expected `Lora::merge` first");
    TinyLm::new(&weights.var_builder())?.train(&weights.trainable()?, false)?;
    Ok(weights.save(&folder)?)
}

#[test]
fn an_adapter_in_the_folder_of_a_model_is_not_passed_over() -> Result<()> {
    let folder = folder(false)?;
    let (lora, model) = trained(&open(&folder)?, up())?;
    lora.save(&folder)?;
    assert_error(open(&folder), "it also has an adapter");
    assert_eq!(adapted_logits(folder.path().join("model.safetensors"), &folder)?, model.logits()?);
    Ok(())
}

#[test]
fn a_head_that_a_saved_adapter_lacks_is_not_made_up() -> Result<()> {
    let (folder, adapter) = (folder(false)?, tempfile::tempdir()?);
    trained(&open(&folder)?, up())?.0.save(&adapter)?;
    let head = |weights: Weights| {
        let vb = Lora::load(weights.with_labels(&["a"]).var_builder(), &adapter)?.var_builder();
        Architecture::new("TinyForClasses").head(&["score"], 1).declare(&vb);
        candle_fused::linear(4, 1, vb.pp("score"))
    };
    assert_error(head(open(&folder)?), "neither the base nor the adapter has score.weight");
    head(open(&folder)?.initialize(&["score"])?)?;
    Ok(())
}

#[test]
fn a_merged_adapter_does_not_train_on() -> Result<()> {
    let folder = folder(false)?;
    let (lora, model) = trained(&open(&folder)?, up().modules_to_save(&["norm"]))?;
    let vars = lora.trainable()?;
    lora.merge()?;
    let merged = model.logits()?;
    assert_error(model.train(&vars, false), "has been merged");
    assert_error(lora.merge(), "has been merged");
    assert_error(lora.save(folder.path().join("adapter")), "has been merged");
    assert_eq!(model.logits()?, merged);
    Ok(())
}

#[test]
fn one_of_two_adapters_merges_only_once_the_other_is_gone() -> Result<()> {
    let folder = folder(false)?;
    let weights = open(&folder)?;
    let (other, (lora, model)) = (trained(&weights, up())?, trained(&weights, up())?);
    let (expected, others) = (model.logits()?, other.1.logits()?);
    assert_error(lora.merge(), "another LoRA uses model.up.weight");
    assert_eq!(other.1.logits()?, others);
    drop(other);
    lora.merge()?;
    weights.save(&folder)?;
    assert_same_logits(&saved_logits(&folder)?, &expected);
    Ok(())
}

#[test]
fn running_statistics_belong_to_the_adapter() -> Result<()> {
    let (folder, adapter) = (folder(false)?, tempfile::tempdir()?);
    let (weights, before) = (open(&folder)?, saved_logits(&folder)?);
    let (lora, model) = TinyLm::adapted(weights.var_builder(), up())?;
    model.train(&lora.trainable()?, true)?;
    assert_eq!(TinyLm::new(&weights.var_builder())?.logits()?, before);
    lora.save(&adapter)?;
    assert_eq!(adapted_logits(&folder, &adapter)?, model.logits()?);
    assert_eq!(json_in(&adapter, "adapter_config.json")["modules_to_save"], json!(["model.norm"]));
    Ok(())
}

#[test]
fn half_weights_refuse_an_update_that_they_would_round_away() -> Result<()> {
    let folder = folder(false)?;
    let weights = Weights::open(&folder, DType::BF16, &device())?;
    let (lora, model) = trained(&weights, up().alpha(0.002))?;
    let before = model.logits()?;
    assert_error(lora.merge(), "merge it into a base in f32");
    assert_eq!(model.logits()?, before);
    Ok(())
}

#[test]
fn a_key_or_an_option_that_would_be_left_out_is_an_error() -> Result<()> {
    let (folder, adapter) = (folder(false)?, tempfile::tempdir()?);
    trained(&open(&folder)?, up())?.0.save(&adapter)?;
    let plain = json_in(&adapter, "adapter_config.json");
    for (key, value) in [("init_lora_weights", json!("astra")), ("use_tomorrow", json!(true))] {
        let mut config = plain.clone();
        config[key] = value;
        std::fs::write(adapter.path().join("adapter_config.json"), config.to_string())?;
        assert_error(adapted_logits(&folder, &adapter), &format!("{key} is"));
    }
    std::fs::write(adapter.path().join("adapter_config.json"), plain.to_string())?;
    let path = adapter.path().join("adapter_model.safetensors");
    let tensors = candle_core::safetensors::load(&path, &device())?;
    let renamed = tensors.into_iter().map(|(key, tensor)| (key.replace(".up.", ".down."), tensor));
    candle_core::safetensors::save(&renamed.collect(), path)?;
    assert_error(adapted_logits(&folder, &adapter), "the adapter has model.down.lora_A.weight");
    Ok(())
}

fn sample(version: u32) -> PathBuf {
    PathBuf::from(format!("tests/fixtures/adapter-v{version}"))
}

/// In the first, the table trained in full, and the tied head with it.
#[test]
fn the_samples_of_each_version_give_the_logits_that_they_were_saved_with() -> Result<()> {
    for adapter in [sample(1), sample(2)] {
        let expected: Vec<f64> = serde_json::from_value(json_in(&adapter, "logits.json"))?;
        assert_same_logits(&adapted_logits(sample(1).join("base"), &adapter)?, &expected);
    }
    Ok(())
}

#[test]
#[ignore = "writes the sample, which must never change"]
fn write_the_sample_of_adapter_version_2() -> Result<()> {
    let base = open(sample(1).join("base"))?.var_builder();
    let (lora, model) = TinyLm::adapted(base, up().trainable_tokens("embed_tokens", &[5, 1]))?;
    model.train(&lora.trainable()?, true)?;
    lora.save(sample(2))?;
    Ok(std::fs::write(sample(2).join("logits.json"), json!(model.logits()?).to_string())?)
}

/// A user who calls anything at any time, and always works with the model that was built last.
struct User {
    scratch: PathBuf,
    /// The files that the weights were last in.
    source: PathBuf,
    weights: Weights,
    lora: Option<Lora<'static>>,
    model: TinyLm,
    earlier: Vec<(Option<Lora<'static>>, TinyLm)>,
    saved_adapter: Option<PathBuf>,
}

impl User {
    fn new(scratch: PathBuf, source: PathBuf) -> candle_core::Result<Self> {
        let weights = open(&source)?;
        let model = TinyLm::new(&weights.var_builder())?;
        Ok(Self {
            scratch,
            source,
            weights,
            lora: None,
            model,
            earlier: Vec::new(),
            saved_adapter: None,
        })
    }

    fn build(&mut self, lora: Option<Lora<'static>>) -> candle_core::Result<()> {
        let model =
            TinyLm::new(&lora.as_ref().map_or(self.weights.var_builder(), Lora::var_builder))?;
        model.logits()?;
        let earlier =
            (std::mem::replace(&mut self.lora, lora), std::mem::replace(&mut self.model, model));
        self.earlier.push(earlier);
        Ok(())
    }

    /// Whether there was anything to do. A saved model that differs is a panic.
    fn act(&mut self, action: &str, random: &mut StdRng) -> candle_core::Result<bool> {
        let (base, target) =
            (self.weights.var_builder(), self.scratch.join(random.random::<u64>().to_string()));
        match (action, &self.lora) {
            ("reload", _) => *self = Self::new(self.scratch.clone(), self.source.clone())?,
            ("build plain", _) => self.build(None)?,
            ("forget", _) => self.earlier.clear(),
            ("adapt", _) => self.build(Some(Lora::new(base, any_config(random))?))?,
            ("load adapter", _) => match &self.saved_adapter {
                Some(adapter) => self.build(Some(Lora::load(base, adapter)?))?,
                None => return Ok(false),
            },
            ("train", Some(lora)) => self.model.train(&lora.trainable()?, random.random())?,
            ("train", None) => self.model.train(&self.weights.trainable()?, random.random())?,
            ("merge", Some(lora)) => {
                let before = self.model.logits()?;
                lora.merge()?;
                assert_same_logits(&self.model.logits().unwrap(), &before);
            }
            ("save adapter", Some(lora)) => {
                lora.save(&target)?;
                let loaded = adapted_logits(&self.source, &target).unwrap();
                assert_same_logits(&loaded, &self.model.logits().unwrap());
                self.saved_adapter = Some(target);
            }
            ("save", _) => {
                self.weights.save(&target)?;
                assert_same_logits(&saved_logits(&target).unwrap(), &self.model.logits().unwrap());
                self.source = target;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

fn any_config(random: &mut StdRng) -> LoraConfig {
    let targets: &[&str] = if random.random_ratio(1, 3) { &["up", "lm_head"] } else { &["up"] };
    let config = LoraConfig::new(targets).rank(2);
    match random.random_range(0..7) {
        0 => config.modules_to_save(&["embed_tokens"]),
        1 => config.modules_to_save(&["lm_head"]),
        2 => config.modules_to_save(&["norm"]),
        3 => config.trainable_tokens("embed_tokens", &[5, 1]),
        4 => config.trainable_tokens("lm_head", &[3]),
        _ => config,
    }
}

#[test]
fn any_sequence_of_calls_ends_in_an_error_or_in_the_model_that_is_in_memory() -> Result<()> {
    const ACTIONS: [&str; 14] = [
        "reload",
        "build plain",
        "forget",
        "forget",
        "adapt",
        "adapt",
        "load adapter",
        "train",
        "train",
        "merge",
        "merge",
        "save adapter",
        "save",
        "save",
    ];
    let mut successes = BTreeMap::new();
    for seed in 0..if cfg!(feature = "cuda") { 12 } else { 300 } {
        let (mut random, folder) = (StdRng::seed_from_u64(seed), folder(seed % 3 == 0)?);
        manual_seed(seed);
        let mut user = User::new(folder.path().to_owned(), folder.path().to_owned())?;
        for _ in 0..25 {
            let action = ACTIONS[random.random_range(0..ACTIONS.len())];
            println!("seed {seed}: {action}");
            let has_acted = user.act(action, &mut random).unwrap_or(false);
            *successes.entry(action).or_insert(0) += u32::from(has_acted);
        }
    }
    assert!(successes.values().all(|&count| count > 0), "{successes:?}");
    Ok(())
}
