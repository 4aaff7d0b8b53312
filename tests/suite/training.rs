//! Groups, schedules, accumulation and half precision in the optimizers.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64, I64};
use candle_core::{Module, ModuleT, Tensor, Var};
use candle_fused::loss::{CrossEntropy, Loss};
use candle_fused::optim::Schedule;
use candle_fused::{AdamW, BatchNorm, Linear, Optimizer, ParamsAdamW, ParamsSGD, SGD, backward};

use crate::optimizer::PARAMS;
use crate::support::*;
use crate::table::results::{error, rounding};

fn variable(tensor: Tensor) -> Var {
    Var::from_tensor(&tensor).unwrap()
}

/// `run` of tools/pytorch/make_optimizer_fixtures.py.
macro_rules! trail {
    ($kind:ty, $first:expr, $second:expr, $schedule:expr, $clips:expr) => {{
        let [a, b] = [[1.0, -2.0], [0.5, 3.0]].map(|start| variable(tensor(&start, 2, F64)));
        let mut optimizer = <$kind>::with_params(vec![a.clone(), b.clone()], $first)?;
        optimizer.add_group(vec![b.clone()], $second)?;
        optimizer = optimizer.with_schedule($schedule)?;
        if $clips {
            optimizer = optimizer.with_max_norm(2.0)?;
        }
        let mut trail = Vec::new();
        for step in 0..50 {
            let mut loss = a.affine(f64::from(step % 5 + 1), 0.0)?.sin()?;
            if step % 3 != 2 {
                loss = (loss + a.mul(&b)?.sqr()? / 8.0)?;
            }
            optimizer.backward_step(&loss)?;
            if step % 10 == 9 {
                trail.extend([values(&a), values(&b)].concat());
            }
        }
        trail
    }};
}

#[test]
fn each_optimizer_and_schedule_follows_pytorch_for_50_steps() -> Result<()> {
    let expected: HashMap<String, Vec<f64>> =
        serde_json::from_str(include_str!("../fixtures/optimizers.json"))?;
    for (name, schedule) in [
        ("constant", Schedule::constant()),
        ("warm-up", Schedule::constant().warm_up(7)),
        ("linear", Schedule::linear(45).warm_up(7)),
        ("cosine", Schedule::cosine(50).warm_up(7)),
        ("floor", Schedule::cosine(50).warm_up(7).floor(0.1)),
    ] {
        let clips = name == "cosine";
        let first = ParamsAdamW { lr: 0.05, weight_decay: 0.1, ..Default::default() };
        let second = ParamsAdamW { lr: 0.02, weight_decay: 0.0, beta1: 0.8, beta2: 0.9, ..first };
        let adamw = trail!(AdamW, first, second, schedule, clips);
        let first = ParamsSGD { lr: 0.05, ..Default::default() };
        let second = ParamsSGD { lr: 0.02, weight_decay: 0.1, ..first };
        let sgd = trail!(SGD, first, second, schedule, clips);
        let first = ParamsSGD { lr: 0.05, momentum: 0.9, weight_decay: 0.1, nesterov: false };
        let second = ParamsSGD { lr: 0.02, nesterov: true, ..first };
        let momentum = trail!(SGD, first, second, schedule, clips);
        for (optimizer, trail) in [("adamw", adamw), ("sgd", sgd), ("momentum", momentum)] {
            let gap = error(&trail, &expected[&format!("{optimizer}, {name}")]);
            assert!(gap < 1e-11, "{optimizer}, {name}: off by {gap:e}");
        }
    }
    Ok(())
}

#[test]
fn groups_keep_their_ratios_through_a_rate_of_zero() -> Result<()> {
    let [a, b] = [(); 2].map(|()| variable(filled(0.0, 1, F64)));
    let mut optimizer = SGD::new(vec![a.clone()], 1.0)?;
    let quarter = ParamsSGD { lr: 0.25, ..Default::default() };
    optimizer.add_group(vec![b.clone()], quarter.clone())?;
    optimizer.set_learning_rate(0.0);
    assert_error(
        optimizer.add_group(vec![], quarter),
        "SGD: a group's learning rate is kept as a ratio",
    );
    optimizer.set_learning_rate(-2.0);
    optimizer.backward_step(&a.add(&b)?)?;
    assert_eq!([values(&a), values(&b)], [[2.0], [0.5]]);
    Ok(())
}

