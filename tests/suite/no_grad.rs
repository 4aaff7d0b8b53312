//! What Candle's own ops make under `no_grad` is a constant, though Candle tracks it.

use std::sync::mpsc::channel;

use anyhow::Result;
use candle_core::DType::F64;
use candle_core::{Device, Tensor, Var};
use candle_fused::{backward, checkpoint, no_grad, ops};

use crate::support::*;

fn three() -> Tensor {
    tracked(filled(3.0, 1, F64))
}

struct Rollout {
    old: Tensor,
}

/// The gradient of `w² - old` is 6 at w = 3, in every pass that reaches the crate.
#[track_caller]
fn assert_constant(w: &Tensor, old: &Tensor) {
    let loss = || (w.sqr().unwrap() - old).unwrap();
    assert_eq!(values(backward(&loss()).unwrap().get(w).unwrap()), [6.0]);
    assert_eq!(gradient(&ops::add(&loss(), &w.zeros_like().unwrap()).unwrap(), w), [6.0]);
}

#[test]
fn a_tensor_that_the_closure_returns_is_detached() -> Result<()> {
    let w = three();
    let square = || w.sqr().unwrap();
    let (first, second) = no_grad(|| candle_core::Result::Ok((w.sqr()?, w.sqr()?)))?;
    let returned = [
        no_grad(|| w.sqr())?,
        no_grad(square),
        no_grad(|| Some(square())).unwrap(),
        no_grad(|| vec![square()]).remove(0),
        no_grad(|| (square(), square(), square())).2,
        first,
        second,
    ];
    for old in returned {
        assert!(!old.track_op());
        assert_eq!(gradient(&(square() - old)?, &w), [6.0]);
    }
    Ok(())
}

#[test]
fn a_tensor_that_leaves_in_another_way_is_a_constant_too() -> Result<()> {
    let w = three();
    assert_constant(&w, &no_grad(|| w.sqr().map(|old| Rollout { old }))?.old);
    assert_constant(&w, &no_grad(|| anyhow::Ok(w.sqr()?))?);
    let mut buffer = Vec::new();
    for _ in 0..3 {
        no_grad(|| buffer.push(no_grad(|| Rollout { old: w.clone() }).old.sqr()));
        w.exp()?;
    }
    for old in buffer {
        assert_constant(&w, &old?);
    }
    let old = no_grad(|| w.sqr().map(|old| Rollout { old }))?.old;
    assert_error(backward(&old), "expected one that was computed from a Var, outside no_grad");
    Ok(())
}

#[test]
fn a_rule_for_several_ops_stops_at_a_constant_among_them() -> Result<()> {
    let (w, x) = (tracked(random(0, &[2, 2], F64).abs()?), tracked(random(1, &[2, 2], F64)));
    let parts = no_grad(|| anyhow::Ok([w.t()?, w.log()?, w.maximum(0.1)?, w.sqr()?]))?;
    let [transposed, log, raised, squares] = &parts;
    let ends = [x.matmul(transposed)?, (&x * log)?.exp()?, raised.minimum(0.9)?];
    let loss = (Tensor::stack(&ends, 0)?.sum_all()? + squares.sum_all()?.sqrt()?)?;
    let grads = backward(&loss)?;
    assert!(grads.get(&w).is_none() && grads.get(&x).is_some());
    Ok(())
}

#[test]
fn what_was_tracked_before_and_variables_stay_tracked() -> Result<()> {
    let w = three();
    let square = w.sqr()?;
    assert_eq!(gradient(&no_grad(|| square.clone()), &w), [6.0]);
    let fresh = no_grad(three);
    assert_eq!(values(backward(&fresh.sqr()?)?.get(&fresh).unwrap()), [6.0]);
    assert_eq!(values(no_grad(|| backward(&square))?.get(&w).unwrap()), [6.0]);
    Ok(())
}

#[test]
fn a_checkpoint_on_a_worker_knows_the_constants_of_its_caller() -> Result<()> {
    let w = Var::new(&[3f64], &Device::Cpu)?.into_inner();
    let grads = rayon::ThreadPoolBuilder::new().num_threads(2).build()?.install(|| {
        let old = no_grad(|| w.sqr().map(|old| Rollout { old }))?.old;
        let segment = move |xs: &[Tensor]| {
            let inner = no_grad(|| xs[0].sqr().map(|old| Rollout { old }))?.old;
            ops::add(&(xs[0].sqr()? - &old)?, &inner)
        };
        backward(&checkpoint(segment, std::slice::from_ref(&w))?)
    })?;
    assert_eq!(values(grads.get(&w).unwrap()), [6.0]);
    Ok(())
}

#[test]
fn a_loss_that_another_thread_builds_meanwhile_is_tracked() -> Result<()> {
    let w = Var::new(&[3f64], &Device::Cpu)?.into_inner();
    let (sender, receiver) = channel();
    let build = || sender.send(ops::add(&w, &w).and_then(|sum| (sum.sqr()? + &w)?.neg())).unwrap();
    no_grad(|| std::thread::scope(|scope| drop(scope.spawn(build))));
    assert_eq!(values(backward(&receiver.recv()??)?.get(&w).unwrap()), [-25.0]);
    Ok(())
}

#[test]
fn a_tensor_that_either_thread_may_have_made_is_an_error() -> Result<()> {
    fn elsewhere(work: impl FnOnce() -> candle_core::Result<Tensor> + Send) -> Tensor {
        std::thread::scope(|scope| scope.spawn(work).join().unwrap().unwrap())
    }

    let w = Var::new(&[3f64], &Device::Cpu)?.into_inner();
    let earlier = elsewhere(|| ops::silu(&w));
    let [theirs] = no_grad(|| [elsewhere(|| earlier.sqr())]);
    assert_error(backward(&(theirs + &w)?), "may or may not be a constant");
    let [own, theirs] = no_grad(|| [w.sqr().unwrap(), elsewhere(|| ops::silu(&w))]);
    assert_error(backward(&(theirs - own)?), "may or may not be a constant");
    Ok(())
}

#[test]
fn a_tensor_from_a_forgotten_pause_is_an_error() -> Result<()> {
    let w = Var::new(&[3f64], &Device::Cpu)?.into_inner();
    let (before, old) = (w.sqr()?, no_grad(|| w.sqr().map(|old| Rollout { old }))?.old);
    let view = w.reshape((1, 1))?;
    for _ in 0..70_000 {
        no_grad(|| drop(w.detach()));
    }
    assert_error(backward(&(w.sqr()? - old)?), "is older than the last 65536 calls of no_grad");
    for still_known in [before, view.sqr()?] {
        assert_eq!(values(backward(&still_known)?.get(&w).unwrap()), [6.0]);
    }
    Ok(())
}
