//! Real processes under MPICH. Each test starts this program again, as a job that runs only that test.

#[allow(dead_code)]
#[path = "../../examples/finetune/llama.rs"]
mod llama;
mod models;
mod mpiexec;

use std::path::{Path, PathBuf};
use std::process::Output;
use std::sync::Mutex;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_fused::distributed::Group;
use candle_fused::{AdamW, Optimizer, SGD, VarMap, ops};
use models::{Kind, Model, assert_close, values};

/// Set within a job, to a folder that its ranks share.
const FOLDER: &str = "DISTRIBUTED_TEST_FOLDER";

/// Runs `work` on each rank of one job after another, of these sizes. Only the parent gets their outputs.
fn jobs(sizes: &[usize], work: impl Fn(&Group, &Path) -> Result<()>) -> Result<Vec<Output>> {
    if let Some(folder) = std::env::var_os(FOLDER) {
        return work(&Group::world()?, &PathBuf::from(folder)).map(|()| Vec::new());
    }
    // Waiting ranks spin, so one job at a time is quicker.
    static TURN: Mutex<()> = Mutex::new(());
    let (_turn, folder, thread) = (TURN.lock(), tempfile::tempdir()?, std::thread::current());
    let run = |&size: &usize| {
        let mut job = mpiexec::mpiexec(size, std::env::current_exe()?);
        Ok(job
            .args(["--exact", thread.name().unwrap(), "--nocapture"])
            .env(FOLDER, folder.path())
            .output()?)
    };
    sizes.iter().map(run).collect()
}

fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

fn passing_jobs(sizes: &[usize], work: impl Fn(&Group, &Path) -> Result<()>) -> Result<()> {
    for (output, size) in jobs(sizes, work)?.iter().zip(sizes) {
        let printed = printed(output);
        assert!(
            output.status.success() && printed.matches("1 passed").count() == *size,
            "{printed}"
        );
    }
    Ok(())
}

