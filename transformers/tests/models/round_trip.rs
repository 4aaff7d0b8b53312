//! From transformers or timm, through training here, and back. tools/pytorch/round_trip.py runs this test on
//! folders that those have saved, and loads what it saves. Its fixtures then hold what Python made of them.
#![cfg(not(feature = "cuda"))]

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle::{DType, Device, Tensor, safetensors};
use candle_fused_transformers::{evaluating, training};
use candle_nn::pretrained::{Lora, LoraConfig, Weights, read_json};
use candle_nn::{Optimizer, SGD, VarMap, manual_seed, no_grad};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::fixture::{Fixture, Model, SEED, WithOptions, folder, weight};
use crate::ours::{self, LABELS};

/// Where the script has put a folder for each trip.
const SCRIPT_FOLDER: &str = "ROUND_TRIP_FOLDER";
const TOLERANCE: f64 = 1e-4;

#[derive(Deserialize)]
struct Trip {
    /// The fixture that has the model's family and inputs.
    case: String,
    config: Value,
    shapes: BTreeMap<String, Vec<usize>>,
    has_new_head: bool,
    task: Option<String>,
    targets: Vec<String>,
    modules_to_save: Vec<String>,
    tokens: BTreeMap<String, Vec<u32>>,
    dropout: f32,
    #[serde(default)]
    stages: BTreeMap<String, Stage>,
}

#[derive(Deserialize, Serialize)]
struct Stage {
    /// In a fixture, a sample of those that Python gave.
    logits: Vec<f64>,
    /// Of the saved config, and the names and shapes of the saved tensors.
    digest: String,
}

struct Run<'a> {
    trip: &'a Trip,
    fixture: Fixture,
    scratch: &'a Path,
}

impl Run<'_> {
    fn open(&mut self, name: &str) -> Result<Weights> {
        let path = self.scratch.join(name);
        let mut weights = Weights::open(&path, self.fixture.dtype(), &Device::Cpu)?;
        if !self.fixture.is_convolutional() {
            self.fixture.config = read_json(path.join("config.json"))?;
        }
        if self.trip.has_new_head && name == "source" {
            self.fixture.config["num_labels"] = LABELS.len().into();
            weights = weights.with_labels(&LABELS);
        }
        manual_seed(SEED);
        Ok(weights)
    }

    /// Those of the positions that have a target.
    fn logits(&self, model: &mut Model) -> Result<Vec<f64>> {
        let inputs = self.fixture.inputs(self.fixture.dtype())?;
        let logits =
            no_grad(|| evaluating(|| self.fixture.options(&inputs).run(|| model(&inputs))))?;
        let rows: Vec<Vec<f64>> =
            logits.flatten_to(logits.rank() - 2)?.to_dtype(DType::F64)?.to_vec2()?;
        let targets: Vec<i64> = self.fixture.targets()?.flatten_all()?.to_vec1()?;
        Ok(rows
            .into_iter()
            .zip(targets)
            .filter(|(_, target)| *target >= 0)
            .flat_map(|(row, _)| row)
            .collect())
    }

    /// Larger steps would amplify rounding, which differs between CPUs, past the tolerance.
    fn learning_rate(&self) -> f64 {
        match self.trip.case.as_str() {
            "gemma" | "t5-flan" => 1e-3,
            _ if self.fixture.is_convolutional() => 1e-3,
            _ => 0.05,
        }
    }

    fn train(&self, model: &mut Model, vars: &VarMap) -> Result<Vec<f64>> {
        let (before, inputs) = (self.logits(model)?, self.fixture.inputs(self.fixture.dtype())?);
        let mut optimizer = SGD::new(vars.all_vars(), self.learning_rate())?;
        for _ in 0..2 {
            optimizer.backward_step(&training(|| self.fixture.loss_of(model, &inputs))?)?;
        }
        let after = self.logits(model)?;
        ensure!(
            largest_gap(&after, &before) > 5.0 * TOLERANCE,
            "the training has changed too little to show"
        );
        Ok(after)
    }

    fn lora_config(&self) -> LoraConfig {
        let mut config =
            LoraConfig::new(&self.trip.targets).rank(2).alpha(6.0).dropout(self.trip.dropout);
        for (layer, ids) in &self.trip.tokens {
            config = config.trainable_tokens(layer, ids);
        }
        if let Some(task) = &self.trip.task {
            config = config.for_model("source", task);
        }
        config.modules_to_save(&self.trip.modules_to_save)
    }

    fn stages(&mut self) -> Result<BTreeMap<String, Stage>> {
        let weights = self.open("source")?;
        let mut model = ours::build(&self.fixture, weights.var_builder())?;
        let in_full = self.train(&mut model, &weights.trainable()?)?;
        weights.save(self.scratch.join("full"))?;

        let weights = self.open("source")?;
        let lora = Lora::new(weights.var_builder(), self.lora_config())?;
        let mut model = ours::build(&self.fixture, lora.var_builder())?;
        let adapted = self.train(&mut model, &lora.trainable()?)?;
        lora.save(self.scratch.join("lora"))?;
        lora.merge()?;
        weights.save(self.scratch.join("merged"))?;

        let mut stages = BTreeMap::new();
        for (name, logits) in [("full", in_full), ("lora", adapted.clone()), ("merged", adapted)] {
            let vb = match name {
                "lora" => Lora::load(self.open("source")?.var_builder(), self.scratch.join(name))?
                    .var_builder(),
                _ => self.open(name)?.var_builder(),
            };
            let gap = largest_gap(&self.logits(&mut ours::build(&self.fixture, vb)?)?, &logits);
            ensure!(gap <= TOLERANCE, "{name} is off by {gap:e} when it is loaded here");
            stages.insert(
                name.to_owned(),
                Stage { logits, digest: digest(&self.scratch.join(name))? },
            );
        }
        Ok(stages)
    }
}

