//! `backward`, `checkpoint` and a plain `loss.backward()`: their gradients, their errors and their limits.

use std::sync::Arc;

use anyhow::Result;
use candle_core::DType::{F32, F64};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor, Var, bail};
use candle_fused::{
    AdamW, BackwardHooked, Embedding, Linear, Optimizer, backward, checkpoint, no_grad, ops,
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
    // On CUDA each thread has a stream of its own.
    loss.device().synchronize()?;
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
    // On CUDA each thread has a stream of its own.
    loss.device().synchronize()?;
    std::thread::scope(|scope| {
        scope.spawn(|| assert_same(&loss.backward().unwrap(), &expected, &vars));
        scope.spawn(|| assert_same(&backward(&loss).unwrap(), &expected, &vars));
    });
    Ok(())
}

#[test]
fn a_failed_pass_leaves_nothing_for_the_next() -> Result<()> {
    let x = tracked(random(0, &[3], F64));
    let shared = ops::silu(&x)?;
    let failing = BackwardHooked::new(ops::gelu, |_| bail!("planted")).forward(&shared)?;
    let good = ops::softmax(&shared, 0)?.sqr()?;
    let expected = gradient(&good, &x);
    // In one order or the other, `shared` has part of its gradient when the hook fails.
    let bad = [ops::add(&good, &failing)?, ops::add(&failing, &good)?];
    for pass in [Tensor::backward, backward] {
        // One call site, so that every pass has the same addresses.
        for loss in [&bad[0], &good, &bad[1], &good] {
            match pass(loss) {
                Ok(grads) => assert_eq!(values(grads.get(&x).unwrap()), expected),
                failure => assert_error(failure, "planted"),
            }
        }
    }
    Ok(())
}

#[test]
fn backward_returns_untracked_gradients_of_variables_alone() -> Result<()> {
    let (weights, x) = (weights(), random(0, &[3, 4], F64));
    let grads = backward(&(model(&weights, &x)? * &x)?)?;
    assert_eq!(grads.get_ids().count(), weights.len());
    assert!(weights.iter().all(|weight| !grads.get(weight).unwrap().track_op()));
    assert_eq!(backward(&x)?.get_ids().count(), 0);
    Ok(())
}

#[test]
fn no_two_variables_share_the_storage_of_a_gradient() -> Result<()> {
    let [a, b] = [0, 1].map(|seed| tracked(random(seed, &[2], F32)));
    let grads = backward(&ops::add(&a, &b)?)?;
    grads.get(&a).unwrap().slice_set(&filled(5.0, 2, F32), 0, 0)?;
    assert_eq!(values(grads.get(&b).unwrap()), [1.0; 2]);
    Ok(())
}

#[test]
fn a_weight_that_changes_before_backward_is_an_error() -> Result<()> {
    let (weights, x) = (weights(), random(0, &[3, 4], F64));
    let layer = |at: usize| Linear::new(weights[at].t().unwrap(), None);
    let step = |at: usize, loss: &Tensor| {
        AdamW::new_lr(vec![Var::from_tensor(&weights[at])?], 0.1)?.backward_step(loss)
    };
    let loss = x.apply(&layer(0))?.apply(&layer(1))?;
    let expected = gradient(&loss, &weights[1]);
    // No backward reads the first weight, since x needs no gradient.
    step(0, &loss)?;
    assert_eq!(gradient(&loss, &weights[1]), expected);
    step(1, &loss)?;
    for pass in [Tensor::backward, backward] {
        assert_error(
            pass(&loss),
            "linear: a tensor of shape [4, 4] that backward needs was changed in place",
        );
    }
    backward(&x.apply(&layer(0))?.apply(&layer(1))?)?;
    Ok(())
}