#[test]
fn bad_options_are_errors() -> Result<()> {
    let new = || AdamW::new_lr(vec![], 0.1).unwrap();
    assert_error(new().with_schedule(Schedule::cosine(5).warm_up(6)), "the schedule has 5 steps");
    assert_error(new().with_schedule(Schedule::linear(0)), "the schedule has 0 steps");
    assert_error(new().with_schedule(Schedule::linear(5).floor(2.0)), "floor is 2");
    assert_error(new().with_max_norm(f64::NAN), "max_norm is NaN");
    assert_error(new().add_group(vec![], ParamsAdamW { eps: -1.0, ..PARAMS }), "eps is -1");
    let nesterov = ParamsSGD { nesterov: true, ..Default::default() };
    assert_error(SGD::with_params(vec![], nesterov), "SGD: momentum is 0");
    assert_error(new().with_loss_scaling()?.step(&store([])), "with loss scaling, expected");
    let loss = variable(filled(1.0, 1, F32));
    let mut optimizer = AdamW::new_lr(vec![loss.clone()], 0.1)?;
    optimizer.accumulate(&loss, 3)?;
    assert_error(optimizer.backward_step(&loss), "the gradients of 3 tokens are accumulated");
    assert_error(optimizer.accumulate(&loss, usize::MAX), "expected a total below 2^64");
    optimizer.clear_accumulated();
    Ok(optimizer.backward_step(&loss)?)
}

#[test]
fn four_uneven_micro_batches_give_the_large_batchs_gradient_and_step() -> Result<()> {
    for (dtype, tolerance) in [(F64, 1e-14), (F32, 1e-6), (BF16, 4.0 * rounding(BF16))] {
        // The fourth micro-batch has only ignored targets.
        let is_ignored = |row: usize| row % 4 == 1 || (20..23).contains(&row);
        let targets: Vec<f64> =
            (0..40).map(|row| if is_ignored(row) { -100.0 } else { (row % 7) as f64 }).collect();
        let (x, targets) = (random(0, &[40, 30], dtype), tensor(&targets, 40, I64));
        let [whole, split] = [(); 2].map(|()| {
            [variable(random(1, &[7, 30], dtype)), variable(random(2, &[7], dtype))].to_vec()
        });
        let loss = |vars: &[Var], start, len| {
            let layer = Linear::new(vars[0].as_tensor().clone(), Some(vars[1].as_tensor().clone()));
            let logits = layer.forward(&x.narrow(0, start, len)?)?;
            CrossEntropy::new().forward(&logits, &targets.narrow(0, start, len)?)
        };
        let mut optimizer = SGD::new(split.clone(), 1.0)?;
        for (start, len) in [(0, 1), (1, 13), (14, 6), (20, 3), (23, 17)] {
            let counted = (start..start + len).filter(|&row| !is_ignored(row)).count();
            optimizer.accumulate(&loss(&split, start, len)?, counted)?;
        }
        let (expected, actual) = (backward(&loss(&whole, 0, 40)?)?, optimizer.accumulated()?);
        SGD::new(whole.clone(), 1.0)?.step(&expected)?;
        optimizer.step_accumulated()?;
        optimizer.step_accumulated()?;
        assert_eq!(optimizer.steps(), 1);
        for (split, whole) in split.iter().zip(&whole) {
            let (actual, expected) = (actual.get(split).unwrap(), expected.get(whole).unwrap());
            assert!(error(&values(actual), &values(expected)) < tolerance, "{dtype:?}");
            assert!(error(&values(split), &values(whole)) < tolerance, "{dtype:?}");
        }
    }
    Ok(())
}

#[test]
fn small_updates_to_half_variables_add_up() -> Result<()> {
    for dtype in [BF16, F16] {
        let [half, single] = [dtype, F32].map(|to| variable(filled(1.0, 3, to)));
        let vars = vec![half.clone(), single.clone()];
        let mut optimizer =
            AdamW::new(vars, ParamsAdamW { weight_decay: 0.0, ..Default::default() })?;
        let grads = store([&half, &single].map(|var| (var, filled(1.0, 3, var.dtype()))));
        (0..1000).try_for_each(|_| optimizer.step(&grads))?;
        assert!(values(&half)[2].abs() < 1e-4 && values(&single)[2].abs() < 1e-4);
    }
    Ok(())
}

#[test]
fn a_half_variable_is_its_f32_twin_rounded_at_every_magnitude() -> Result<()> {
    for (dtype, scales) in [(BF16, [1e-25, 1.0, 1e30]), (F16, [1e-4, 1.0, 1e4])] {
        for scale in scales {
            let start = (random(0, &[33_001], F32) * scale)?.to_dtype(dtype)?;
            let [half, single] = [variable(start.clone()), variable(start.to_dtype(F32)?)];
            let params = ParamsSGD { lr: 1e-4 * scale, momentum: 0.9, ..Default::default() };
            let mut optimizer = SGD::with_params(vec![half.clone(), single.clone()], params)?;
            let gradient = random(1, &[33_001], F32);
            let grads = store([(&half, gradient.clone()), (&single, gradient)]);
            (0..8).try_for_each(|_| optimizer.step(&grads))?;
            let (half, twin) = (values(&half), values(&single.to_dtype(dtype)?));
            let differing = |other: &[f64]| half.iter().zip(other).filter(|(a, b)| a != b).count();
            assert!(differing(&twin) < 40, "{dtype:?} at {scale}: {}", differing(&twin));
            assert!(differing(&values(&start)) > 500);
        }
    }
    Ok(())
}

