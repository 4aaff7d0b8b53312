//! `pretrained::Checkpoints`.

use std::fs;

use anyhow::Result;
use candle_core::DType::F32;
use candle_core::bail;
use candle_fused::pretrained::Checkpoints;
use candle_fused::{AdamW, Optimizer};
use serde_json::json;

use crate::support::*;

#[test]
fn a_failed_or_diverged_save_leaves_the_last_checkpoint_whole() -> Result<()> {
    let (folder, vars) = (tempfile::tempdir()?, named(F32, &[("w", 2)]));
    let checkpoints = Checkpoints::new(folder.path().join("run"));
    assert!(checkpoints.latest()?.is_none());
    let save =
        |step| checkpoints.save(step, &vars, &json!([step]), |to| vars.save(to.join("weights")));
    let first = save(1)?;
    assert_error(checkpoints.save(2, &vars, &json!(2), |_| bail!("disk full")), "disk full");
    for bad in [f64::NAN, 1e30] {
        get(&vars, "w").set(&filled(bad, 2, F32))?;
        assert_error(save(3), "the weights have diverged at step 3");
    }
    let latest = checkpoints.latest()?.unwrap();
    assert_eq!((latest.step, &latest.path, latest.settings), (1, &first, json!([1])));
    let [weights, settings] =
        ["weights", "training.json"].map(|name| fs::metadata(first.join(name)).unwrap());
    assert_eq!(weights.permissions(), settings.permissions());
    get(&vars, "w").set(&filled(1.0, 2, F32))?;
    save(10)?;
    assert_eq!(fs::read_dir(folder.path().join("run"))?.count(), 1);
    Ok(())
}

#[test]
fn a_checkpoint_of_a_later_step_stays() -> Result<()> {
    let (folder, vars) = (tempfile::tempdir()?, named(F32, &[("w", 2)]));
    let checkpoints = Checkpoints::new(folder.path());
    let [later, earlier] =
        [900, 3].map(|step| checkpoints.save(step, &vars, &json!(0), |_| Ok(())));
    assert!(later?.is_dir() && earlier?.is_dir());
    Ok(())
}

#[test]
fn only_the_named_checkpoints_are_replaced_and_only_their_own_files() -> Result<()> {
    let (folder, vars) = (tempfile::tempdir()?, named(F32, &[("w", 2)]));
    let save = |step, replaced: &[usize]| {
        let write = |to: &std::path::Path| {
            Ok(["a", "b"].into_iter().try_for_each(|name| fs::write(to.join(name), "old"))?)
        };
        Checkpoints::new(folder.path()).replacing(replaced.to_vec()).save(
            step,
            &vars,
            &json!(0),
            write,
        )
    };
    let [first, second] = [save(1, &[])?, save(2, &[])?];
    fs::write(second.join("b"), "new")?;
    save(3, &[2])?;
    assert_eq!(Checkpoints::new(folder.path()).steps(), [1, 3]);
    assert!(first.join("a").exists() && !second.join("a").exists() && second.join("b").exists());
    Ok(())
}

#[test]
fn the_sample_of_format_version_1_opens() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let step = folder.path().join("step-1");
    fs::create_dir(&step)?;
    for (name, bytes) in [
        ("training.json", &include_bytes!("../fixtures/finetune-v1/step-1/training.json")[..]),
        ("model.safetensors", include_bytes!("../fixtures/finetune-v1/step-1/model.safetensors")),
        (
            "optimizer.safetensors",
            include_bytes!("../fixtures/finetune-v1/step-1/optimizer.safetensors"),
        ),
    ] {
        fs::write(step.join(name), bytes)?;
    }
    let latest = Checkpoints::new(folder.path()).latest()?.unwrap();
    let settings = json!({ "model": "tiny", "lora_rank": null, "batch_size": 2, "seq_len": 8, "text_fingerprint": 7 });
    assert_eq!((latest.step, latest.settings), (1, settings));
    let mut vars = named(F32, &[("w", 2)]);
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 7.0)?;
    vars.load(latest.path.join("model.safetensors"))?;
    optimizer.load(&vars, latest.path.join("optimizer.safetensors"))?;
    assert_eq!(
        (values(&get(&vars, "w")), optimizer.learning_rate()),
        (vec![0.7475f32.into(); 2], 0.25)
    );
    Ok(())
}
