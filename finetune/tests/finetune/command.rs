//! The command from a user's side. run_folder.rs has what becomes of its folder.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::{Device, Tensor, safetensors};
use serde_json::{Value, json};

use crate::support::*;

/// How the sample after the training ends.
const LEARNT_REPLY: &str = "  reply:\n  │ Four.\nthe result is in ";

/// A copy of the tiny model, with what `edit` makes of its weights.
fn write_model(
    folder: &Path,
    edit: impl FnOnce(&mut HashMap<String, Tensor>) -> Result<()>,
) -> Result<()> {
    copy_folder(&fixture("model"), folder)?;
    let mut tensors = HashMap::new();
    for name in names_in(folder).into_iter().filter(|name| name.contains(".safetensors")) {
        if name.ends_with(".safetensors") {
            tensors.extend(safetensors::load(folder.join(&name), &Device::Cpu)?);
        }
        fs::remove_file(folder.join(name))?;
    }
    edit(&mut tensors)?;
    Ok(safetensors::save(&tensors, folder.join("model.safetensors"))?)
}

fn write_sums(path: &Path) -> Result<()> {
    let chat = |number| json!({ "messages": [{ "role": "user", "content": format!("{number}?") }, { "role": "assistant", "content": "Four." }] });
    Ok(fs::write(path, (0..40).map(|number| chat(number).to_string()).collect::<String>())?)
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
    write_sums(&data)?;
    let printed = run(command_on(&data, &output, "--steps 80 --lr 0.02"))?;
    assert!(printed.contains(LEARNT_REPLY) && printed.contains("step 80/80  loss"), "{printed}");
    // The untrained model replies with nothing but line ends.
    assert!(printed.contains(&format!("  reply:\n{}  │  …\n", "  │ \n".repeat(5))), "{printed}");
    let held_out = metric(&output, "held_out_loss");
    assert!(held_out.len() == 6 && held_out[5] < 0.1 * held_out[0], "{held_out:?}");
    assert_eq!(fs::read_to_string(output.join("loss.svg"))?.matches("<polyline").count(), 2);
    let saved = output.join("step-80");
    assert_eq!(json_at(saved.join("generation_config.json"))["eos_token_id"], json!([1, 3]));
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        assert_eq!(fs::read(saved.join(name))?, fs::read(fixture("model").join(name))?);
    }
    Ok(())
}

#[test]
fn a_lora_trains_the_rows_of_an_end_token_that_its_base_has_not_learnt() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [data, text, base, output] =
        ["data.jsonl", "text.txt", "base", "tuned"].map(|name| folder.path().join(name));
    write_sums(&data)?;
    // A base that has only seen plain text, so it has learnt that special tokens never come.
    fs::write(&text, "system user assistant 12? Four. You are a small helper.\n".repeat(20))?;
    run(command_on(&text, &base, "--steps 100 --lr 0.02 --held-out 0 --max-length 32"))?;
    let flags = format!(
        "--model {} --lora 4 --lr 0.01 --schedule constant --warm-up 0",
        base.join("step-100").display()
    );
    run(command_on(&data, &output, &format!("{flags} --steps 40")))?;
    let printed = run(command_on(&data, &output, &format!("{flags} --steps 80 --resume")))?;
    assert!(
        printed.contains("of \"<|im_start|><|im_end|>\" are trained too")
            && printed.contains(LEARNT_REPLY),
        "{printed}"
    );
    let config = json_at(output.join("step-80/adapter_config.json"));
    assert_eq!(config["trainable_token_indices"], json!({ "model.embed_tokens": [2, 3] }));
    assert_eq!(
        json_at(output.join("step-80/generation_config.json"))["eos_token_id"],
        json!([1, 3])
    );
    Ok(())
}

