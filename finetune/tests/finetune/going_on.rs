//! Runs that start from other runs or from their settings, LoRA's flags, and stopping early.

use std::fs;

use anyhow::Result;
use serde_json::json;

use crate::support::*;
use crate::tasks::{TASKS, assert_near, records, train};

#[test]
fn a_run_goes_on_from_an_earlier_one_where_that_has_ended() -> Result<()> {
    for ([task, model], more) in TASKS[..2].iter().flat_map(|task| [(task, ""), (task, "--lora 3")])
    {
        let [first, second] = [tempfile::tempdir()?, tempfile::tempdir()?];
        let flags = format!("--steps 6 --lr 0.01 --held-out-file {}", records(task).display());
        train(task, &fixture(model), first.path(), &format!("{flags} {more}"))?;
        train(task, first.path(), second.path(), &flags)?;
        let [before, after] = [&first, &second].map(|run| metric(run.path(), "held_out_loss"));
        assert!(before[6] != before[0] && after[6] != after[0]);
        assert_near(&after[..1], &before[6..], 1e-6);
        assert_eq!(second.path().join("step-6/adapter_config.json").exists(), !more.is_empty());
    }
    Ok(())
}

#[test]
fn preferences_on_an_adapter_keep_its_template_and_have_it_as_their_reference() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [tuned, preferred, other, template] =
        ["tuned", "preferred", "other", "t.jinja"].map(|name| folder.path().join(name));
    let source =
        text_of("model/chat_template.jinja").replace("small helper", "tiny helper") + "{# mine #}";
    fs::write(&template, &source)?;
    run(command(
        &tuned,
        &format!("--lora 2 --steps 10 --lr 0.05 --chat-template {}", template.display()),
    ))?;
    let flags = format!("--steps 4 --lr 0.01 --held-out-file {}", records("preferences").display());
    train("preferences", &tuned, &preferred, &flags)?;
    let held_out = metric(&preferred, "held_out_loss");
    assert_near(&held_out[..1], &[2f64.ln()], 1e-6);
    assert!(held_out[4] < held_out[0] - 1e-3);
    assert_near(
        &[crate::tasks::evaluate(&preferred, &records("preferences"))?["loss"].as_f64().unwrap()],
        &held_out[4..],
        1e-6,
    );
    assert_eq!(fs::read_to_string(preferred.join("step-4/chat_template.jinja"))?, source);

    assert_error(train("preferences", &tuned, &other, "--lora 8"), "with a different --lora;");
    assert_error(
        train("preferences", &tuned.join("step-9"), &other, ""),
        "that run has the steps [10]",
    );
    let resumed = train(
        "preferences",
        &fixture("model"),
        &preferred,
        &format!("{flags} --lora 2 --resume").replace("--steps 4", "--steps 5"),
    );
    assert_error(resumed, "the checkpoint");
    Ok(())
}

#[test]
fn the_lora_flags_reach_the_adapter_and_must_stay_the_same_on_a_resume() -> Result<()> {
    let output = tempfile::tempdir()?;
    let flags =
        "--lora 2 --lora-alpha 3 --lora-dropout 0.1 --lora-targets q_proj,down_proj --warm-up 0";
    run(command(output.path(), &format!("{flags} --steps 1")))?;
    let config = json_at(output.path().join("step-1/adapter_config.json"));
    let found = ["lora_alpha", "lora_dropout", "target_modules"].map(|key| config[key].clone());
    assert_eq!(found, [json!(3.0), json!(0.1), json!(["q_proj", "down_proj"])]);
    for (own, other, cause) in [
        ("alpha 3", "alpha 4", "--lora-alpha"),
        ("0.1", "0.2", "--lora-dropout"),
        (",down_proj", "", "--lora-targets"),
    ] {
        assert_error(
            run(command(
                output.path(),
                &format!("{} --steps 2 --resume", flags.replace(own, other)),
            )),
            cause,
        );
    }
    let fresh = tempfile::tempdir()?;
    assert_error(
        run(command(fresh.path(), "--lora 2 --lora-targets query")),
        "is no layer of the model",
    );
    assert_error(run(command(fresh.path(), "--lora-alpha 2")), "need --lora");
    Ok(())
}

