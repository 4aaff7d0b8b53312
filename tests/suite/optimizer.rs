use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64};
use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_fused::optim::clip_grad_norm;
use candle_fused::{AdamW, Optimizer, ParamsAdamW};

use crate::support::*;
use crate::table::results::{error, rounding};

pub const PARAMS: ParamsAdamW =
    ParamsAdamW { lr: 0.1, beta1: 0.8, beta2: 0.9, eps: 1e-3, weight_decay: 0.5 };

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
            ([7, 9], BF16),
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
            let loss = hidden.matmul(&vars[4])?.to_dtype(F64)?.apply(&layer(5))?;
            let loss = loss.to_dtype(BF16)?.apply(&layer(6))?.sqr()?;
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