#[test]
fn a_step_that_would_train_nothing_is_an_error() -> Result<()> {
    let [own, other] = [0, 1].map(|seed| tracked(random(seed, &[2], F32)));
    let mut early = AdamW::new_lr(Vec::new(), 0.1)?;
    assert_error(early.backward_step(&own.sqr()?), "expected it to be made after the model");
    let mut optimizer = AdamW::new_lr(vec![Var::from_tensor(&own)?], 0.1)?;
    for loss in [other.sqr()?, own.detach().sqr()?, no_grad(|| own.sqr())?] {
        let expected = "none of the optimizer's 1 variables has a gradient";
        assert_error(optimizer.backward_step(&loss), expected);
        assert_error(optimizer.step(&backward(&loss)?), expected);
        assert_error(optimizer.accumulate(&loss, 3), expected);
        optimizer.accumulate(&loss, 0)?;
        optimizer.step_accumulated()?;
    }
    assert_eq!((early.steps(), optimizer.steps()), (0, 0));
    optimizer.backward_step(&(&own * 0.0)?)?;
    assert_eq!(optimizer.steps(), 1);
    Ok(())
}

#[test]
fn empty_tensors_get_and_give_gradients_of_zeros() -> Result<()> {
    let (x, w) = (tracked(random(0, &[3, 4], F64)), tracked(random(1, &[4, 2], F64)));
    let none = x.narrow(0, 1, 0)?;
    let grads = backward(&none.matmul(&w)?.tanh()?)?;
    assert_eq!(values(grads.get(&x).unwrap()), [0.0; 12]);
    assert_eq!(values(grads.get(&w).unwrap()), [0.0; 8]);
    let grads = backward(&x.narrow(1, 0, 0)?.matmul(&w.narrow(0, 0, 0)?)?)?;
    assert_eq!(values(grads.get(&w).unwrap()), [0.0; 8]);
    Ok(())
}

#[test]
fn the_gradient_of_a_broadcast_half_is_added_up_in_f32() -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let bias = tracked(filled(0.0, 3, dtype));
        let grads = backward(&filled(0.0, (4096, 3), dtype).broadcast_add(&bias)?)?;
        assert_eq!(values(grads.get(&bias).unwrap()), [4096.0; 3]);
    }
    Ok(())
}

#[test]
fn backward_needs_no_stack_for_depth() {
    let chain = || -> Result<()> {
        let start = Var::zeros(2, F32, &Device::Cpu)?;
        let last = (0..200_000).try_fold(start.as_tensor().clone(), |state, _| state.tanh())?;
        assert_eq!(values(backward(&last)?.get(&start).unwrap()), [1.0; 2]);
        // Candle would free its chain by recursion. Under one of the crate's ops it is freed in a loop.
        let loss = ops::add(&last, &last)?;
        drop(last);
        assert_eq!(values(backward(&loss)?.get(&start).unwrap()), [2.0; 2]);
        Ok(())
    };
    std::thread::Builder::new()
        .stack_size(256 << 10)
        .spawn(chain)
        .unwrap()
        .join()
        .unwrap()
        .unwrap();
}

/// Candle's own pass sorts the graph by recursion. Here one recurrence feeds another, which feeds a running total.
#[test]
fn deep_graphs_fit_a_stack_of_eight_megabytes() {
    let recurrence = |pass: fn(&Tensor) -> candle_core::Result<GradStore>| -> Result<()> {
        let start = Var::zeros((1, 2), F32, &Device::Cpu)?;
        let layer =
            Linear::new(Var::new(&[[1f32, 0.0], [0.0, 1.0]], &Device::Cpu)?.into_inner(), None);
        let [mut lower, mut upper, mut total] = [(); 3].map(|()| start.as_tensor().clone());
        for _ in 0..100_000 {
            lower = layer.forward(&lower)?.tanh()?;
            upper = layer.forward(&((&lower + &upper)? * 0.5)?)?;
            total = ops::add(&upper, &total)?;
        }
        assert_eq!(values(pass(&total)?.get(&start).unwrap()), [100_001.0; 2]);
        Ok(())
    };
    let both = move || recurrence(Tensor::backward).and_then(|()| recurrence(backward));
    std::thread::Builder::new().stack_size(8 << 20).spawn(both).unwrap().join().unwrap().unwrap();
}
