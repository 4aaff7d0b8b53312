//! `gather_checks`. On the CPU each check is made at once, with the same outcome.

use anyhow::Result;
use candle_core::DType::{F32, I64};
use candle_core::{Module, Tensor, Var};
use candle_fused::loss::CrossEntropy;
use candle_fused::{AdamW, Embedding, Optimizer, backward, checkpoint, gather_checks, ops, optim};

use crate::support::*;

/// The loss of predicting `targets` from `ids`, with a checkpoint that repeats itself unless it is `noisy`.
fn loss(table: &Var, ids: [f64; 2], targets: [f64; 2], noisy: bool) -> candle_core::Result<Tensor> {
    let hidden = Embedding::new(table.as_tensor().clone(), 4).forward(&tensor(&ids, 2, I64))?;
    let segment =
        move |xs: &[Tensor]| ops::silu(&xs[0])? + xs[0].rand_like(0.0, 1.0)? * f64::from(noisy);
    CrossEntropy::new().forward_linear(
        &checkpoint(segment, &[hidden])?,
        table,
        None,
        &tensor(&targets, 2, I64),
    )
}

type Step = fn(&mut AdamW, &Var, &Tensor) -> candle_core::Result<()>;

const STEPS: [Step; 3] = [
    |optimizer, _, loss| optimizer.backward_step(loss),
    |optimizer, _, loss| optimizer.accumulate(loss, 2).and_then(|()| optimizer.step_accumulated()),
    |optimizer, table, loss| {
        let mut grads = backward(loss)?;
        optim::clip_grad_norm(&mut grads, std::slice::from_ref(table), 0.1)?;
        optimizer.step(&grads)
    },
];

#[test]
fn a_failed_check_is_an_error_before_any_weight_changes_and_leaves_no_trace() -> Result<()> {
    for (step, clips) in STEPS.into_iter().flat_map(|step| [(step, false), (step, true)]) {
        let [gathered, plain] = [true, false].map(|gathers| {
            let table = Var::from_tensor(&random(0, &[5, 4], F32)).unwrap();
            let mut optimizer = AdamW::new_lr(vec![table.clone()], 0.1).unwrap();
            if clips {
                optimizer = optimizer.with_max_norm(0.05).unwrap();
            }
            let mut train = |ids, targets, noisy| {
                let mut work = || step(&mut optimizer, &table, &loss(&table, ids, targets, noisy)?);
                if gathers { gather_checks(work) } else { work() }
            };
            train([0.0, 4.0], [1.0, -100.0], false).unwrap();
            if gathers {
                assert_error(train([0.0, 5.0], [1.0, 2.0], false), "ids has 5 at position 1");
                assert_error(train([0.0, 1.0], [-7.0, 2.0], false), "has -7 at position 0");
                assert_error(
                    train([0.0, 1.0], [1.0, 2.0], true),
                    "the segment gave another output",
                );
            }
            train([3.0, 2.0], [1.0, 2.0], false).unwrap();
            (values(&table), optimizer.steps(), optimizer.skipped_steps())
        });
        assert_eq!(gathered, plain);
    }
    Ok(())
}

#[test]
fn checks_end_with_their_closure_however_it_ends() -> Result<()> {
    let table = Var::from_tensor(&random(0, &[5, 4], F32))?;
    let bad = || loss(&table, [9.0, 0.0], [0.0; 2], false);
    assert_error(gather_checks(bad), "ids has 9");
    assert_error(gather_checks(|| gather_checks(bad)), "ids has 9");
    assert_error(gather_checks(|| bad()?.reshape(3)), "ids has 9");
    let panics = || gather_checks::<()>(|| panic!("planted after {}", bad().is_ok()));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(panics)).is_err());
    assert_error(bad(), "ids has 9");
    // A checkpoint that was recorded inside makes its check at once when backward comes later.
    let noisy = gather_checks(|| loss(&table, [0.0; 2], [0.0; 2], true))?;
    assert_error(backward(&noisy), "the segment gave another output");
    Ok(())
}
