//! The trainer on models and tasks of a user's own.

use std::path::Path;

use anyhow::{Result, bail};
use candle_core::{DType, Device, ModuleT, Tensor};
use candle_finetune::trainer::{Decay, Loss, Outcome, Recipe, Run, Task, Trained, Trainer};
use candle_fused::distributed::Group;
use candle_fused::pretrained::{Lora, LoraConfig, Weights};
use candle_fused::{BatchNorm, Linear, Mode, VarBuilder, VarMap, loss};
use reference_fixtures::{noise, weight};
use serde_json::json;

use crate::support::*;

/// Learns to copy its input. The held-out targets are half of it, so their loss falls and then rises.
struct Copying {
    norm: Option<BatchNorm>,
    layer: Linear,
    pass_size: usize,
    held_out: Vec<usize>,
    /// Called with the number of each batch.
    on_batch: Box<dyn FnMut(usize) -> Result<()>>,
}

impl Copying {
    fn new(vb: VarBuilder, has_norm: bool) -> Result<Self> {
        let norm =
            has_norm.then(|| candle_fused::batch_norm(3, 1e-5, vb.pp("norm"))).transpose()?;
        let layer = candle_fused::linear_no_bias(3, 3, vb.pp("layer"))?;
        let held_out = (1000..1020).collect();
        Ok(Self { norm, layer, pass_size: 8, held_out, on_batch: Box::new(|_| Ok(())) })
    }
}

impl Task for Copying {
    type Example = usize;

    fn batch(&mut self, number: usize) -> Result<Vec<usize>> {
        (self.on_batch)(number)?;
        Ok((8 * number..8 * number + 8).collect())
    }

    fn held_out(&mut self) -> Result<Vec<Vec<usize>>> {
        Ok(vec![self.held_out.clone()])
    }

    fn passes(&self, examples: Vec<usize>) -> Vec<Vec<usize>> {
        examples.chunks(self.pass_size).map(<[usize]>::to_vec).collect()
    }

    fn loss(&mut self, examples: &[usize]) -> Result<Loss> {
        let rows =
            examples.iter().map(|at| noise(&format!("{at} of all"), &[3])?.to_dtype(DType::F32));
        let x = Tensor::stack(&rows.collect::<candle_core::Result<Vec<_>>>()?, 0)?;
        let is_training = candle_fused::mode() == Mode::Training;
        let normed =
            self.norm.as_ref().map_or(Ok(x.clone()), |norm| norm.forward_t(&x, is_training))?;
        let target = (x * if is_training { 1.0 } else { 0.5 })?;
        Ok(Loss::new(loss::mse(&normed.apply(&self.layer)?, &target)?, examples.len()))
    }
}

fn recipe() -> Recipe {
    let mut recipe = Recipe::new(30, 0.04);
    (recipe.decay, recipe.evaluate_every, recipe.save_every) = (Decay::Constant, Some(5), 4);
    recipe
}

fn fit(folder: &Path, recipe: Recipe, adjust: impl FnOnce(&mut Copying)) -> Result<Outcome> {
    let vars = VarMap::new();
    let mut task = Copying::new(VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu), false)?;
    vars.all_vars()[0].set(&Tensor::zeros((3, 3), DType::F32, &Device::Cpu)?)?;
    adjust(&mut task);
    let run = Run::open(folder, &Group::default())?.quiet();
    Trainer::new(&run, recipe, Trained::Variables(&vars), json!({ "batch": 8 }))?.fit(&mut task)
}

fn failing_at(batch: usize) -> Box<dyn FnMut(usize) -> Result<()>> {
    Box::new(move |number| if number == batch { bail!("the data has gone") } else { Ok(()) })
}

#[test]
fn it_keeps_the_best_checkpoint_beside_the_last_across_a_resume() -> Result<()> {
    let [whole, broken] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let outcome = fit(whole.path(), recipe(), |_| {})?;
    let (best, held_out) = (outcome.best.unwrap(), metric(whole.path(), "held_out_loss"));
    assert!(
        best.step == 15
            && held_out.iter().all(|&loss| loss >= best.loss)
            && held_out[3] == best.loss,
        "{held_out:?}"
    );
    assert_eq!(names_in(whole.path()), ["loss.svg", "metrics.jsonl", "step-15", "step-30"]);

    assert_error(
        fit(broken.path(), recipe(), |task| task.on_batch = failing_at(22)),
        "the data has gone",
    );
    assert_eq!(names_in(broken.path()), ["loss.svg", "metrics.jsonl", "step-15", "step-22"]);
    let mut other = recipe();
    other.max_norm = 2.0;
    assert_error(
        fit(broken.path(), other, |_| {}),
        "the checkpoint has max-norm \"1\", but this run has \"2\"",
    );
    fit(broken.path(), recipe(), |_| {})?;
    assert_eq!(names_in(broken.path()), names_in(whole.path()));
    assert_eq!(metric(broken.path(), "loss"), metric(whole.path(), "loss"));
    Ok(())
}

