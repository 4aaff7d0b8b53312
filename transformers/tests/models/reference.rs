//! The losses and gradients of transformers and timm.

use anyhow::{Context, Result, ensure};
use candle::DType;
use candle_fused_transformers::{Options, evaluating, training};
use candle_nn::loss::CrossEntropy;
use candle_nn::pretrained::Lora;
use candle_nn::{VarMap, backward, manual_seed, no_grad};

use crate::fixture::{Fixture, Model, SEED, WithOptions, folder, for_each};
use crate::ours;

fn built(fixture: &Fixture) -> Result<(VarMap, Model)> {
    let (vars, vb) = fixture.variables(fixture.dtype())?;
    if !fixture.has_adapter {
        return Ok((vars, ours::build(fixture, vb)?));
    }
    let lora = Lora::load(vb, folder().join(&fixture.name))?;
    let model = ours::build(fixture, lora.var_builder())?;
    Ok((lora.trainable()?, model))
}

fn check_training(fixture: &Fixture) -> Result<()> {
    let ((vars, mut model), inputs) = (built(fixture)?, fixture.inputs(fixture.dtype())?);
    let held_out = no_grad(|| evaluating(|| fixture.loss_of(&mut model, &inputs)))?;
    fixture.check_loss(&held_out, fixture.held_out_loss)?;
    manual_seed(SEED);
    let loss = training(|| fixture.loss_of(&mut model, &inputs))?;
    fixture.check_loss(&loss, fixture.loss)?;
    fixture.check_gradients(&vars, &backward(&loss)?)?;
    let vars = vars.data().lock().unwrap();
    let values = vars.iter().map(|(name, var)| (name.clone(), var.as_detached_tensor()));
    fixture.check_summaries(&fixture.statistics, &values.collect())
}

#[test]
fn transformers_match_the_reference() {
    for_each(|fixture| !fixture.is_convolutional(), check_training);
}

#[test]
fn adapters_on_a_tied_table_or_head_give_the_losses_of_peft() -> Result<()> {
    for name in ["head", "table", "table-tied", "table-target", "table-target-tied", "tokens"] {
        let fixture = Fixture::read(&format!("peft/{name}"));
        let ((_, mut model), inputs) =
            (built(&fixture).context(name)?, fixture.inputs(DType::F32)?);
        let held_out = evaluating(|| fixture.loss_of(&mut model, &inputs))?;
        fixture.check_loss(&held_out, fixture.held_out_loss).context(name)?;
    }
    Ok(())
}

#[test]
fn the_option_for_attention_dropout_takes_the_place_of_the_key() -> Result<()> {
    let mut fixture = Fixture::read("qwen3");
    let rate = std::mem::replace(&mut fixture.config["attention_dropout"], 0.5.into());
    let ((_, mut model), inputs) = (built(&fixture)?, fixture.inputs(DType::F32)?);
    let (options, targets) =
        (Options::new().attention_dropout(rate.as_f64().unwrap()), fixture.targets()?);
    manual_seed(SEED);
    let loss = training(|| options.loss(&CrossEntropy::new(), &targets, || model(&inputs)))?;
    fixture.check_loss(&loss, fixture.loss)
}

#[cfg(not(feature = "cuda"))]
#[test]
fn convolutional_networks_match_the_reference() {
    for_each(Fixture::is_convolutional, check_training);
}

#[test]
fn so_do_checkpoints_and_the_loss_from_the_head_under_plain_backward() {
    for_each(
        |fixture| !fixture.is_convolutional(),
        |fixture| {
            let ((vars, mut model), inputs) = (built(fixture)?, fixture.inputs(DType::F32)?);
            let options = fixture.options(&inputs).checkpoint_layers(fixture.takes_options());
            manual_seed(SEED);
            let targets = fixture.targets()?;
            let loss =
                training(|| options.loss(&CrossEntropy::new(), &targets, || model(&inputs)))?;
            fixture.check_loss(&loss, fixture.loss)?;
            fixture.check_gradients(&vars, &loss.backward()?)
        },
    );
}

#[test]
fn the_supported_models_train_in_bf16() {
    let is_wanted = |fixture: &Fixture| fixture.takes_options() || fixture.name == "convnext-atto";
    for_each(
        |fixture| is_wanted(fixture) && !fixture.has_adapter,
        |fixture| {
            let ((vars, vb), inputs) =
                (fixture.variables(DType::BF16)?, fixture.inputs(DType::BF16)?);
            let mut model = ours::build(fixture, vb)?;
            manual_seed(SEED);
            let loss = training(|| fixture.loss_of(&mut model, &inputs))?;
            let (grads, value) = (backward(&loss)?, crate::fixture::number(&loss)?);
            ensure!(
                (value / fixture.loss - 1.0).abs() < 0.03,
                "the loss is {value}, expected {}",
                fixture.loss
            );
            for name in fixture.gradients.keys() {
                let gradient =
                    grads.get(&vars.data().lock().unwrap()[name]).map(crate::fixture::number);
                ensure!(gradient.transpose()?.is_some_and(f64::is_finite), "{name}");
            }
            Ok(())
        },
    );
}
