use std::path::Path;

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64};
use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_fused::optim::clip_grad_norm;
use candle_fused::{AdamW, Optimizer, ParamsAdamW, VarMap};

use crate::support::*;
use crate::table::results::{error, rounding};

const PARAMS: ParamsAdamW =
    ParamsAdamW { lr: 0.1, beta1: 0.8, beta2: 0.9, eps: 1e-3, weight_decay: 0.5 };

fn store<'a>(entries: impl IntoIterator<Item = (&'a Var, Tensor)>) -> GradStore {
    let mut store = GradStore::default();
    entries.into_iter().for_each(|(var, gradient)| drop(store.insert(var, gradient)));
    store
}

fn named(dtype: DType, names: &[(&str, usize)]) -> VarMap {
    let vars = VarMap::new();
    let entries = names.iter().map(|&(name, len)| {
        (name.to_owned(), Var::from_tensor(&random(0, &[len], dtype)).unwrap())
    });
    vars.data().lock().unwrap().extend(entries);
    vars
}

fn get(vars: &VarMap, name: &str) -> Var {
    vars.data().lock().unwrap()[name].clone()
}

/// Steps `used` only, so that any other variable stays without moments.
fn train(optimizer: &mut AdamW, vars: &VarMap, steps: std::ops::Range<u64>) -> Vec<f64> {
    let used = get(vars, "used");
    steps.for_each(|step| {
        optimizer.step(&store([(&used, random(step + 1, used.dims(), used.dtype()))])).unwrap()
    });
    values(&used)
}

#[test]
fn adamw_matches_pytorch_and_skips_a_variable_without_a_gradient() -> Result<()> {
    let [a, b] =
        [[1.0, -2.0], [0.5, 3.0]].map(|start| Var::from_tensor(&tensor(&start, 2, F64)).unwrap());
    let mut optimizer = AdamW::new(vec![a.clone(), b.clone(), a.clone()], PARAMS)?;
    for step in 0..4 {
        let gradient = tensor(&[0.3 - 0.2 * f64::from(step), 1e-3], 2, F64);
        optimizer.step(&store(
            [(&a, gradient.clone())].into_iter().chain((step % 2 == 1).then_some((&b, gradient))),
        ))?;
    }
    // PyTorch's values.
    assert_close(
        &[values(&a), values(&b)].concat(),
        &[0.6397833858480371, -1.8145062499999998, 0.4105008725988068, 2.61],
        1e-14,
    );
    Ok(())
}

#[test]
fn adamw_keeps_f32_moments_in_every_narrow_dtype() -> Result<()> {
    for dtype in [F32, F16, BF16] {
        // Large enough for threads, with a ragged end. The squares of these gradients underflow in f16.
        let (start, gradient) =
            (random(0, &[100_003], dtype), (random(1, &[100_003], dtype) * 1e-4)?);
        let [narrow, exact] = [dtype, F64].map(|dtype| {
            let var = Var::from_tensor(&start.to_dtype(dtype).unwrap()).unwrap();
            let mut optimizer = AdamW::new_lr(vec![var.clone()], 0.1).unwrap();
            (0..2).for_each(|_| {
                optimizer.step(&store([(&var, gradient.to_dtype(dtype).unwrap())])).unwrap()
            });
            values(&var)
        });
        assert!(error(&narrow, &exact) < 4.0 * rounding(dtype), "{dtype:?}");
    }
    Ok(())
}

#[test]
fn a_gradient_may_be_strided_or_the_variable_itself() -> Result<()> {
    let start = random(0, &[3, 3], F32);
    let stepped = |gradient: fn(&Var) -> Tensor| {
        let var = Var::from_tensor(&start).unwrap();
        AdamW::new(vec![var.clone()], PARAMS)
            .unwrap()
            .step(&store([(&var, gradient(&var))]))
            .unwrap();
        values(&var)
    };
    let expected = stepped(|var| var.copy().unwrap());
    assert_eq!(stepped(|var| var.as_tensor().clone()), expected);
    assert_eq!(stepped(|var| var.t().unwrap().contiguous().unwrap().t().unwrap()), expected);
    Ok(())
}