#[test]
fn early_stopping_needs_a_validation_set() -> Result<()> {
    let (folder, mut recipe) = (tempfile::tempdir()?, recipe());
    recipe.patience = Some(2);
    assert_error(fit(folder.path(), recipe, |task| task.held_out.clear()), "nothing is held out");
    Ok(())
}

#[test]
fn a_step_is_the_same_in_passes_of_unequal_size() -> Result<()> {
    let [whole, parts] = [tempfile::tempdir()?, tempfile::tempdir()?];
    fit(whole.path(), recipe(), |_| {})?;
    fit(parts.path(), recipe(), |task| task.pass_size = 3)?;
    let [whole, parts] = [whole, parts].map(|folder| metric(folder.path(), "loss"));
    assert!(whole.len() == 30 && whole.iter().zip(parts).all(|(a, b)| (a - b).abs() < 1e-5));
    Ok(())
}

#[test]
fn a_save_that_fails_midway_does_not_end_the_run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let in_the_way = folder.path().join("step-4");
    let outcome = fit(folder.path(), recipe(), |task| {
        task.on_batch = Box::new(move |_| Ok(std::fs::write(&in_the_way, "mine")?));
    })?;
    assert!(folder.path().join("step-4.1/optimizer.safetensors").is_file());
    assert_eq!(
        (outcome.step, std::fs::read_to_string(folder.path().join("step-4"))?),
        (30, "mine".to_owned())
    );
    Ok(())
}

#[test]
fn a_checkpoint_that_is_copied_back_during_the_run_stays() -> Result<()> {
    let [folder, aside] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let (step, copy) = (folder.path().join("step-4"), aside.path().to_owned());
    fit(folder.path(), recipe(), |task| {
        task.on_batch = Box::new(move |number| match number {
            4 => copy_folder(&step, &copy),
            9 => copy_folder(&copy, &step),
            _ => Ok(()),
        });
    })?;
    assert_eq!(
        names_in(&folder.path().join("step-4")),
        ["model.safetensors", "optimizer.safetensors", "training.json"]
    );
    Ok(())
}

#[test]
fn batch_norm_statistics_come_back_with_pretrained_weights_and_with_adapters() -> Result<()> {
    let base = tempfile::tempdir()?;
    let shapes = [
        ("layer.weight", &[3, 3][..]),
        ("norm.weight", &[3]),
        ("norm.bias", &[3]),
        ("norm.running_mean", &[3]),
        ("norm.running_var", &[3]),
    ];
    let tensors = shapes.map(|(key, dims)| (key, weight(key, dims, DType::F32).unwrap()));
    candle_core::safetensors::save(&tensors.into(), base.path().join("model.safetensors"))?;
    for has_lora in [false, true] {
        let fit = |folder: &Path, failing_batch: usize| {
            candle_fused::manual_seed(0);
            let weights = Weights::open(base.path(), DType::F32, &Device::Cpu)?;
            let lora = has_lora
                .then(|| Lora::new(weights.var_builder(), LoraConfig::new(&["layer"])))
                .transpose()?;
            let mut task =
                Copying::new(lora.as_ref().map_or(weights.var_builder(), Lora::var_builder), true)?;
            task.on_batch = failing_at(failing_batch);
            let trained = lora
                .as_ref()
                .map_or(Trained::Weights(&weights), |lora| Trained::Lora(lora, &weights));
            Trainer::new(
                &Run::open(folder, &Group::default())?.quiet(),
                recipe(),
                trained,
                json!({}),
            )?
            .fit(&mut task)
        };
        let [whole, broken] = [tempfile::tempdir()?, tempfile::tempdir()?];
        fit(whole.path(), usize::MAX)?;
        assert_error(fit(broken.path(), 9), "the data has gone");
        fit(broken.path(), usize::MAX)?;
        assert_eq!(metric(broken.path(), "held_out_loss"), metric(whole.path(), "held_out_loss"));
    }
    Ok(())
}
