use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::Value;

use crate::{fixture, text_of};

fn command(output: &Path, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_candle-finetune"));
    command.arg(fixture("chats.jsonl")).arg("--output").arg(output).args(flags.split_whitespace());
    if !flags.contains("--model") {
        command.arg("--model").arg(fixture("model"));
    }
    if !flags.contains("--device") {
        command.args(["--device", "cpu"]);
    }
    // The tests run side by side, and the pool's workers would spin.
    command.env("CANDLE_NUM_THREADS", "1");
    command
}

/// What it prints, or its error.
fn run(mut command: Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let [printed, error] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(printed) } else { Err(error) }
}

fn metric(output: &Path, key: &str) -> Vec<f64> {
    let lines = fs::read_to_string(output.join("metrics.jsonl")).unwrap();
    lines
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).unwrap()[key].as_f64())
        .collect()
}

fn json_at(path: &Path) -> Value {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

#[test]
fn twenty_steps_follow_pytorch_however_a_step_is_cut_up() -> Result<()> {
    let expected: Vec<f64> = serde_json::from_str(&text_of("losses.json"))?;
    for more in ["", "--tokens-per-pass 1 --checkpointing"] {
        let output = tempfile::tempdir()?;
        let flags =
            "--steps 20 --lr 0.02 --weight-decay 0.1 --batch-size 2 --accumulate 2 --held-out 0";
        run(command(output.path(), &format!("{flags} {more}"))).unwrap();
        let losses = metric(output.path(), "loss");
        assert_eq!(losses.len(), 20);
        assert!(losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-3), "{losses:?}");
    }
    Ok(())
}

#[test]
fn it_teaches_a_reply_and_leaves_a_model_that_stops_after_it() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (data, output) = (folder.path().join("data.jsonl"), folder.path().join("tuned"));
    let chat = |number| {
        format!(
            r#"{{"messages": [{{"role": "user", "content": "{number}?"}}, {{"role": "assistant", "content": "Four."}}]}}"#
        )
    };
    fs::write(&data, (0..40).map(chat).collect::<String>())?;
    let mut command = Command::new(env!("CARGO_BIN_EXE_candle-finetune"));
    command
        .arg(&data)
        .arg("--model")
        .arg(fixture("model"))
        .arg("--output")
        .arg(&output)
        .args(["--steps", "80", "--lr", "0.02"]);
    let printed = run(command).unwrap();
    assert!(
        printed.ends_with("-> \"Four.\"\n") && printed.contains("step 80/80  loss"),
        "{printed}"
    );
    let held_out = metric(&output, "held_out_loss");
    assert!(held_out.len() == 6 && held_out[5] < 0.1 * held_out[0], "{held_out:?}");
    assert_eq!(fs::read_to_string(output.join("loss.svg"))?.matches("<polyline").count(), 2);
    let saved = output.join("step-80");
    assert_eq!(
        json_at(&saved.join("generation_config.json"))["eos_token_id"],
        serde_json::json!([1, 3])
    );
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        assert_eq!(fs::read(saved.join(name))?, fs::read(fixture("model").join(name))?);
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_run_that_was_killed_and_then_interrupted_ends_with_the_same_bits() -> Result<()> {
    for (more, file) in [
        ("--precision bf16 --eight-bit-moments", "model.safetensors"),
        ("--lora 2", "adapter_model.safetensors"),
    ] {
        let flags = format!("--steps 150 --batch-size 2 --held-out 0.2 --save-every 20 {more}");
        let [unbroken, broken] = [tempfile::tempdir()?, tempfile::tempdir()?];
        run(command(unbroken.path(), &flags)).unwrap();
        let stopped = |flags: &str, after: &str, signal: &str| {
            let mut child = command(broken.path(), flags).stdout(Stdio::piped()).spawn().unwrap();
            let mut lines =
                BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
            lines.find(|line| line.starts_with(after)).unwrap();
            Command::new("sh")
                .args(["-c", &format!("kill -{signal} {}", child.id())])
                .status()
                .unwrap();
            (lines.collect::<String>(), child.wait().unwrap().code())
        };
        assert_eq!(stopped(&flags, "step 25/", "KILL").1, None);
        let (printed, code) = stopped(&format!("{flags} --resume"), "step ", "INT");
        assert!(code == Some(130) && printed.contains("saved"), "{printed}");
        let mut last = command(broken.path(), &format!("{flags} --resume --model model/"));
        last.current_dir(fixture(""));
        run(last).unwrap();
        let [expected, actual] = [&unbroken, &broken].map(|output| {
            let metrics = ["loss", "held_out_loss"].map(|key| metric(output.path(), key));
            (fs::read(output.path().join("step-150").join(file)).unwrap(), metrics)
        });
        assert!(actual == expected, "{more}");
    }
    Ok(())
}

