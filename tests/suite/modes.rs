//! `no_grad`, and the random stream.

use anyhow::Result;
use candle_core::DType::{F32, U32};
use candle_core::{Device, Module, Tensor, Var};
use candle_fused::{
    AdamW, Dropout, Linear, Optimizer, RngState, VarMap, backward, checkpoint, manual_seed,
    no_grad, ops, rng_state, set_rng_state,
};

use crate::support::*;
use crate::table::DTYPES;

#[test]
fn no_grad_holds_for_its_closure_on_its_thread() -> Result<()> {
    let x = tracked(random(0, &[3], F32));
    x.device().synchronize()?;
    let records = || ops::silu(&x).unwrap().track_op();
    no_grad(|| {
        no_grad(|| assert!(!records()));
        assert!(!records());
        std::thread::scope(|scope| assert!(scope.spawn(records).join().unwrap()));
    });
    assert!(records());
    assert!(std::panic::catch_unwind(|| no_grad(|| panic!("planted"))).is_err());
    assert!(records());
    Ok(())
}

#[test]
fn nothing_of_the_crate_is_tracked_under_no_grad() -> Result<()> {
    let x = tracked(random(0, &[3], F32));
    let outputs = no_grad(|| {
        [
            Dropout::new(0.5).forward(&x, false),
            ops::dropout(&x, 0.0),
            checkpoint(|xs| xs[0].exp(), std::slice::from_ref(&x)),
        ]
    });
    assert!(outputs.into_iter().all(|output| !output.unwrap().track_op()));
    assert_error(
        no_grad(|| backward(&ops::silu(&x)?)),
        "backward: the loss does not require a gradient",
    );
    let recorded = ops::silu(&x)?;
    assert_eq!(values(no_grad(|| backward(&recorded))?.get(&x).unwrap()), gradient(&recorded, &x));
    Ok(())
}

/// A worker that waits for one of the crate's kernels runs other tasks meanwhile.
#[test]
fn no_grad_does_not_reach_a_task_that_runs_while_a_kernel_waits() -> Result<()> {
    use rayon::prelude::*;
    let x = Var::ones(200_000, F32, &Device::Cpu)?;
    let is_right = |task: usize| match task % 2 {
        0 => no_grad(|| !ops::silu(&x).unwrap().track_op()),
        _ => ops::silu(&x).unwrap().track_op(),
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(8).build()?;
    assert!(pool.install(|| (0..2000).into_par_iter().with_max_len(1).all(is_right)));
    Ok(())
}

/// Users store a state, so its masks may never change.
#[test]
fn a_state_gives_the_same_mask_in_every_release_and_dtype() -> Result<()> {
    for dtype in DTYPES {
        set_rng_state(RngState { seed: 0x1234_5678_9abc_def0, draws: 1 << 32 | 5 });
        let kept = values(&ops::dropout(&filled(0.5, 40, dtype), 0.5)?);
        let mask: String = kept.iter().map(f64::to_string).collect();
        assert_eq!(mask, "1101011110101010100010010001010100100110");
        assert_eq!(rng_state().draws, 1 << 32 | 6);
    }
    Ok(())
}

#[test]
fn dropout_keeps_its_share_and_each_draw_is_new() -> Result<()> {
    let x = filled(1.0, 100_000, F32);
    manual_seed(1);
    let [first, second] = [(); 2].map(|()| values(&ops::dropout(&x, 0.25).unwrap()));
    let dropped =
        |of: &dyn Fn(usize) -> bool| (0..100_000).filter(|&at| of(at)).count() as f64 / 1e5;
    assert_close(&[dropped(&|at| first[at] == 0.0)], &[0.25], 0.02);
    assert_close(&[dropped(&|at| first[at] == 0.0 && second[at] == 0.0)], &[0.0625], 0.05);
    assert_error(ops::dropout(&x, 1.5), "dropout: drop_p is 1.5");
    assert_eq!(rng_state(), RngState { seed: 1, draws: 2 });
    let unseeded = || std::thread::spawn(rng_state).join().unwrap();
    assert_ne!(unseeded(), unseeded());
    Ok(())
}

#[test]
fn dropout_takes_integers_as_candle_nn_does() -> Result<()> {
    manual_seed(1);
    let floats = values(&ops::dropout(&filled(3.0, 50, F32), 0.5)?);
    manual_seed(1);
    assert_eq!(values(&ops::dropout(&filled(3.0, 50, U32), 0.5)?), floats);
    Ok(())
}

#[test]
fn a_run_with_dropout_resumes_bit_for_bit() -> Result<()> {
    let new_run = || -> Result<(VarMap, Tensor, AdamW)> {
        let (vars, weight) = (VarMap::new(), Var::from_tensor(&random(0, &[8, 8], F32))?);
        vars.data().lock().unwrap().insert("weight".to_owned(), weight.clone());
        Ok((vars, weight.as_tensor().clone(), AdamW::new_lr(vec![weight], 0.05)?))
    };
    let train = |weight: &Tensor, optimizer: &mut AdamW, steps: usize| -> Result<()> {
        for _ in 0..steps {
            let layer = Linear::new(weight.clone(), None);
            let x = ops::dropout(&layer.forward(&random(1, &[5, 8], F32))?, 0.2)?;
            let y = checkpoint(move |xs| ops::dropout(&layer.forward(&xs[0])?, 0.4), &[x])?;
            optimizer.backward_step(&y.sqr()?.mean_all()?)?;
        }
        Ok(())
    };
    let folder = tempfile::tempdir()?;
    let [weights, state] = ["weights", "state"].map(|name| folder.path().join(name));
    let (vars, unbroken, mut optimizer) = new_run()?;
    train(&unbroken, &mut optimizer, 3)?;
    vars.save(&weights)?;
    optimizer.save(&vars, &state)?;
    let stream = rng_state();
    train(&unbroken, &mut optimizer, 3)?;

    for restores_stream in [false, true] {
        let (mut vars, resumed, mut optimizer) = new_run()?;
        vars.load(&weights)?;
        optimizer.load(&vars, &state)?;
        if restores_stream {
            set_rng_state(stream);
        }
        train(&resumed, &mut optimizer, 3)?;
        assert_eq!(values(&resumed) == values(&unbroken), restores_stream);
    }
    Ok(())
}
