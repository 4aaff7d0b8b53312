//! Saving and loading an optimizer.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64};
use candle_core::{DType, Device, Tensor};
use candle_fused::optim::Schedule;
use candle_fused::{AdamW, Optimizer, ParamsAdamW, ParamsSGD, SGD, VarMap};

use crate::optimizer::PARAMS;
use crate::support::*;

/// Steps `used` only, so that any other variable stays without moments.
fn train(optimizer: &mut AdamW, vars: &VarMap, steps: std::ops::Range<u64>) -> Vec<f64> {
    let used = get(vars, "used");
    steps.for_each(|step| {
        optimizer.step(&store([(&used, random(step + 1, used.dims(), used.dtype()))])).unwrap()
    });
    values(&used)
}

const NAMES: [(&str, usize); 2] = [("used", 3), ("idle", 2)];
/// The state after `train(.., 0..2)` in f32, as version 1 of the format has it.
const SAMPLE: &[u8] = include_bytes!("../fixtures/adamw-v1.safetensors");

fn resume(dtype: DType, path: &Path) -> Result<[Vec<f64>; 2]> {
    let [unbroken, resumed] = [(); 2].map(|()| named(dtype, &NAMES));
    let (mut first, mut second) =
        (AdamW::new(unbroken.all_vars(), PARAMS)?, AdamW::new_lr(resumed.all_vars(), 7.0)?);
    train(&mut first, &unbroken, 0..2);
    if !path.exists() {
        first.save(&unbroken, path)?;
    }
    get(&resumed, "used").set(&get(&unbroken, "used"))?;
    second.load(&resumed, path)?;
    Ok([train(&mut first, &unbroken, 2..4), train(&mut second, &resumed, 2..4)])
}

#[test]
fn saved_state_resumes_bit_for_bit() -> Result<()> {
    for dtype in [F64, F32, F16, BF16] {
        let [unbroken, resumed] = resume(dtype, &tempfile::tempdir()?.path().join("state"))?;
        assert_eq!(unbroken, resumed);
    }
    Ok(())
}

#[test]
fn the_sample_of_format_version_1_opens() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, SAMPLE)?;
    let [unbroken, resumed] = resume(F32, file.path())?;
    assert_close(&resumed, &unbroken, 1e-5);
    Ok(())
}

#[test]
fn a_file_that_does_not_fit_is_refused_and_changes_nothing() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, vars) = (folder.path().join("state"), named(F32, &NAMES));
    let refuse = |bytes: &[u8], vars: VarMap, message: &str| {
        std::fs::write(&path, bytes).unwrap();
        let mut optimizer = AdamW::new_lr(vars.all_vars(), 7.0).unwrap();
        assert_error(optimizer.load(&vars, &path), message);
        assert_eq!(optimizer.learning_rate(), 7.0);
    };
    refuse(&SAMPLE[..SAMPLE.len() - 1], vars.clone(), "the file is damaged");
    refuse(SAMPLE, named(F32, &NAMES[..1]), "the file has idle.step, expected state only for");
    refuse(SAMPLE, named(F32, &[NAMES[0], NAMES[1], ("new", 1)]), "the file has no new.step");
    refuse(
        SAMPLE,
        named(F32, &[("used", 4), NAMES[1]]),
        "used.exp_avg has shape [3], expected [4]",
    );
    refuse(SAMPLE, named(F64, &NAMES), "used.exp_avg has dtype F32, expected F64");
    let (mut newer, key) = (SAMPLE.to_vec(), br#""version":""#);
    newer[SAMPLE.windows(key.len()).position(|window| window == key).unwrap() + key.len()] = b'9';
    refuse(&newer, vars.clone(), "the file has version \"9\", expected 1");
    vars.save(&path)?;
    refuse(&std::fs::read(&path)?, vars.clone(), "expected \"candle-fused.adamw\"");
    let before = std::fs::read(&path)?;
    assert_error(
        AdamW::new_lr(vars.all_vars(), 0.1)?.save(&VarMap::new(), &path),
        "vars lacks a variable",
    );
    assert_eq!(std::fs::read(&path)?, before);
    Ok(())
}

