//! The steps of several ranks, against those of one process.

use anyhow::Result;
use candle_core::{DType, Device, ModuleT, Tensor};
use candle_fused::distributed::Group;
use candle_fused::{AdamW, Optimizer, SGD, VarBuilder, VarMap};

use crate::allocator::bytes;
use crate::models::{Kind, Model, assert_close, values};
use crate::{passing_jobs, passing_jobs_with};

fn follow_one_process(group: &Group, device: &Device, steps: usize) -> Result<()> {
    for kind in [Kind::Transformer, Kind::Cnn] {
        let mut alone = Model::new(kind, &Group::default(), device, false)?;
        let mut whole = Model::new(kind, group, device, false)?;
        let mut split = Model::new(kind, group, device, true)?;
        for step in 0..steps {
            let losses = [alone.step(step)?, whole.step(step)?, split.step(step)?];
            assert_close(&losses[1..2], &losses[..1], 1e-9);
            assert_close(&whole.weights()?, &alone.weights()?, 1e-7);
            assert_eq!(split.weights()?, whole.weights()?);
            let bits: Vec<u64> = whole.weights()?.iter().map(|x| x.to_bits()).collect();
            group.require_same("the weights", bits)?;
        }
    }
    Ok(())
}

#[test]
fn ranks_follow_one_process_on_the_whole_batch_and_hold_the_same_bits() -> Result<()> {
    passing_jobs(&[2, 3], |group, _| {
        follow_one_process(group, &Device::Cpu, 20)?;
        // The simulator is slow, so its GPU takes fewer steps.
        follow_one_process(group, &group.device()?, 2)
    })
}

#[test]
fn ranks_that_share_a_gpu_go_through_the_host() -> Result<()> {
    passing_jobs_with(&[2], &[("PTXSIM_GPU_ID", "1")], |group, _| {
        assert!(group.device()?.same_device(&group.device()?));
        follow_one_process(group, &group.device()?, 1)
    })
}

#[test]
fn shared_statistics_take_a_rank_without_tokens_and_counts_beyond_f16() -> Result<()> {
    // The gradient of a scale for each of four samples, in halves that have these counts.
    let gradient = |group: &Group, dtype, tokens: [usize; 2]| -> Result<Vec<f64>> {
        let (vars, own) = (VarMap::new(), group.share_of(2));
        let vb = VarBuilder::from_varmap(&vars, dtype, &Device::Cpu);
        let scales = vb.get_with_hints((4, 1), "scales", candle_fused::Init::Const(0.0))?;
        let norm = candle_fused::batch_norm(1, 1e-5, vb)?.across(group);
        let mut optimizer = SGD::new(vars.all_vars(), -1.0)?.across(group, &vars)?;
        let x = Tensor::new(&[[1f32], [4.0], [2.0], [-1.0]], &Device::Cpu)?.to_dtype(dtype)?;
        let x = ((&scales + 1.0)? * x)?.narrow(0, 2 * own.start, 2 * own.len())?;
        let losses = norm.forward_t(&x, true)?.sqr()?.reshape(((), 2))?.mean(1)?;
        for (at, half) in own.enumerate() {
            optimizer.accumulate(&losses.get(at)?, tokens[half])?;
        }
        optimizer.step_accumulated()?;
        values(&scales)
    };
    passing_jobs(&[2], |group, _| {
        for tokens in [[3, 0], [100_000, 70_000]] {
            let expected = gradient(&Group::default(), DType::F64, tokens)?;
            assert!(expected.iter().all(|value| value.abs() > 0.01), "{expected:?}");
            assert_close(&gradient(group, DType::F64, tokens)?, &expected, 1e-12);
            assert_close(&gradient(group, DType::F16, tokens)?, &expected, 3e-3);
        }
        Ok(())
    })
}

#[test]
fn with_split_state_a_rank_holds_and_reads_only_its_share_of_the_moments() -> Result<()> {
    passing_jobs(&[2], |group, folder| {
        let (vars, path, len) = (VarMap::new(), folder.join("state"), 1 << 14);
        let vb = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
        let weights = (0..32).map(|at| vb.get(len, &at.to_string()));
        let loss = Tensor::cat(&weights.collect::<candle_core::Result<Vec<_>>>()?, 0)?;
        let (grads, all_moments) = (loss.backward()?, 2 * 4 * 32 * len);
        let new = || {
            Ok::<_, candle_core::Error>(
                AdamW::new_lr(vars.all_vars(), 0.1)?.across(group, &vars)?.with_split_state(),
            )
        };
        let (mut stepped, mut resumed) = (new()?, new()?);
        let (_, held) = bytes(|| stepped.step(&grads))?;
        stepped.save(&vars, &path)?;
        let (peak, loaded) = bytes(|| resumed.load(&vars, &path))?;
        for share in [held, peak, loaded].map(|bytes| bytes as f64 / all_moments as f64) {
            assert!(
                (0.5..0.56).contains(&share),
                "{held}, {peak} and {loaded} of {all_moments} bytes"
            );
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
