//! A checkpoint changes no gradient and no side effect, or it fails.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64};
use candle_core::{Device, Module, ModuleT, Tensor, Var};
use candle_fused::{
    AdamW, BackwardHooked, BatchNorm, Linear, Optimizer, Recorder, backward, checkpoint,
    manual_seed, no_grad, ops, rng_state,
};
use rayon::prelude::*;

use crate::support::*;
use crate::table::Values;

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
    let sign = match y.device().is_cpu() {
        true => "checkpoint: a tensor of shape [64] that backward needs was changed",
        false => "its variables may not change",
    };
    assert_error(y.backward(), sign);
    Ok(())
}

#[test]
fn the_faintest_other_randomness_is_an_error() -> Result<()> {
    for (dtype, size, lowest) in [
        (F32, 1e-6, 0.0),
        (BF16, 4e-3, 0.0),
        (F16, 1e-3, 0.0),
        (F64, 1e-15, 0.0),
        (F32, 1.0, f64::NEG_INFINITY),
    ] {
        let weight = tracked(filled(size, 256, dtype));
        let x = tensor(&[&[lowest], &[1.0; 255][..]].concat(), 256, dtype);
        let noisy = move |xs: &[Tensor]| {
            &xs[0] + (weight.to_dtype(F32)?.randn_like(0.0, 1.0)?.to_dtype(dtype)? * &weight)?
        };
        assert_error(checkpoint(noisy, &[x])?.backward(), "gave another output when it ran again");
    }
    Ok(())
}

#[test]
fn an_output_that_is_not_finite_can_be_replayed() -> Result<()> {
    let (x, shift) =
        (tracked(filled(1.0, 3, F32)), tensor(&[f64::NAN, f64::NEG_INFINITY, 0.0], 3, F32));
    let y = checkpoint(move |xs| &xs[0] + &shift, std::slice::from_ref(&x))?;
    assert_eq!(gradient(&y, &x), [1.0; 3]);
    Ok(())
}

#[test]
fn a_step_before_backward_is_an_error_even_if_the_output_stays() -> Result<()> {
    // As in LoRA, whose second matrix starts as zeros.
    let (down, up) = (tracked(random(0, &[2, 2], F32)), tracked(filled(0.0, (2, 2), F32)));
    let mut optimizer = AdamW::new_lr(vec![Var::from_tensor(&down)?], 0.1)?;
    let y = checkpoint(move |xs| xs[0].matmul(&down)?.matmul(&up), &[random(1, &[2, 2], F32)])?;
    optimizer.backward_step(&y)?;
    assert_error(
        y.backward(),
        "checkpoint: a tensor of shape [2, 2] that backward needs was changed",
    );
    Ok(())
}

#[test]
fn an_input_that_the_segment_cuts_off_gets_no_gradient() -> Result<()> {
    let [cut, kept] = [0, 1].map(|seed| tracked(random(seed, &[3], F32)));
    for above in [cut.clone(), cut.exp()?, ops::silu(&cut)?] {
        let y = checkpoint(|xs| xs[0].detach() * &xs[1], &[above.clone(), kept.clone()])?;
        for grads in [y.backward()?, backward(&y)?] {
            assert!(grads.get(&cut).is_none());
            assert_eq!(values(grads.get(&kept).unwrap()), values(&above));
        }
        assert!(!checkpoint(|xs| xs[0].detach().exp(), &[above])?.track_op());
    }
    Ok(())
}