/// Version 2 of the format, for `every_option` after `half_steps(0..7)` on the CPU.
const SAMPLE_2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/adamw-v2.safetensors");
const SAMPLE_2_BYTES: &[u8] = include_bytes!("../fixtures/adamw-v2.safetensors");

fn mixed_variables() -> VarMap {
    let vars = named(BF16, &[("large", 4100), ("idle", 2)]);
    vars.data().lock().unwrap().insert("small".to_owned(), get(&named(F32, &[("x", 3)]), "x"));
    vars
}

fn every_option(vars: &VarMap) -> Result<AdamW> {
    let mut optimizer = AdamW::new(vars.all_vars(), ParamsAdamW { lr: 0.01, ..PARAMS })?
        .with_schedule(Schedule::cosine(9).warm_up(2).floor(0.1))?
        .with_max_norm(3.0)?
        .with_loss_scaling()?
        .with_8_bit_moments();
    optimizer
        .add_group(vec![get(vars, "small")], ParamsAdamW { lr: 0.03, beta2: 0.5, ..PARAMS })?;
    Ok(optimizer)
}

/// Micro-batches, of which every second ends a step. The third overflows.
macro_rules! half_steps {
    ($optimizer:expr, $vars:expr, $range:expr) => {{
        let [large, small] = ["large", "small"].map(|name| get($vars, name));
        for at in $range {
            let target = (random(at, &[4100], BF16) * if at == 2 { f64::INFINITY } else { 1.0 })?;
            // Candle's own `mul` rounds bf16 to nearest on x86, where the sample was made, and down on Arm.
            let products = candle_fused::ops::broadcast_mul(&large, &target)?;
            let loss = products.to_dtype(F32)?.sum_all()?.broadcast_mul(&small)?;
            $optimizer.accumulate(&loss, 1 + at as usize)?;
            if at % 2 == 1 {
                $optimizer.step_accumulated()?;
            }
        }
        [values(&large), values(&small)].concat()
    }};
}

fn copy_of(vars: &VarMap) -> Result<VarMap> {
    let copy = mixed_variables();
    ["large", "small"].iter().try_for_each(|name| get(&copy, name).set(&get(vars, name)))?;
    Ok(copy)
}

#[test]
fn every_option_resumes_bit_for_bit_in_the_middle_of_a_step() -> Result<()> {
    let (folder, vars) = (tempfile::tempdir()?, mixed_variables());
    let (path, mut unbroken) = (folder.path().join("state"), every_option(&vars)?);
    half_steps!(unbroken, &vars, 0..7);
    unbroken.save(&vars, &path)?;
    let copy = copy_of(&vars)?;
    let mut resumed = AdamW::new_lr(copy.all_vars(), 7.0)?;
    resumed.load(&copy, &path)?;
    assert_eq!((resumed.steps(), resumed.skipped_steps(), resumed.loss_scale()), (2, 1, 16384.0));
    unbroken.set_learning_rate(0.02);
    resumed.set_learning_rate(0.02);
    assert_eq!(half_steps!(resumed, &copy, 7..16), half_steps!(unbroken, &vars, 7..16));
    Ok(())
}