#[test]
fn a_mistake_or_a_divergence_is_an_error_that_leaves_the_checkpoint() -> Result<()> {
    let output = tempfile::tempdir()?;
    let refused = |flags: &str, cause: &str| {
        let error = run(command(output.path(), flags)).unwrap_err();
        assert!(error.contains(cause) && !error.contains("panicked"), "{flags}: {error}");
    };
    refused("--steps 1 --lr 1e39 --held-out 0", "diverged");
    refused("--resume", "has no checkpoint to resume");
    refused("--max-length 3", "no record has anything to learn");
    refused("--model nowhere", "neither a folder nor a name");
    refused("--device gpu", "not cpu, cuda or cuda:N");
    refused("--steps 2 --warm-up 2", "not shorter");
    refused("--epochs 1e300", "at most a billion");
    run(command(output.path(), "--steps 1 --lora 2")).unwrap();
    refused("--steps 2 --lora 2", "has a checkpoint already");
    refused("--steps 1 --lora 2 --resume", "at step 1 already");
    refused("--steps 2 --lora 4 --resume", "the checkpoint has --lora 2");
    refused("--steps 2 --lora 2 --resume --max-length 70", "other examples");
    let config = json_at(&output.path().join("step-1/adapter_config.json"));
    assert_eq!(
        Path::new(config["base_model_name_or_path"].as_str().unwrap()),
        fixture("model").canonicalize()?
    );
    assert!(output.path().join("step-1/tokenizer.json").is_file());
    Ok(())
}

#[test]
fn the_sample_of_the_checkpoints_format_resumes() -> Result<()> {
    let output = tempfile::tempdir()?;
    let step = output.path().join("step-1");
    fs::create_dir(&step)?;
    for entry in fs::read_dir(fixture("step-1"))? {
        let entry = entry?;
        fs::copy(entry.path(), step.join(entry.file_name()))?;
    }
    // The sample cannot know where the model is.
    let mut settings = json_at(&step.join("training.json"));
    settings["settings"]["model"] = fixture("model").canonicalize()?.to_str().into();
    fs::write(step.join("training.json"), settings.to_string())?;
    let (flags, unbroken) =
        ("--steps 3 --lora 1 --lr 0.1 --schedule constant", tempfile::tempdir()?);
    run(command(output.path(), &format!("{flags} --resume"))).unwrap();
    run(command(unbroken.path(), flags)).unwrap();
    let [resumed, unbroken] = [output, unbroken].map(|output| metric(output.path(), "loss"));
    assert!(
        resumed.len() == 2 && (resumed[1] - unbroken[2]).abs() < 1e-3,
        "{resumed:?}, {unbroken:?}"
    );
    Ok(())
}

#[cfg(feature = "mpi")]
#[test]
fn a_job_that_loses_one_of_its_ranks_ends_and_resumes_on_another_number_of_ranks() -> Result<()> {
    // Three ranks leave one idle.
    let flags = "--steps 40 --batch-size 2 --held-out 0.3 --lr 0.003 --save-every 5 --schedule constant --warm-up 0";
    let [alone, parallel] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let job = |ranks, flags: &str| {
        let single = command(parallel.path(), flags);
        let mut job = crate::mpiexec::mpiexec(ranks, "sh");
        job.args(["-c", r#"echo "rank $PMI_RANK is $$" && exec "$0" "$@""#])
            .arg(single.get_program())
            .args(single.get_args());
        job
    };
    let mut first = job(2, &flags.replace("40", "100000"))
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut lines = BufReader::new(first.stdout.take().unwrap()).lines().map(Result::unwrap);
    let victim = lines.find_map(|line| Some(line.strip_prefix("rank 1 is ")?.to_owned())).unwrap();
    lines.find(|line| line.starts_with("saved")).unwrap();
    Command::new("sh").args(["-c", &format!("kill -KILL {victim}")]).status()?;
    lines.for_each(drop);
    // 124 is the status of a job that hangs.
    assert!(!matches!(first.wait()?.code(), Some(0 | 124)));

    let flags = flags.replace("40", &(metric(parallel.path(), "loss").len() + 10).to_string());
    assert_eq!(run(job(3, &format!("{flags} --resume"))).unwrap().matches("after: ").count(), 1);
    run(command(alone.path(), &flags)).unwrap();
    let [actual, expected] = [&parallel, &alone].map(|output| metric(output.path(), "loss"));
    assert!(
        actual.len() == expected.len()
            && actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-3)
    );
    let [actual, expected] =
        [&parallel, &alone].map(|output| metric(output.path(), "held_out_loss").pop().unwrap());
    assert!((actual - expected).abs() < 1e-3);
    Ok(())
}
