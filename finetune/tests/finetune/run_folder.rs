//! A run and its folder: nothing of the user's is lost, and no checkpoint.

use std::fs;
#[cfg(unix)]
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
#[cfg(unix)]
use std::process::{Child, Command, Stdio};

use anyhow::Result;
use candle_finetune::trainer::Run;
use candle_fused::distributed::Group;
use serde_json::json;

use crate::support::*;

/// Starts it, and returns once it has printed a line that starts with `line`.
#[cfg(unix)]
fn started(mut command: Command, line: &str) -> Child {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.find(|printed| printed.as_ref().unwrap().starts_with(line)).unwrap().unwrap();
    child
}

#[cfg(unix)]
fn signal(child: &Child, name: &str) {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -{name} {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
}

/// The command, after a line of the shell's.
#[cfg(unix)]
fn after(setup: &str, command: Command) -> Command {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &format!("{setup} && exec \"$0\" \"$@\"")])
        .arg(command.get_program())
        .args(command.get_args());
    shell.env("CANDLE_NUM_THREADS", "1");
    shell
}

fn edit_json(path: &Path, edit: impl FnOnce(&mut serde_json::Value)) -> Result<()> {
    let mut json = json_at(path);
    edit(&mut json);
    Ok(fs::write(path, json.to_string())?)
}