#[track_caller]
fn assert_error<T>(result: candle_core::Result<T>, expected: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

fn two_variables(group: &Group) -> Result<(VarMap, [Var; 2])> {
    let (vars, start) = (VarMap::new(), 1.0 + group.rank() as f64);
    let pair = [Var::new(&[start], &Device::Cpu)?, Var::new(&[start], &Device::Cpu)?];
    vars.data().lock().unwrap().extend(["a", "b"].map(str::to_owned).into_iter().zip(pair.clone()));
    Ok((vars, pair))
}

#[test]
fn ranks_follow_one_process_on_the_whole_batch_and_hold_the_same_bits() -> Result<()> {
    passing_jobs(&[2, 3], |group, _| {
        // The simulator is slow, so its GPU takes fewer steps.
        let devices = [(Device::Cpu, 20), (group.device()?, 2)];
        for ((device, steps), kind) in
            devices.iter().flat_map(|run| [(run, Kind::Transformer), (run, Kind::Cnn)])
        {
            let mut alone = Model::new(kind, &Group::default(), device, false)?;
            let mut whole = Model::new(kind, group, device, false)?;
            let mut split = Model::new(kind, group, device, true)?;
            for step in 0..*steps {
                let losses = [alone.step(step)?, whole.step(step)?, split.step(step)?];
                assert_close(&losses[1..2], &losses[..1], 1e-9);
                assert_close(&whole.weights()?, &alone.weights()?, 1e-7);
                assert_eq!(split.weights()?, whole.weights()?);
                group.require_same(
                    "the weights",
                    whole.weights()?.iter().map(|x| x.to_bits()).collect::<Vec<_>>(),
                )?;
            }
        }
        Ok(())
    })
}

#[test]
fn split_state_is_saved_whole_and_resumes_on_another_number_of_ranks() -> Result<()> {
    passing_jobs(&[2, 3], |group, folder| {
        let [weights, state] = ["weights", "state"].map(|name| folder.join(name));
        let mut model = Model::new(Kind::Transformer, group, &Device::Cpu, true)?;
        if group.size() == 2 {
            (0..4).try_for_each(|step| model.step(step).map(drop))?;
            group.on_first(|| model.vars.save(&weights))?;
            return Ok(model.optimizer.save(&model.vars, &state)?);
        }
        let [mut unbroken, mut alone] = [(); 2].map(|()| {
            Model::new(Kind::Transformer, &Group::default(), &Device::Cpu, false).unwrap()
        });
        (0..8).try_for_each(|step| unbroken.step(step).map(drop))?;
        for resumed in [&mut model, &mut alone] {
            resumed.vars.load(&weights)?;
            resumed.optimizer.load(&resumed.vars, &state)?;
            (4..8).try_for_each(|step| resumed.step(step).map(drop))?;
            assert_close(&resumed.weights()?, &unbroken.weights()?, 1e-7);
        }
        Ok(())
    })
}

#[test]
fn tensors_that_straddle_buckets_are_summed_in_every_dtype() -> Result<()> {
    passing_jobs(&[2], |group, _| {
        let vars = VarMap::new();
        let kinds = [
            (700_001, DType::F32),
            (0, DType::F32),
            (1_500_000, DType::BF16),
            (5, DType::F64),
            (9, DType::F16),
        ];
        let (mut grads, ramp) = (candle_core::backprop::GradStore::default(), |len| {
            (0..len).map(|at| f64::from(at % 61))
        });
        for (at, (len, dtype)) in kinds.into_iter().enumerate() {
            let var = vars.get(
                len as usize,
                &at.to_string(),
                candle_fused::Init::Const(group.rank() as f64),
                dtype,
                &Device::Cpu,
            )?;
            let gradient = ramp(len).map(|value| value * (1 + 2 * group.rank()) as f64);
            grads.insert(&var, Tensor::from_iter(gradient, &Device::Cpu)?.to_dtype(dtype)?);
        }
        SGD::new(vars.all_vars(), -1.0)?.across(group, &vars)?.with_split_state().step(&grads)?;
        for var in vars.all_vars().iter().filter(|var| var.elem_count() > 0) {
            assert!(
                values(var)?.into_iter().eq(ramp(var.elem_count() as u32).map(|value| 2.0 * value))
            );
        }
        Ok(())
    })
}

#[test]
fn what_happens_on_one_rank_is_decided_alike_on_all() -> Result<()> {
    passing_jobs(&[3], |group, _| {
        let ((vars, [a, b]), is_odd_one) = (two_variables(group)?, group.rank() == 1);
        let mut optimizer =
            SGD::new(vars.all_vars(), 3.0)?.skipping_non_finite().across(group, &vars)?;
        let state = |optimizer: &SGD| {
            (
                [&a, &b].map(|var| values(var).unwrap()[0]),
                optimizer.steps(),
                optimizer.skipped_steps(),
            )
        };

        // Only one has a gradient for b.
        optimizer.backward_step(&if is_odd_one { a.add(&b)? } else { a.as_tensor().clone() })?;
        assert_eq!(state(&optimizer), ([-2.0, 0.0], 1, 0));
        // Only one has any tokens, and then none has.
        optimizer.accumulate(&b, usize::from(is_odd_one))?;
        optimizer.step_accumulated()?;
        optimizer.step_accumulated()?;
        assert_eq!(state(&optimizer), ([-2.0, -3.0], 2, 0));
        optimizer.backward_step(&a.affine(if is_odd_one { f64::NAN } else { 1.0 }, 0.0)?)?;
        assert_eq!(state(&optimizer), ([-2.0, -3.0], 2, 1));

        let failing = candle_fused::BackwardHooked::new(ops::silu, move |_| {
            if is_odd_one { candle_core::bail!("planted") } else { Ok(()) }
        });
        assert_error(optimizer.backward_step(&a.apply(&failing)?), "planted");
        assert_error(group.on_first(|| candle_core::bail!("disk full")), "disk full");
        optimizer.set_learning_rate(if is_odd_one { 1.0 } else { 3.0 });
        assert_error(optimizer.backward_step(&a), "ranks 0 and 1 differ in the optimizer's step");
        optimizer.set_learning_rate(3.0);
        optimizer.backward_step(&a)?;
        assert_eq!(state(&optimizer), ([-5.0, -3.0], 3, 1));

        vars.get(
            1 + usize::from(is_odd_one),
            "c",
            candle_fused::Init::Const(0.0),
            DType::F32,
            &Device::Cpu,
        )?;
        assert_error(
            AdamW::new_lr(vars.all_vars(), 0.1)?.across(group, &vars),
            "differ in the model's variables",
        );
        assert_eq!(group.sum([1.0, group.share_of(7).len() as f64])?, [3.0, 7.0]);
        group.manual_seed(1);
        assert_error(
            group.require_same("the stream", candle_fused::rng_state().seed),
            "differ in the stream",
        );
        Ok(())
    })
}

#[test]
fn a_rank_that_leaves_or_dies_ends_the_job() -> Result<()> {
    let outputs = jobs(&[2, 3, 4], |group, _| {
        let (vars, [a, _]) = two_variables(group)?;
        let mut optimizer = SGD::new(vars.all_vars(), 1.0)?.across(group, &vars)?;
        match (group.rank(), group.size()) {
            (1, 2) => anyhow::bail!("planted"),
            (1, 3) => panic!("planted"),
            (1, _) => std::process::abort(),
            _ => Ok(optimizer.backward_step(&a)?),
        }
    })?;
    for (output, is_told) in outputs.iter().zip([true, true, false]) {
        // 124 is the status of a job that hangs.
        assert!(!matches!(output.status.code(), Some(0 | 124)), "{}", printed(output));
        assert!(
            !is_told || printed(output).contains("rank 1 is at the end of its job"),
            "{}",
            printed(output)
        );
    }
    Ok(())
}
