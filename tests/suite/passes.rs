//! `backward` and `checkpoint` must give the gradients of a plain `loss.backward()`.

use std::sync::Arc;

use anyhow::Result;
use candle_core::DType::{F32, F64};
use candle_core::backprop::GradStore;
use candle_core::{Module, ModuleT, Tensor, Var, bail};
use candle_fused::{
    BackwardHooked, BatchNorm, Embedding, Linear, Recorder, backward, checkpoint, ops,
};

use crate::support::*;
use crate::table::results::error;

/// Seven variables, so that a checkpoint needs several linked nodes.
fn weights() -> Vec<Tensor> {
    (1..=7).map(|seed| tracked(random(seed, &[4, 4], F64))).collect()
}

/// The first weight is tied, and plain Candle ops use it too.
fn model(weights: &[Tensor], x: &Tensor) -> candle_core::Result<Tensor> {
    let mut layers =
        weights.iter().chain(&weights[..1]).map(|weight| Linear::new(weight.clone(), None));
    layers.try_fold(x.clone(), |x, layer| ops::gelu(&layer.forward(&x)?)? + x)?.matmul(&weights[0])
}

#[track_caller]
fn assert_same(actual: &GradStore, expected: &GradStore, vars: &[Tensor]) {
    for var in vars {
        assert!(
            error(&values(actual.get(var).unwrap()), &values(expected.get(var).unwrap())) < 1e-14
        );
    }
    assert_eq!(
        actual.get_ids().filter(|id| vars.iter().any(|var| var.id() == **id)).count(),
        vars.len()
    );
}

#[test]
fn backward_survives_errors_nested_calls_and_other_threads() -> Result<()> {
    let (weights, x) = (weights(), random(0, &[3, 4], F64));
    let inner = model(&weights, &x)?;
    let expected = Arc::new(model(&weights, &inner)?.backward()?);
    let failing = BackwardHooked::new(|x: &Tensor| Ok(x.clone()), |_| bail!("planted"));
    assert_error(backward(&model(&weights, &failing.forward(&inner)?)?), "planted");
    let (same_graph, same_weights, inner_expected) =
        (inner.clone(), weights.clone(), inner.backward()?);
    let nesting = BackwardHooked::new(
        |x: &Tensor| Ok(x.clone()),
        move |_| {
            assert_same(&same_graph.backward()?, &inner_expected, &same_weights);
            assert_same(&backward(&same_graph)?, &inner_expected, &same_weights);
            Ok(())
        },
    );
    let loss = model(&weights, &nesting.forward(&inner)?)?;
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                (0..3).for_each(|_| assert_same(&backward(&loss).unwrap(), &expected, &weights))
            });
        }
    });
    assert_same(&backward(&loss)?, &expected, &weights);
    Ok(())
}

#[test]
fn a_tied_table_gets_the_gradients_of_all_its_uses() -> Result<()> {
    let table = tracked(random(1, &[1500, 64], F64));
    let ids = Tensor::from_iter((0..2000u32).map(|at| at * at % 1500), table.device())?;
    let lookup = Embedding::new(table.clone(), 64).with_padding_idx(4);
    let hidden = (ids.apply(&lookup)? * ids.roll(7, 0)?.apply(&lookup)?)?;
    let loss =
        hidden.reshape((8, 250, 64))?.sum(1)?.apply(&Linear::new(table.clone(), None))?.sqr()?;
    assert_same(&backward(&loss)?, &loss.backward()?, &[table]);
    Ok(())
}

#[test]
fn backward_takes_a_variable_or_a_constant_as_its_loss() -> Result<()> {
    let x = tracked(random(0, &[2], F32));
    assert_eq!(values(backward(&x)?.get(&x).unwrap()), [1.0; 2]);
    assert!(backward(&x.detach().exp()?)?.get(&x).is_none());
    Ok(())
}

#[test]
fn a_checkpoint_changes_no_gradient() -> Result<()> {
    let (weights, x) = (weights(), tracked(random(0, &[3, 4], F64)));
    let (vars, captured) = ([&weights[..], std::slice::from_ref(&x)].concat(), x.tanh()?);
    let expected = (model(&weights, &model(&weights, &x.sin()?)?)? * &captured * &x)?.backward()?;
    let inner = move |xs: &[Tensor]| model(&weights, &xs[0]);
    let outer =
        move |xs: &[Tensor]| inner(&[checkpoint(inner.clone(), &xs[..1])?])? * &captured * &xs[1];
    let loss = checkpoint(outer, &[x.sin()?, x.clone(), random(0, &[2], F64)])?;
    std::thread::scope(|scope| {
        scope.spawn(|| assert_same(&loss.backward().unwrap(), &expected, &vars));
        scope.spawn(|| assert_same(&backward(&loss).unwrap(), &expected, &vars));
    });
    Ok(())
}

#[test]
fn a_checkpoint_replays_dropout() -> Result<()> {
    let x = tracked(filled(1.0, 200, F32));
    let inner = |xs: &[Tensor]| ops::dropout(&xs[0], 0.5);
    let y = checkpoint(
        move |xs| candle_fused::Dropout::new(0.5).forward(&checkpoint(inner, &[inner(xs)?])?, true),
        std::slice::from_ref(&x),
    )?;
    assert!(values(&y).contains(&0.0) && values(&y).contains(&8.0));
    assert_eq!(gradient(&y, &x), values(&y));
    Ok(())
}

#[test]
fn a_checkpoint_updates_statistics_and_fires_hooks_once() -> Result<()> {
    let (recorder, norm) = (
        Recorder::new(),
        BatchNorm::new_no_bias(1, filled(0.0, 1, F64), filled(1.0, 1, F64), 1e-5)?,
    );
    let watched = recorder.watch_t("norm", norm.clone());
    checkpoint(
        move |xs| watched.forward_t(&xs[0], true),
        &[tracked(tensor(&[1.0, 3.0], (2, 1), F64))],
    )?
    .backward()?;
    assert_close(
        &[values(norm.running_mean()), values(norm.running_var())].concat(),
        &[0.2, 1.1],
        1e-15,
    );
    assert!(recorder.layers()[0].calls == 1 && recorder.layers()[0].gradient.is_some());
    Ok(())
}

#[test]
fn a_segment_that_cannot_be_replayed_is_an_error() -> Result<()> {
    let xs = [tracked(random(0, &[64], F32))];
    assert_error(
        checkpoint(|xs| &xs[0] * xs[0].rand_like(0.0, 1.0)?, &xs)?.backward(),
        "gave another output when it ran again",
    );
    let weight = Var::from_tensor(&random(1, &[64], F32))?;
    let captured = weight.clone();
    let y = checkpoint(move |xs| &xs[0] * captured.as_tensor(), &xs)?;
    weight.set(&random(2, &[64], F32))?;
    assert_error(y.backward(), "its variables may not change");
    Ok(())
}