#[cfg(unix)]
#[test]
fn a_run_that_is_killed_again_and_again_and_then_interrupted_ends_with_the_same_bits() -> Result<()>
{
    for (more, file) in [
        ("--precision bf16 --eight-bit-moments", "model.safetensors"),
        ("--lora 2", "adapter_model.safetensors"),
    ] {
        let flags = format!("--steps 300 --batch-size 2 --held-out 0.2 --save-every 2 {more}");
        let [unbroken, broken] = [tempfile::tempdir()?, tempfile::tempdir()?];
        run(command(unbroken.path(), &flags))?;
        let resumed = || command(broken.path(), &format!("{flags} --resume"));
        for kill in 0..8 {
            let mut child = started(
                if kill == 0 { command(broken.path(), &flags) } else { resumed() },
                "saved",
            );
            std::thread::sleep(std::time::Duration::from_micros(2300 * kill));
            signal(&child, "KILL");
            child.wait()?;
        }
        let mut child = started(resumed(), "step ");
        signal(&child, "INT");
        assert_eq!(child.wait()?.code(), Some(130));
        let mut last = command(broken.path(), &format!("{flags} --resume --model model/"));
        last.current_dir(fixture(""));
        run(last)?;
        let [expected, actual] = [&unbroken, &broken].map(|output| {
            let metrics = ["loss", "held_out_loss"].map(|key| metric(output.path(), key));
            (fs::read(output.path().join("step-300").join(file)).unwrap(), metrics)
        });
        assert!(actual == expected, "{more}");
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_second_run_is_refused_while_the_first_still_reads_its_data() -> Result<()> {
    let output = tempfile::tempdir()?;
    let mut first = command_on(Path::new("/dev/stdin"), output.path(), "--steps 1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()?;
    // More than a pipe holds, so the write returns only once the run is reading.
    let mut data = first.stdin.take().unwrap();
    write!(data, r#"{{"text": "Ebb."}}{}"#, "\n".repeat(1 << 18))?;
    assert_error(run(command(output.path(), "--steps 2")), "another run is writing");
    drop(data);
    assert!(first.wait()?.success());
    assert_eq!(names_in(output.path()), ["loss.svg", "metrics.jsonl", "settings.json", "step-1"]);
    Ok(())
}

#[test]
fn a_folder_is_locked_while_its_run_is_open_and_leaves_nothing_behind() -> Result<()> {
    let (parent, group) = (tempfile::tempdir()?, Group::default());
    let folder = parent.path().join("run");
    let first = Run::open(&folder, &group)?;
    assert_error(Run::open(&folder, &group), "another run is writing");
    drop(first);
    assert!(!folder.exists());
    Run::open(&folder, &group).map(drop)
}

#[cfg(unix)]
#[test]
fn a_hang_up_saves_and_stops_unless_nohup_has_it_ignored() -> Result<()> {
    use std::os::unix::process::CommandExt;

    // Both are set, since the tests themselves may run under `nohup`.
    for (action, goes_on) in [(libc::SIG_IGN, true), (libc::SIG_DFL, false)] {
        let output = tempfile::tempdir()?;
        let mut command = command(output.path(), "--steps 400 --batch-size 1 --held-out 0");
        let set_action = move || {
            // SAFETY: neither action runs any code.
            unsafe { libc::signal(libc::SIGHUP, action) };
            Ok(())
        };
        // SAFETY: `signal` may be called between fork and exec.
        unsafe { command.pre_exec(set_action) };
        let mut child = started(command, "step 1/");
        // A terminal that closes sends two.
        signal(&child, "HUP");
        signal(&child, "HUP");
        assert_eq!(child.wait()?.success(), goes_on);
        let steps = metric(output.path(), "loss").len();
        assert!(output.path().join(format!("step-{steps}")).is_dir() && (steps == 400) == goes_on);
    }
    Ok(())
}

#[test]
fn the_files_of_the_user_are_kept() -> Result<()> {
    for name in ["metrics.jsonl", "loss.svg"] {
        let output = tempfile::tempdir()?;
        fs::write(output.path().join(name), r#"{"step": 1, "loss": 2}"#)?;
        assert_error(
            run(command(output.path(), "--steps 1")),
            &format!("{name} was not written by a run"),
        );
        assert_eq!(
            (names_in(output.path()), fs::read(output.path().join(name))?.len()),
            (vec![name.to_owned()], 22)
        );
    }
    let output = tempfile::tempdir()?;
    let (folder, flags) = (output.path(), "--held-out 0 --lora 1");
    run(command(folder, &format!("--steps 2 {flags}")))?;
    fs::write(folder.join("step-2/notes.txt"), "mine")?;
    fs::write(
        folder.join("step-2/chat_template.jinja"),
        text_of("model/chat_template.jinja").replace("small", "large"),
    )?;
    for copy in ["step-1", "step-02"] {
        copy_folder(&folder.join("step-2"), &folder.join(copy))?;
    }
    run(command(folder, &format!("--steps 4 --save-every 1 --resume {flags}")))?;
    assert_eq!(
        names_in(folder),
        ["loss.svg", "metrics.jsonl", "settings.json", "step-02", "step-1", "step-2", "step-4"]
    );
    assert_eq!(names_in(&folder.join("step-2")), ["chat_template.jinja", "notes.txt"]);
    assert!(folder.join("step-1/adapter_model.safetensors").is_file());

    for step in ["step-1", "step-4"] {
        fs::remove_dir_all(folder.join(step))?;
    }
    let history = fs::read(folder.join("metrics.jsonl"))?;
    run(command(folder, &format!("--steps 1 {flags}")))?;
    assert_eq!(
        (fs::read(folder.join("metrics.1.jsonl"))?, metric(folder, "loss").len()),
        (history, 1)
    );
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_resumed_run_removes_the_checkpoint_that_the_last_save_could_not() -> Result<()> {
    use std::os::unix::fs::PermissionsExt;

    let output = tempfile::tempdir()?;
    let first = output.path().join("step-1");
    run(command(output.path(), "--held-out 0 --steps 1"))?;
    // It can be told from a user's copy only where a copy has a later time of birth.
    let has_birth = cfg!(target_os = "linux") && first.metadata()?.created().is_ok();
    for (steps, mode, stays) in [(2, 0o555, true), (3, 0o755, !has_birth)] {
        fs::set_permissions(&first, fs::Permissions::from_mode(mode))?;
        run(command(output.path(), &format!("--held-out 0 --steps {steps} --resume")))?;
        assert_eq!(first.exists(), stays);
    }
    Ok(())
}

#[test]
fn metrics_that_an_editor_has_saved_keep_their_history() -> Result<()> {
    let edits: [fn(&str) -> String; 4] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n\r\n")),
        |text| text.trim_end().to_owned(),
        |text| format!("{text}{{\"gradient_norm\":0."),
        |text| format!("{{\"note\": \"lr too low\", \"step\": 9}}\n{text}"),
    ];
    for (at, edit) in edits.into_iter().enumerate() {
        let output = tempfile::tempdir()?;
        let path = output.path().join("metrics.jsonl");
        run(command(output.path(), "--steps 2"))?;
        let earlier = metric(output.path(), "loss");
        fs::write(&path, edit(&fs::read_to_string(&path)?))?;
        run(command(output.path(), "--steps 3 --resume"))?;
        let losses = metric(output.path(), "loss");
        assert_eq!(
            (losses.len(), &losses[..2], fs::read_to_string(path)?.contains("too low")),
            (3, &earlier[..], at == 3)
        );
    }
    Ok(())
}

#[test]
fn a_save_that_must_fail_is_found_before_the_first_step() -> Result<()> {
    let output = tempfile::tempdir()?;
    copy_folder(&fixture("templates"), &output.path().join("step-3"))?;
    assert_error(run(command(output.path(), "--steps 3")), "step-3: it is in the way");
    assert_eq!(names_in(output.path()), ["step-3"]);
    // The model fits under this limit, in blocks of 512 or 1,024 bytes, and the optimizer's state does not.
    #[cfg(unix)]
    {
        let folder = output.path().join("new");
        assert_error(run(after("ulimit -f 90", command(&folder, "--steps 3"))), "needs disk space");
        assert!(!folder.exists());
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_run_outlives_the_folder_of_its_model() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (model, output) = (folder.path().join("model"), folder.path().join("run"));
    copy_folder(&fixture("model"), &model)?;
    let mut child = started(
        command(&output, &format!("--steps 200 --batch-size 1 --model {}", model.display())),
        "step 1/",
    );
    let (removed, status) = (fs::remove_dir_all(model), child.wait()?);
    assert!(
        removed.is_ok() && status.success() && output.join("step-200/tokenizer.json").is_file()
    );
    Ok(())
}

#[test]
fn resuming_refuses_another_run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (model, output) = (folder.path().join("model"), folder.path().join("run"));
    copy_folder(&fixture("model"), &model)?;
    let tuned =
        |flags: &str| run(command(&output, &format!("--model {} {flags}", model.display())));
    tuned("--steps 2 --lora 2 --warm-up 1")?;
    for (flags, cause) in [
        ("--steps 3 --lora 2 --warm-up 1", "has a checkpoint already"),
        ("--resume --steps 2 --lora 2 --warm-up 1", "at step 2 already"),
        (
            "--resume --steps 3 --lora 4 --warm-up 1",
            "the checkpoint has --lora 2, but this run has 4",
        ),
        (
            "--resume --steps 3 --lora 2 --warm-up 2",
            "the checkpoint has --warm-up 1, but this run has 2",
        ),
        ("--resume --steps 3 --lora 2", "the checkpoint has --warm-up 1, but this run has none"),
        ("--resume --steps 3 --lora 2 --warm-up 1 --max-length 70", "other examples"),
    ] {
        assert_error(tuned(flags), cause);
    }
    let shard = model.join("model-00002-of-00002.safetensors");
    let mut bytes = fs::read(&shard)?;
    let last_value = bytes.len() - 4;
    bytes[last_value] ^= 1;
    fs::write(shard, bytes)?;
    assert_error(tuned("--resume --steps 3 --lora 2 --warm-up 1"), "other base weights");
    edit_json(&model.join("config.json"), |config| config["hidden_act"] = "relu".into())?;
    assert_error(tuned("--resume --steps 3 --lora 2 --warm-up 1"), "another config.json");
    Ok(())
}

/// A copy of a sample, which cannot know where the model is.
fn sample(name: &str) -> Result<tempfile::TempDir> {
    let output = tempfile::tempdir()?;
    copy_folder(&fixture(name), output.path())?;
    let model = json!(fixture("model").canonicalize()?);
    let step = names_in(output.path()).pop().unwrap();
    edit_json(&output.path().join(step).join("training.json"), |saved| {
        saved["settings"]["model"] = model
    })?;
    Ok(output)
}

#[test]
fn the_samples_of_both_versions_resume_as_the_released_command_did() -> Result<()> {
    let flags = "--lora 1 --lr 0.1 --schedule constant --warm-up 1 --batch-size 2 --held-out 0.25 --resume --steps 5";
    let expected: Vec<f64> = serde_json::from_str(&text_of("runs/losses.json"))?;
    for name in ["runs/version-1", "runs/version-2"] {
        let (output, data) = (sample(name)?, fixture("runs/chats.jsonl"));
        assert_error(
            run(command_on(&data, output.path(), &flags.replace("up 1", "up 2"))),
            "--warm-up 1",
        );
        assert_error(
            run(command_on(&data, output.path(), &format!("{flags} --max-length 70"))),
            "other examples",
        );
        run(command_on(&data, output.path(), flags))?;
        let losses = metric(output.path(), "loss");
        assert!(
            losses.len() == 5 && losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4),
            "{losses:?}"
        );
    }
    Ok(())
}

#[test]
fn a_released_run_on_a_long_text_resumes_on_that_text_alone() -> Result<()> {
    let (output, flags) =
        (sample("runs/version-1-text")?, "--lora 1 --steps 2 --resume --max-length");
    let resume = |length: usize| {
        run(command_on(&fixture("runs/text.txt"), output.path(), &format!("{flags} {length}")))
    };
    assert_error(resume(17), "other examples");
    assert!(!resume(16)?.contains("the examples differ"));
    Ok(())
}

#[test]
fn a_released_run_on_chats_that_are_now_refused_resumes_with_the_same_flags() -> Result<()> {
    let output = sample("runs/version-1-refused")?;
    for steps in [2, 3] {
        let flags = format!("--steps {steps} --lora 1 --lr 0.1 --schedule constant --resume");
        let printed = run(command_on(&fixture("chats.jsonl"), output.path(), &flags))?;
        assert!(printed.contains("skipped: 1\nthe first skipped record is at "), "{printed}");
        assert!(printed.contains("chats.jsonl, line 9: "), "{printed}");
        assert_eq!(printed.contains("the examples differ"), steps == 2);
        assert!(output.path().join("step-1/adapter_model.safetensors").is_file());
    }
    Ok(())
}