#[test]
fn moments_in_bytes_follow_whole_ones() -> Result<()> {
    // Neighbours' gradients differ by up to 1,000 times. Some are always zero.
    let scales: Vec<f64> = (0..4100).map(|at| [1.0, 0.03, 1e-3, 0.0][at % 4] * 1e-4).collect();
    let scales = tensor(&scales, 4100, F32);
    let [bytes, whole] = [true, false].map(|in_bytes| {
        let var = variable(filled(0.0, 4100, F32));
        let mut optimizer = AdamW::new_lr(vec![var.clone()], 1e-3).unwrap();
        if in_bytes {
            optimizer = optimizer.with_8_bit_moments();
        }
        for step in 0..150 {
            // Gradients that shrink by less than a level in a step still move the second moment.
            let gradient =
                random(step, &[4100], F32).affine(1.0, 0.5).unwrap().mul(&scales).unwrap();
            let gradient = (gradient * 0.99f64.powi(step as i32)).unwrap();
            optimizer.step(&store([(&var, gradient)])).unwrap();
        }
        values(&var)
    });
    assert_ne!(bytes, whole);
    assert!(error(&bytes, &whole) < 0.5);
    for kind in 0..4 {
        let total = |values: &[f64]| values.iter().skip(kind).step_by(4).sum::<f64>();
        assert_close(&[total(&bytes)], &[total(&whole)], 0.02);
    }
    Ok(())
}

#[test]
fn a_step_with_a_gradient_that_is_not_finite_leaves_no_trace() -> Result<()> {
    let train = |bad: Option<f64>| -> Result<_> {
        let [a, b] = [BF16, F32].map(|dtype| variable(random(0, &[9000], dtype)));
        let mut optimizer = AdamW::new(vec![a.clone(), b.clone()], PARAMS)?
            .with_schedule(Schedule::linear(4))?
            .skipping_non_finite();
        for step in 0..3 {
            let good = random(step, &[9000], F32);
            if let Some(bad) = bad {
                let spoiled = Tensor::cat(&[good.narrow(0, 0, 8999)?, filled(bad, 1, F32)], 0)?;
                optimizer.step(&store([(&a, good.clone()), (&b, spoiled)]))?;
                assert!(!optimizer.gradient_norm().unwrap().is_finite());
            }
            optimizer.step(&store([(&a, good.clone()), (&b, good)]))?;
        }
        assert_eq!((optimizer.steps(), optimizer.skipped_steps()), (3, 3 * bad.iter().len()));
        Ok([values(&a), values(&b)])
    };
    for bad in [f64::NAN, f64::NEG_INFINITY] {
        assert_eq!(train(Some(bad))?, train(None)?);
    }
    Ok(())
}

#[test]
fn loss_scaling_saves_small_f16_gradients_and_finds_its_scale() -> Result<()> {
    let (weight, x) = (variable(filled(0.0, (1, 1), F32)), filled(1.0, (1, 1), F16));
    let layer = Linear::new(weight.as_tensor().clone(), None);
    let loss = |slope: f64| layer.forward(&x)?.to_dtype(F32)? * slope;
    SGD::new(vec![weight.clone()], 1.0)?.backward_step(&loss(1e-8)?)?;
    assert_eq!(values(&weight), [0.0]);
    let mut optimizer = SGD::new(vec![weight.clone()], 1.0)?.with_loss_scaling()?;
    optimizer.backward_step(&loss(1e-8)?)?;
    assert_close(&values(&weight), &[-1e-8], 1e-3);
    // 8 times the scale fits f16 from 2¹² down.
    (0..4).try_for_each(|_| optimizer.backward_step(&loss(8.0)?))?;
    assert_eq!((optimizer.skipped_steps(), optimizer.loss_scale()), (3, 4096.0));
    assert_eq!((values(&weight), optimizer.gradient_norm()), (vec![-8.0], Some(8.0)));
    let nothing = (weight.as_tensor() * 0.0)?;
    (0..1998).try_for_each(|_| optimizer.backward_step(&nothing))?;
    assert_eq!(optimizer.loss_scale(), 4096.0);
    optimizer.backward_step(&nothing)?;
    assert_eq!(optimizer.loss_scale(), 8192.0);
    Ok(())
}

#[test]
fn half_running_statistics_reach_the_data_and_follow_a_load() -> Result<()> {
    let [mean, variance] = [0.0, 1.0].map(|start| variable(filled(start, 2, BF16)));
    let stored = [&mean, &variance].map(|var| var.as_tensor().clone());
    let norm =
        BatchNorm::new_no_bias_with_momentum(2, stored[0].clone(), stored[1].clone(), 1e-5, 0.01)?;
    let x = tensor(&[4.0, 4.0, 6.0, 6.0], (2, 2), BF16);
    (0..800).try_for_each(|_| norm.forward_t(&x, true).map(drop))?;
    assert_eq!([values(&mean), values(&variance)], [[5.0; 2], [2.0; 2]]);
    mean.set(&filled(-95.0, 2, BF16))?;
    norm.forward_t(&x, true)?;
    assert_eq!(values(&mean), [-94.0; 2]);
    Ok(())
}
