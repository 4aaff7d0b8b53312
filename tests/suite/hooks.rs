use std::sync::{Arc, Mutex};

use anyhow::Result;
use candle_core::DType::F32;
use candle_core::{Module, ModuleT, Tensor, bail};
use candle_fused::{
    BackwardHookCtx, BackwardHooked, BatchNorm, FiniteGuard, ForwardHookCtx, ForwardHooked, Linear,
    Recorder, backward,
};

use crate::support::*;

#[test]
fn hooks_see_each_pass_once_and_change_no_bit() -> Result<()> {
    let (x, weight) = (tracked(random(0, &[2, 3, 4], F32)), tracked(random(1, &[5, 4], F32)));
    let layer = |x: &Tensor| Linear::new(weight.clone(), None).forward(x)?.permute((2, 0, 1));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (forward_log, backward_log) = (seen.clone(), seen.clone());
    let hooked = BackwardHooked::new(layer, move |ctx: &BackwardHookCtx| {
        backward_log.lock().unwrap().push(values(ctx.grad_output()));
        Ok(())
    });
    let hooked = ForwardHooked::new(hooked, move |ctx: &ForwardHookCtx| {
        assert_eq!(
            (ctx.input_shape().dims(), ctx.output_shape().dims()),
            (&[2, 3, 4][..], &[5, 2, 3][..])
        );
        forward_log.lock().unwrap().push(values(ctx.output()));
        Ok(())
    });
    let (plain, watched) = (layer(&x)?, hooked.forward(&x)?);
    assert_eq!((values(&plain), plain.stride()), (values(&watched), watched.stride()));
    let (expected, grads) = (backward(&(&plain * &plain)?)?, backward(&(&watched * &watched)?)?);
    for var in [&x, &weight] {
        assert_eq!(values(grads.get(var).unwrap()), values(expected.get(var).unwrap()));
    }
    assert_eq!(*seen.lock().unwrap(), [values(&plain), values(&(&plain * 2.0)?)]);
    assert!(hooked.forward(&random(0, &[7], F32)).is_err());
    assert_eq!(seen.lock().unwrap().len(), 2);
    assert_eq!(values(&hooked.into_inner().inner().forward(&x)?), values(&plain));
    Ok(())
}

#[test]
fn the_error_of_a_hook_is_the_error_of_the_pass() -> Result<()> {
    let x = tracked(random(0, &[3], F32));
    assert_error(
        ForwardHooked::new(Tensor::exp, |_| bail!("seen enough")).forward(&x),
        "seen enough",
    );
    assert_error(
        BackwardHooked::new(Tensor::exp, |_| bail!("seen enough")).forward(&x)?.backward(),
        "seen enough",
    );
    Ok(())
}

#[test]
fn a_gradient_that_a_hook_keeps_is_never_changed() -> Result<()> {
    let (x, kept) = (tracked(filled(0.0, 2, F32)), Arc::new(Mutex::new(Vec::new())));
    let keeper = kept.clone();
    let identity = BackwardHooked::new(
        |x: &Tensor| Ok(x.clone()),
        move |ctx| {
            keeper.lock().unwrap().push(ctx.grad_output().clone());
            Ok(())
        },
    );
    let loss = ((identity.forward(&x)? + identity.forward(&x)?)? + candle_fused::ops::silu(&x)?)?;
    assert_eq!(values(backward(&loss)?.get(&x).unwrap()), [2.5; 2]);
    assert_eq!(kept.lock().unwrap().iter().map(values).collect::<Vec<_>>(), [[1.0; 2]; 2]);
    Ok(())
}

#[test]
fn the_recorder_keeps_statistics_and_passes_the_training_flag_on() -> Result<()> {
    let recorder = Recorder::new();
    let norm = recorder
        .watch_t("norm", BatchNorm::new_no_bias(1, filled(0.0, 1, F32), filled(1.0, 1, F32), 0.0)?);
    let _unused = recorder.watch("idle", Tensor::exp);
    let x = tracked(tensor(&[0.0, 4.0], (2, 1), F32));
    norm.forward_t(&x, false)?;
    let eval = recorder.layers()[0].activation.unwrap();
    assert_eq!(
        (eval.count, eval.zeros, eval.mean, eval.std, eval.min, eval.max),
        (2, 1, 2.0, 2.0, 0.0, 4.0)
    );
    (norm.forward_t(&x, true)? * 3.0)?.backward()?;
    let layer = &recorder.layers()[0];
    assert_eq!(
        (layer.calls, layer.activation.unwrap().mean, layer.gradient.unwrap().mean),
        (2, 0.0, 3.0)
    );
    let table = recorder.to_string();
    assert!(
        table.lines().count() == 5 && table.contains("norm [2, 1]") && table.contains("3.00e0"),
        "{table}"
    );
    recorder.clear();
    assert!(recorder.layers()[0].gradient.is_none());
    Ok(())
}

#[test]
fn the_guard_names_the_first_layer_that_goes_wrong() -> Result<()> {
    let guard = FiniteGuard::new();
    let (shift, root, last) = (
        guard.watch("shift", |x: &Tensor| x - 1.0),
        guard.watch("root", Tensor::sqrt),
        guard.watch("last", Tensor::exp),
    );
    let model = |x: f64| last.forward(&root.forward(&shift.forward(&tracked(filled(x, 2, F32)))?)?);
    model(2.0)?.backward()?;
    assert_error(
        model(0.0),
        "the output of layer `root` has NaN at position 0 of shape [2]; its input is finite",
    );
    assert_error(model(1.0)?.backward(), "the gradient that reaches layer `shift` has inf");
    Ok(())
}