#[test]
fn a_run_stops_once_its_patience_is_used_up_and_keeps_its_best() -> Result<()> {
    let output = tempfile::tempdir()?;
    let flags = "--steps 500 --lr 0.02 --held-out 0.4 --evaluate-every 4 --patience 3";
    let printed = train("classes", &fixture("tasks/bert"), output.path(), flags)?;
    let held_out = &metric(output.path(), "held_out_loss")[1..];
    let best =
        (0..held_out.len()).min_by(|&a, &b| held_out[a].total_cmp(&held_out[b])).unwrap() + 1;
    assert!(printed.contains("stopping early") && held_out.len() == best + 3, "{printed}");
    for step in [4 * best, 4 * (best + 3)] {
        assert!(output.path().join(format!("step-{step}")).is_dir());
    }
    let resumed =
        train("classes", &fixture("tasks/bert"), output.path(), &format!("{flags} --resume"));
    assert_error(resumed, "has stopped early");
    assert_error(
        run(command(tempfile::tempdir()?.path(), "--patience 2 --held-out 0")),
        "--patience needs a validation set",
    );
    Ok(())
}

#[test]
fn the_settings_of_a_run_repeat_it_and_give_way_to_flags() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let with_settings = |file: &std::path::Path, output: &str, flags: &str| {
        let mut command = program();
        command
            .arg("--settings")
            .arg(file)
            .args(["--output", output])
            .args(flags.split_whitespace());
        command.current_dir(folder.path()).env("CANDLE_NUM_THREADS", "1");
        run(command).map(|_| metric(&folder.path().join(output), "loss"))
    };
    let first = folder.path().join("first");
    let flags = "--epochs 2 --lr 0.01 --lora 2 --lora-targets q_proj,v_proj --quantize q8_0 --seed 5 --batch-size 3 --schedule linear";
    run(command(&first, flags))?;
    let (file, losses) = (first.join("settings.json"), metric(&first, "loss"));
    assert_eq!(with_settings(&file, "same", "")?, losses);
    assert_eq!(fs::read(folder.path().join("same/settings.json"))?, fs::read(&file)?);
    assert_eq!(with_settings(&file, "shorter", "--steps 1")?, losses[..1]);
    assert_ne!(with_settings(&first, "seeded", "--seed 6")?, losses);

    let paths =
        format!("{} --model {}", fixture("chats.jsonl").display(), fixture("model").display());
    assert_eq!(with_settings(&fixture("runs/settings-1.json"), "sample", &paths)?, losses);
    for (text, cause) in [
        (r#"{"learning-rate": 1}"#, "\"learning-rate\", which is not the name of a flag"),
        (r#"{"lr": -1}"#, "expected a number above 0"),
        (r#"{"candle-finetune-settings": 2}"#, "has version 2"),
    ] {
        fs::write(folder.path().join("settings.json"), text)?;
        assert_error(with_settings(&folder.path().join("settings.json"), "refused", &paths), cause);
    }
    // A file of the user's stays.
    fs::write(folder.path().join("settings.json"), "{}")?;
    assert!(run(command(folder.path(), "--steps 1"))?.contains("was not written by a run"));
    assert_eq!(fs::read_to_string(folder.path().join("settings.json"))?, "{}");
    Ok(())
}

#[test]
fn preferences_refuse_a_reference_that_has_changed() -> Result<()> {
    for more in ["", "--lora 2"] {
        let folder = tempfile::tempdir()?;
        let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
        run(command(&first, &format!("--steps 1 --lr 0.01 {more}")))?;
        train("preferences", &first, &second, "--steps 1")?;
        fs::remove_dir_all(&first)?;
        run(command(&first, &format!("--steps 1 --lr 0.02 {more}")))?;
        assert_error(
            train("preferences", &first, &second, "--steps 2 --resume"),
            "other base weights",
        );
        assert_error(
            crate::tasks::evaluate(&second, &records("preferences")),
            "its weights have changed",
        );
    }
    Ok(())
}

#[test]
fn a_checkpoint_that_another_run_has_begun_from_stays_when_its_own_run_goes_on() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
    run(command(&first, "--steps 1"))?;
    train("preferences", &first, &second, "--lora 2 --steps 1")?;
    let before = crate::tasks::evaluate(&second, &records("preferences"))?;
    run(command(&first, "--steps 3 --save-every 1 --resume"))?;
    assert!(first.join("step-3").is_dir() && !first.join("step-2").exists());
    assert_eq!(crate::tasks::evaluate(&second, &records("preferences"))?, before);
    Ok(())
}