#[test]
fn segments_that_capture_their_input_run_twice_and_a_hook_above_fires_once() -> Result<()> {
    type Add = fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>;
    let (start, weight) = (tracked(random(0, &[2, 4], F64)), tracked(random(1, &[4, 4], F64)));
    let train = |checkpoints: bool, add: Add, adds_inside: bool| -> Result<_> {
        let (runs, seen) = (Arc::new(AtomicUsize::new(0)), Arc::new(Mutex::new(Vec::new())));
        let log = seen.clone();
        let hooked = BackwardHooked::new(Tensor::tanh, move |ctx| {
            log.lock().unwrap().push(values(ctx.grad_output()));
            Ok(())
        });
        let mut x = hooked.forward(&start)?;
        for _ in 0..16 {
            let (captured, layer, runs) =
                (x.clone(), Linear::new(weight.clone(), None), runs.clone());
            let block = move |_: &[Tensor]| {
                runs.fetch_add(1, Relaxed);
                let branch = layer.forward(&captured)?.tanh()?;
                if adds_inside { add(&captured, &branch) } else { Ok(branch) }
            };
            let y = if checkpoints { checkpoint(block, &[])? } else { block(&[])? };
            x = if adds_inside { y } else { add(&x, &y)? };
        }
        let grads = x.backward()?;
        let mut results = seen.lock().unwrap().clone();
        assert_eq!(results.len(), 1);
        results.extend([&start, &weight].map(|var| values(grads.get(var).unwrap())));
        Ok((runs.load(Relaxed), results.concat()))
    };
    for add in [ops::add as Add, Tensor::add] {
        for adds_inside in [true, false] {
            let (runs, results) = train(true, add, adds_inside)?;
            assert_eq!(runs, 32);
            assert_close(&results, &train(false, add, adds_inside)?.1, 1e-11);
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_leaves_the_stream_where_a_plain_pass_would() -> Result<()> {
    let x = tracked(filled(1.0, 100, F32));
    let segment = |xs: &[Tensor]| ops::dropout(&ops::dropout(&xs[0], 0.3)?, 0.3);
    manual_seed(3);
    let (plain, after) = (segment(std::slice::from_ref(&x))?, rng_state());
    manual_seed(3);
    let y = checkpoint(segment, std::slice::from_ref(&x))?;
    assert_eq!((values(&y), rng_state()), (values(&plain), after));
    manual_seed(4);
    // The second run has the modes of the first, not those of the backward.
    assert_eq!(no_grad(|| gradient(&y, &x)), values(&plain));
    assert_eq!(rng_state(), candle_fused::RngState { seed: 4, draws: 0 });
    Ok(())
}

/// Candle's convolution waits for rayon, which meanwhile runs other models on the same thread.
#[test]
fn models_in_one_pool_train_as_on_one_thread() -> Result<()> {
    let train = |seed: u64| -> Result<Vec<Vec<f64>>> {
        let on_cpu =
            |dims: &[usize]| Values::Between(-1.0, 1.0).tensor(dims, seed, F32, &Device::Cpu);
        let (x, kernel) = (on_cpu(&[4, 2, 12, 12])?, tracked(on_cpu(&[3, 2, 3, 3])?));
        let norm = BatchNorm::new_no_bias(3, on_cpu(&[3])?, on_cpu(&[3])?.abs()?, 1e-5)?;
        let mut results = Vec::new();
        manual_seed(seed);
        for _ in 0..2 {
            let (weight, layer) = (kernel.clone(), norm.clone());
            let segment = move |xs: &[Tensor]| {
                ops::dropout(&layer.forward_train(&xs[0].conv2d(&weight, 1, 1, 1, 1)?)?, 0.5)
            };
            results.push(gradient(&checkpoint(segment, std::slice::from_ref(&x))?.sqr()?, &kernel));
        }
        results.push(values(norm.running_mean()));
        Ok(results)
    };
    let expected = (0..200).map(train).collect::<Result<Vec<_>>>()?;
    let all_at_once = || (0..200u64).into_par_iter().map(train).collect::<Result<Vec<_>>>();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(8).build()?;
    assert!(pool.install(all_at_once)? == expected);
    // Every worker of the global pool blocks here, and Candle must not wait for one of them.
    assert!(all_at_once()? == expected);
    Ok(())
}

#[test]
fn a_panic_in_a_segment_reaches_the_caller_and_ends_its_modes() -> Result<()> {
    let check = || {
        let (runs, x) = (AtomicUsize::new(0), Var::new(1f32, &Device::Cpu).unwrap());
        let second_run_panics = move |xs: &[Tensor]| {
            assert_eq!(runs.fetch_add(1, Relaxed), 0, "planted");
            xs[0].exp()
        };
        let y = checkpoint(second_run_panics, &[x.into_inner()]).unwrap();
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| backward(&y))).is_err());
        let recorder = Recorder::new();
        recorder.watch("exp", Tensor::exp).forward(&y).unwrap();
        assert_eq!(recorder.layers()[0].calls, 1);
    };
    check();
    rayon::ThreadPoolBuilder::new().num_threads(2).build()?.install(check);
    Ok(())
}

#[test]
fn a_tensor_that_leaves_its_segment_by_another_way_has_right_gradients() -> Result<()> {
    let (x, kept) = (tracked(random(0, &[3], F64)), Arc::new(std::sync::OnceLock::new()));
    let cache = kept.clone();
    let segment = move |xs: &[Tensor]| &xs[0] * cache.get_or_init(|| ops::silu(&xs[0]).unwrap());
    let y = checkpoint(segment, std::slice::from_ref(&x))?;
    let expected = gradient(&((&x * ops::silu(&x)?)? + ops::silu(&x)?)?, &x);
    assert_close(&gradient(&(y + kept.get().unwrap())?, &x), &expected, 1e-14);
    Ok(())
}

#[test]
fn a_chain_of_captures_gives_each_checkpoint_a_few_nodes() -> Result<()> {
    let (start, weight) = (tracked(random(0, &[1, 2], F64)), tracked(random(1, &[2, 2], F64)));
    let block = |state: Tensor, _| {
        let layer = Linear::new(weight.clone(), None);
        checkpoint(move |_| layer.forward(&state)? + state.tanh()?, &[])
    };
    let last = (0..60).try_fold(start, block)?;
    assert!(last.sorted_nodes().len() < 3 * 60);
    Ok(())
}