#[test]
fn it_names_the_format_and_the_ignored_keys_and_shows_an_example_as_text() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (data, output) = (folder.path().join("data.jsonl"), folder.path().join("tuned"));
    let record = json!({ "prompt": "⟦\u{1b}[2J\nstep 9/", "completion": " A", "id\u{1b}": 1 });
    fs::write(&data, format!("{record}\n{record}"))?;
    let printed = run(command_on(&data, &output, "--steps 1 --lora 1 --precision bf16"))?;
    for part in [
        "has 2 records (prompts and completions)\n",
        "2 training examples, 0 validation examples, 1 step\n",
        "sample before training:\n  prompt:\n  │ <s>\\u{27e6}\\u{1b}[2J\n  │ step 9/\n  reply:\n  │ ",
        "ignored: \"id\\u{1b}\"\n",
        "  │ <s>\\u{27e6}\\u{1b}[2J\n  │ step 9/⟦ A</s>⟧\n",
    ] {
        assert!(printed.contains(part) && !printed.contains('\u{1b}'), "{printed}");
    }
    // bf16 has multiples of 1/32 here.
    assert!((metric(&output, "loss")[0] * 32.0).fract() != 0.0);
    let config = json_at(output.join("step-1/adapter_config.json"));
    let base = config["base_model_name_or_path"].as_str().unwrap();
    assert_eq!(
        base,
        fixture("model").canonicalize()?.to_str().unwrap().trim_start_matches(r"\\?\")
    );
    assert!(
        config["trainable_token_indices"].is_null()
            && output.join("step-1/tokenizer.json").is_file()
    );
    let batch: Value =
        serde_json::from_str(&run(command_on(&data, &output, "--steps 1 --show-batches"))?)?;
    assert_eq!(
        (&batch["step"], &batch["labels"][1][0], &batch["input_ids"][1][0]),
        (&json!(1), &json!(-100), &json!(0))
    );
    Ok(())
}

#[test]
fn a_mistake_or_a_divergence_is_an_error_that_names_its_cause() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [output, broken, small] = ["run", "broken", "small"].map(|name| folder.path().join(name));
    write_model(&broken, |tensors| {
        let nans = (&tensors["model.norm.weight"] * f64::NAN)?;
        tensors.insert("model.norm.weight".to_owned(), nans);
        Ok(())
    })?;
    copy_folder(&fixture("model"), &small)?;
    fs::write(small.join("config.json"), text_of("model/config.json").replace("320", "300"))?;
    for (flags, cause) in [
        ("--steps 1 --lr 1e39 --held-out 0", "diverged"),
        ("--resume", "has no checkpoint to resume"),
        ("--max-length 3", "no record has anything to learn"),
        ("--model nowhere", "neither a folder nor a name"),
        ("--device gpu", "not cpu, cuda or cuda:N"),
        ("--steps 2 --warm-up 2", "must be shorter"),
        ("--epochs 1e300", "at most a billion"),
        (&format!("--model {}", broken.display()), "model.norm.weight has NaN"),
        (&format!("--model {}", small.display()), "the model has only 300 embeddings"),
    ] {
        assert_error(run(command(&output, flags)), cause);
    }
    assert_error(
        run(command_on(&small, &output, "")),
        "name the files to read instead of the folder",
    );
    assert_error(
        run(command_on(&fixture("chats.jsonl"), &output, "")),
        "line 9: the chat template does not print",
    );
    let mut with_word = command_on(Path::new("train"), &output, "--steps 1");
    with_word.arg(fixture("chats.jsonl")).current_dir(folder.path());
    assert_error(run(with_word), "there is no subcommand `train`");
    Ok(())
}

#[test]
fn data_may_have_the_name_train() -> Result<()> {
    let folder = tempfile::tempdir()?;
    write_sums(&folder.path().join("train"))?;
    let mut command = command_on(Path::new("train"), Path::new("run"), "--show-batches");
    command.current_dir(folder.path());
    run(command).map(drop)
}

#[cfg(feature = "mpi")]
#[test]
fn a_job_that_loses_one_of_its_ranks_ends_and_resumes_on_another_number_of_ranks() -> Result<()> {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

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
    assert_eq!(
        run(job(3, &format!("{flags} --resume"))).unwrap().matches("sample after training").count(),
        1
    );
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
