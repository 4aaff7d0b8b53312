//! What goes otherwise on one rank.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_fused::distributed::Group;
use candle_fused::pretrained::Weights;
use candle_fused::{AdamW, Optimizer, SGD, VarMap, gather_checks, ops};

use crate::models::values;
use crate::{jobs, passing_jobs, printed};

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
    let outputs = jobs(&[2, 3, 4], &[], |group, _| {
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

#[test]
fn a_step_that_one_rank_may_not_take_is_taken_by_none() -> Result<()> {
    passing_jobs(&[2], |group, _| {
        let (vars, [a, _]) = two_variables(group)?;
        let mut optimizer = SGD::new(vars.all_vars(), 1.0)?.across(group, &vars)?;
        optimizer.accumulate(&a, group.rank())?;
        assert_error(optimizer.backward_step(&a), "are accumulated");
        optimizer.backward_step(&a)?;
        assert_eq!(values(&a)?, [0.0]);

        let (twins, [twin, _]) = two_variables(group)?;
        let new = |vars: &VarMap| SGD::new(vars.all_vars(), 1.0)?.across(group, vars);
        let mut both = [(new(&vars)?, a), (new(&twins)?, twin)];
        let (optimizer, loss) = &mut both[group.rank()];
        assert_error(optimizer.backward_step(loss), "differ in the optimizer's step");
        Ok(())
    })
}

#[test]
fn a_check_that_fails_late_on_one_gpu_stops_the_step_on_all() -> Result<()> {
    passing_jobs(&[2], |group, _| {
        let (vars, device) = (VarMap::new(), group.device()?);
        let table =
            vars.get((2, 1), "table", candle_fused::Init::Const(1.0), DType::F32, &device)?;
        let mut optimizer =
            SGD::new(vars.all_vars(), 1.0)?.across(group, &vars)?.with_split_state();
        let layer = candle_fused::Embedding::new(table.clone(), 1);
        let outcome = gather_checks(|| {
            optimizer.accumulate(&table, 1)?;
            Tensor::new(&[2 * group.rank() as u32], &device)?.apply(&layer)?;
            optimizer.step_accumulated()
        });
        assert!(outcome.is_err());
        assert_eq!(values(&table)?, [1.0; 2]);
        assert_eq!(group.sum([1.0])?, [2.0]);
        Ok(())
    })
}

#[test]
fn files_that_differ_and_weights_that_cannot_be_sent_are_refused() -> Result<()> {
    passing_jobs(&[2], |group, folder| {
        let ((vars, [a, _]), own) = (two_variables(group)?, folder.join(group.rank().to_string()));
        vars.save(&own)?;
        group.agree(Ok(()))?;
        let compare = |path| {
            let weights = Weights::open(path, DType::F32, &group.device()?)?.freeze(&["*"])?;
            weights.var_builder().get(1, "a")?;
            weights.require_same(group)
        };
        assert_error(compare(own.clone()), "differ in the model's weights");
        compare(folder.join("0"))?;
        group.agree(Ok(()))?;

        let mut alone = AdamW::new_lr(vars.all_vars(), 0.1)?;
        alone.backward_step(&a.sqr()?)?;
        alone.save(&vars, &own)?;
        let mut optimizer = AdamW::new_lr(vars.all_vars(), 0.1)?.across(group, &vars)?;
        assert_error(optimizer.load(&vars, &own), "differ in the optimizer's state");
        assert_eq!(optimizer.steps(), 0);
        optimizer.load(&vars, folder.join("0"))?;

        vars.get(1, "narrow", candle_fused::Init::Const(0.0), DType::F8E4M3, &Device::Cpu)?;
        assert_error(SGD::new(vec![a], 1.0)?.across(group, &vars), "narrow has dtype f8e4m3");
        assert_eq!(group.sum([1.0])?, [2.0]);
        Ok(())
    })
}

#[test]
fn hidden_bits_that_differ_are_refused_before_any_weight_is_sent() -> Result<()> {
    passing_jobs(&[2], |group, _| {
        let (vars, start) = (VarMap::new(), 1.0 + group.rank() as f64);
        let init = candle_fused::Init::Const(start);
        let weight = vars.get(1, "weight", init, DType::BF16, &group.device()?)?;
        let mut optimizer = SGD::new(vars.all_vars(), 1e-4)?;
        // Too small a step for bf16 to show.
        optimizer.backward_step(&weight.affine(3.0 * start - 2.0, 0.0)?)?;
        assert_error(optimizer.across(group, &vars), "differ in the optimizer's state");
        assert_eq!(values(&weight)?, [start]);
        Ok(())
    })
}

#[test]
fn a_group_may_end_on_another_thread_than_it_began() -> Result<()> {
    // The usual harness would keep a clone on this thread.
    if std::env::var_os(crate::FOLDER).is_none() {
        return passing_jobs(&[2], |_, _| Ok(()));
    }
    let group = Group::world()?;
    assert_eq!(std::thread::spawn(move || group.sum([1.0])).join().unwrap()?, [2.0]);
    assert_error(Group::world(), "MPI has been started before");
    Ok(())
}