#[test]
fn sgd_resumes_bit_for_bit_and_refuses_another_optimizers_file() -> Result<()> {
    for momentum in [0.0, 0.9] {
        let (folder, vars) = (tempfile::tempdir()?, mixed_variables());
        let (path, nesterov) = (folder.path().join("state"), momentum > 0.0);
        let params = ParamsSGD { lr: 1e-4, momentum, nesterov, weight_decay: 0.1 };
        let mut unbroken = SGD::with_params(vars.all_vars(), params)?.skipping_non_finite();
        half_steps!(unbroken, &vars, 0..6);
        unbroken.save(&vars, &path)?;
        let copy = copy_of(&vars)?;
        let mut resumed = SGD::new(copy.all_vars(), 7.0)?;
        resumed.load(&copy, &path)?;
        assert_eq!(half_steps!(resumed, &copy, 6..12), half_steps!(unbroken, &vars, 6..12));
        assert_error(
            AdamW::new_lr(vars.all_vars(), 0.1)?.load(&vars, &path),
            "the format \"candle-fused.sgd\", expected \"candle-fused.adamw\"",
        );
    }
    Ok(())
}

#[test]
#[ignore = "writes the sample, which must never change"]
fn write_the_sample_of_format_version_2() -> Result<()> {
    let vars = mixed_variables();
    let mut optimizer = every_option(&vars)?;
    half_steps!(optimizer, &vars, 0..7);
    Ok(optimizer.save(&vars, SAMPLE_2)?)
}

#[test]
fn the_sample_of_format_version_2_opens() -> Result<()> {
    let (file, vars) = (tempfile::NamedTempFile::new()?, mixed_variables());
    std::fs::write(&file, SAMPLE_2_BYTES)?;
    let mut unbroken = every_option(&vars)?;
    half_steps!(unbroken, &vars, 0..7);
    let copy = copy_of(&vars)?;
    let mut resumed = AdamW::new_lr(copy.all_vars(), 7.0)?;
    resumed.load(&copy, file.path())?;
    let (resumed, unbroken) =
        (half_steps!(resumed, &copy, 7..12), half_steps!(unbroken, &vars, 7..12));
    // Another device may round a rare value the other way.
    let differing = resumed.iter().zip(&unbroken).filter(|(a, b)| (*a - *b).abs() > 1e-6).count();
    assert!(differing < 20, "{differing} values differ");
    Ok(())
}

#[test]
fn version_1_leaves_the_optimizers_own_groups_and_options() -> Result<()> {
    let (file, vars) = (tempfile::NamedTempFile::new()?, named(F32, &NAMES));
    std::fs::write(&file, SAMPLE)?;
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 7.0)?.with_schedule(Schedule::linear(8))?;
    optimizer.add_group(vec![get(&vars, "used")], ParamsAdamW { lr: 0.0, ..PARAMS })?;
    optimizer.load(&vars, file.path())?;
    assert_eq!(optimizer.scheduled_learning_rate(), PARAMS.lr * 0.75);
    let before = values(&get(&vars, "used"));
    assert_eq!(train(&mut optimizer, &vars, 2..3), before);
    Ok(())
}

#[test]
fn a_bad_setting_or_tensor_in_version_2_is_named() -> Result<()> {
    let (file, vars) = (tempfile::NamedTempFile::new()?, mixed_variables());
    let settings =
        safetensors::SafeTensors::read_metadata(SAMPLE_2_BYTES)?.1.metadata().clone().unwrap();
    let tensors = candle_core::safetensors::load_buffer(SAMPLE_2_BYTES, &Device::Cpu)?;
    let load = |tensors: &HashMap<String, Tensor>, settings| {
        safetensors::serialize_to_file(tensors, Some(settings), file.path()).unwrap();
        AdamW::new_lr(vars.all_vars(), 7.0).unwrap().load(&vars, file.path())
    };
    for key in settings.keys() {
        for bad in ["-1e999", "many"] {
            let mut spoiled = settings.clone();
            spoiled.insert(key.clone(), bad.to_owned());
            assert_error(load(&tensors, spoiled), key.rsplit('.').next().unwrap());
        }
    }
    for key in tensors.keys() {
        let mut spoiled = tensors.clone();
        spoiled.insert(key.clone(), Tensor::new(99i64, &Device::Cpu)?);
        if !key.ends_with(".step") {
            assert_error(load(&spoiled, settings.clone()), key);
        }
    }
    Ok(())
}