#[test]
fn a_bad_step_changes_nothing() -> Result<()> {
    let vars = named(F32, &[("a", 2), ("b", 3)]);
    let (a, b) = (get(&vars, "a"), get(&vars, "b"));
    let mut optimizer = AdamW::new(vec![a.clone(), b.clone()], PARAMS)?;
    assert_error(
        optimizer.step(&store([(&a, random(1, &[2], F32)), (&b, random(1, &[2], F32))])),
        "AdamW: a gradient has shape [2], expected [3]",
    );
    optimizer.set_learning_rate(f64::NAN);
    assert_error(optimizer.step(&store([(&a, random(1, &[2], F32))])), "lr is NaN");
    assert_eq!(values(&a), values(&random(0, &[2], F32)));
    assert_error(AdamW::new(vec![], ParamsAdamW { beta2: 1.0, ..PARAMS }), "beta2 is 1");
    Ok(())
}

#[test]
fn clipping_scales_all_gradients_alike_in_any_order() -> Result<()> {
    for dtype in [F64, F32, F16, BF16] {
        let vars: Vec<Var> =
            (1..9).map(|len| Var::from_tensor(&random(0, &[len * 100], dtype)).unwrap()).collect();
        // The squares overflow in f16.
        let gradients: Vec<Tensor> =
            vars.iter().map(|var| (var.detach() * 1000.0).unwrap()).collect();
        let all = |grads: &GradStore| {
            vars.iter().flat_map(|var| values(grads.get(var).unwrap())).collect::<Vec<_>>()
        };
        let [mut first, mut second] = [(); 2].map(|()| store(vars.iter().zip(gradients.clone())));
        let (before, reversed) =
            (all(&first), vars.iter().rev().chain(&vars).cloned().collect::<Vec<_>>());
        let norm = before.iter().map(|value| value * value).sum::<f64>().sqrt();
        assert_close(&[clip_grad_norm(&mut first, &vars, f64::INFINITY)?], &[norm], 1e-6);
        assert_eq!(all(&first), before);
        assert_eq!(
            clip_grad_norm(&mut first, &vars, 100.0)?,
            clip_grad_norm(&mut second, &reversed, 100.0)?
        );
        assert_eq!(all(&first), all(&second));
        let expected: Vec<f64> = before.iter().map(|value| value * 100.0 / (norm + 1e-6)).collect();
        assert!(error(&all(&first), &expected) < 16.0 * rounding(F64) + 4.0 * rounding(dtype));
        assert_eq!(gradients.iter().flat_map(values).collect::<Vec<_>>(), before);
        assert_error(clip_grad_norm(&mut first, &vars, f64::NAN), "max_norm is NaN");
    }
    Ok(())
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

#[test]
fn backward_step_equals_backward_and_step_bit_for_bit() -> Result<()> {
    let train = |at_once: bool| -> Result<Vec<Vec<f64>>> {
        let shapes = [
            ([3, 40], F32),
            ([50, 40], F32),
            ([40, 50], F32),
            ([40, 40], F32),
            ([40, 40], F32),
            ([9, 40], F64),
        ];
        let var = |(seed, (dims, dtype)): (u64, ([usize; 2], DType))| {
            Var::from_tensor(&(random(seed, &dims, dtype) * 0.2)?)
        };
        let vars = (0..).zip(shapes).map(var).collect::<candle_core::Result<Vec<_>>>()?;
        let layer = |at: usize| candle_fused::Linear::new(vars[at].as_tensor().clone(), None);
        let mut optimizer = AdamW::new(vars.clone(), PARAMS)?;
        for _ in 0..3 {
            // The input is stepped too, one weight is used twice, and Candle uses another as well.
            let hidden = [1, 2, 3, 3, 4]
                .into_iter()
                .try_fold(vars[0].as_tensor().clone(), |x, at| x.apply(&layer(at)))?;
            let loss = hidden.matmul(&vars[4])?.to_dtype(F64)?.apply(&layer(5))?.sqr()?;
            match at_once {
                true => optimizer.backward_step(&loss)?,
                false => optimizer.step(&candle_fused::backward(&loss)?)?,
            }
        }
        Ok(vars.iter().map(|var| values(var)).collect())
    };
    assert_eq!(train(true)?, train(false)?);
    Ok(())
}