fn largest_gap(found: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap()
}

fn digest(folder: &Path) -> Result<String> {
    let prefix = if folder.ends_with("lora") { "adapter_" } else { "" };
    let tensors =
        safetensors::load(folder.join(format!("{prefix}model.safetensors")), &Device::Cpu)?;
    let shapes: BTreeMap<_, _> = tensors.iter().map(|(key, tensor)| (key, tensor.dims())).collect();
    let mut described = json!([read_json(folder.join(format!("{prefix}config.json")))?, shapes]);
    described.sort_all_objects();
    Ok(sha1_smol::Sha1::from(described.to_string()).digest().to_string())
}

fn run(trip: &Trip, scratch: &Path) -> Result<BTreeMap<String, Stage>> {
    Run { trip, fixture: Fixture::read(&trip.case), scratch }.stages()
}

fn run_for_script(scratch: &Path) -> Result<()> {
    let stages = run(&Trip::deserialize(read_json(scratch.join("trip.json"))?)?, scratch)?;
    Ok(fs::write(scratch.join("stages.json"), serde_json::to_vec(&stages)?)?)
}

fn check_fixture(path: &Path) -> Result<()> {
    let (trip, scratch) = (Trip::deserialize(read_json(path)?)?, tempfile::tempdir()?);
    let source = scratch.path().join("source");
    fs::create_dir(&source)?;
    fs::write(source.join("config.json"), trip.config.to_string())?;
    let tensor = |(key, dims): (&String, &Vec<usize>)| {
        let is_count = key.ends_with("num_batches_tracked");
        let tensor =
            if is_count { Tensor::new(0i64, &Device::Cpu) } else { weight(key, dims, DType::F32) };
        Ok((key.clone(), tensor?))
    };
    safetensors::save(
        &trip.shapes.iter().map(tensor).collect::<Result<_>>()?,
        source.join("model.safetensors"),
    )?;
    for (name, stage) in run(&trip, scratch.path())? {
        let expected = trip.stages.get(&name).context("a stage is missing")?;
        ensure!(stage.digest == expected.digest, "{name} has other files than Python last loaded");
        let sample: Vec<f64> =
            stage.logits.iter().step_by(stage.logits.len().div_ceil(24)).copied().collect();
        let gap = largest_gap(&sample, &expected.logits);
        ensure!(gap <= TOLERANCE, "{name} is {gap:e} from Python's logits");
    }
    Ok(())
}

#[test]
fn what_is_saved_means_the_same_in_python() -> Result<()> {
    let (trips, check): (_, fn(&Path) -> Result<()>) = match std::env::var_os(SCRIPT_FOLDER) {
        Some(folder) => (PathBuf::from(folder), run_for_script),
        None => (folder().join("round-trips"), check_fixture),
    };
    let paths: Vec<PathBuf> = fs::read_dir(trips)?.map(|entry| entry.unwrap().path()).collect();
    let failure =
        |path: &PathBuf| Some(format!("{:?}: {:#}", path.file_stem()?, check(path).err()?));
    let failures: Vec<String> = paths.iter().filter_map(failure).collect();
    assert!(!paths.is_empty() && failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
