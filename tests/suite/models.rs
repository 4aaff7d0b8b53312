//! Whole models against PyTorch, from the fixtures of tools/pytorch/make_model_fixtures.py.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use candle_core::safetensors::load_buffer;
use candle_core::{DType, Tensor};
use candle_fused::{
    AdamW, Conv2dConfig, MaxPool2d, Optimizer, SGD, VarBuilder, VarMap, Window, gradcheck, loss,
};
use llama::trainee::{self, Trainee};
use llama::{Config, Llama};

use crate::support::{assert_close, values};
use crate::table::device;
use crate::table::results::error;

#[test]
fn a_resnet_stem_matches_pytorch_over_three_steps() -> Result<()> {
    let (fixture, mut vars) = (
        load_buffer(include_bytes!("../fixtures/resnet-stem.safetensors"), &device())?,
        VarMap::new(),
    );
    let vb = VarBuilder::from_varmap(&vars, DType::F64, &device());
    let conv = candle_fused::conv2d_no_bias(
        3,
        4,
        7,
        Conv2dConfig { stride: 2, padding: 3, ..Default::default() },
        vb.pp("conv"),
    )?;
    let (norm, pool) = (
        candle_fused::batch_norm(4, 1e-5, vb.pp("norm"))?,
        MaxPool2d::new(Window::new(3, 2).padding(1)),
    );
    vars.set_one("conv.weight", &fixture["conv.weight"])?;
    let mut optimizer = SGD::new(vars.all_vars(), 0.1)?;
    for step in 0..3 {
        let features = fixture["images"].get(step)?.apply(&conv)?;
        let output = norm.forward_relu_t(&features, true)?.apply(&pool)?;
        let grads = loss::mse(&output, &fixture["targets"].get(step)?)?.backward()?;
        for (name, var) in vars.data().lock().unwrap().iter() {
            let actual = if name.contains("running") { var } else { grads.get(var).unwrap() };
            assert!(
                error(&values(actual), &values(&fixture[&format!("{step}.{name}")])) < 1e-11,
                "{name} in step {step}"
            );
        }
        optimizer.step(&grads)?;
    }
    Ok(())
}

struct Run {
    trainee: Trainee,
    optimizer: AdamW,
    tokens: Tensor,
    pytorch_losses: Vec<f64>,
}

impl Run {
    fn new(lora_rank: Option<usize>) -> Result<Self> {
        let mut weights =
            load_buffer(include_bytes!("../fixtures/tiny-llama.safetensors"), &device())?;
        let [tokens, losses] = ["tokens", "losses"].map(|name| weights.remove(name).unwrap());
        let folder = tempfile::tempdir()?;
        candle_core::safetensors::save(&weights, folder.path().join("model.safetensors"))?;
        std::fs::write(
            folder.path().join("config.json"),
            include_str!("../fixtures/tiny-llama.json"),
        )?;
        let lora = lora_rank.map(|rank| trainee::adapters(rank, "tiny"));
        let trainee = Trainee::load(folder.path(), lora, DType::F32, &device())?;
        Ok(Self {
            optimizer: AdamW::new_lr(trainee.vars.all_vars(), 1e-2)?,
            trainee,
            tokens,
            pytorch_losses: values(&losses),
        })
    }

    fn train(&mut self, steps: Range<usize>, checkpointing: bool) -> Result<Vec<f64>> {
        let step = |step| {
            let loss = self.trainee.model.loss(&self.tokens.get(step)?, checkpointing)?;
            self.optimizer.backward_step(&loss)?;
            Ok(values(&loss)[0])
        };
        steps.map(step).collect()
    }

    fn weights(&self) -> BTreeMap<String, Vec<f64>> {
        self.trainee
            .vars
            .data()
            .lock()
            .unwrap()
            .iter()
            .map(|(name, var)| (name.clone(), values(var)))
            .collect()
    }
}

#[test]
fn a_tiny_llama_follows_pytorchs_loss_curve() -> Result<()> {
    for checkpointing in [false, true] {
        let mut run = Run::new(None)?;
        let losses = run.train(0..20, checkpointing)?;
        assert!(
            error(&losses, &run.pytorch_losses) < 1e-4 && losses[19] < losses[0] / 2.0,
            "{losses:?}"
        );
    }
    Ok(())
}

#[test]
fn a_resumed_run_equals_an_unbroken_one_bit_for_bit() -> Result<()> {
    for lora_rank in [None, Some(2)] {
        let (mut unbroken, mut resumed) = (Run::new(lora_rank)?, Run::new(lora_rank)?);
        let folder = tempfile::tempdir()?;
        unbroken.train(0..10, false)?;
        unbroken.trainee.save(&unbroken.optimizer, folder.path())?;
        resumed.trainee.restore(&mut resumed.optimizer, folder.path())?;
        assert_eq!(resumed.train(10..20, false)?, unbroken.train(10..20, false)?);
        assert_eq!(resumed.weights(), unbroken.weights());
    }
    Ok(())
}

#[test]
fn the_examples_llama_takes_rope_scaling_a_head_size_and_another_activation() -> Result<()> {
    let mut tensors = load_buffer(include_bytes!("../fixtures/odd-llama.safetensors"), &device())?;
    let [tokens, loss] = ["tokens", "loss"].map(|name| tensors.remove(name).unwrap());
    let vb = VarBuilder::from_tensors(tensors, DType::F32, &device());
    let model = Llama::new(Config::parse(include_str!("../fixtures/odd-llama.json"))?, vb)?;
    assert_close(&values(&model.loss(&tokens, false)?), &values(&loss), 1e-5);
    Ok(())
}

#[test]
fn lora_starts_from_the_model_and_trains_only_its_adapters() -> Result<()> {
    let mut run = Run::new(Some(2))?;
    let audit = gradcheck::audit(
        &run.trainee.vars,
        &run.trainee.model.loss(&run.tokens.get(0)?, true)?.backward()?,
    )?;
    assert!(audit.passed() && audit.parameters == 8 && audit.all_zero.len() == 4, "{audit}");
    let losses = run.train(0..7, false)?;
    assert!(
        (losses[0] - run.pytorch_losses[0]).abs() < 1e-5 && losses[6] < losses[0],
        "{losses:?}"
    );
    Ok(())
}
