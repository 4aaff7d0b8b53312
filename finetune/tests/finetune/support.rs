use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use candle_finetune::data::{Dataset, Encoder};
use serde_json::Value;

pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn text_of(name: &str) -> String {
    fs::read_to_string(fixture(name)).unwrap()
}

pub fn json_at(path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

pub fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        match entry.path().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name()))?,
            false => drop(fs::copy(entry.path(), to.join(entry.file_name()))?),
        }
    }
    Ok(())
}

/// The names in a folder, in order.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
pub fn assert_error<T, E: Into<anyhow::Error>>(outcome: Result<T, E>, cause: &str) {
    let message = format!("{:#}", outcome.err().expect("an error").into());
    assert!(message.contains(cause), "{message}");
}

pub fn encoder(template: Option<&str>) -> Encoder {
    Encoder::read(&fixture("model"), template, "2026-01-31").unwrap()
}

/// With one of the templates among the fixtures.
pub fn encoder_named(name: &str) -> Encoder {
    encoder(Some(&text_of(&format!("templates/{name}.jinja"))))
}

pub fn read_with(
    encoder: &Encoder,
    name: &str,
    bytes: impl AsRef<[u8]>,
    max_length: usize,
) -> Result<Dataset> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join(name), bytes)?;
    Dataset::read(&folder.path().join(name), encoder, max_length)
}

/// The text of each example of a record, with the learnt parts in ⟦ and ⟧.
pub fn lessons(encoder: &Encoder, record: &impl ToString) -> Result<Vec<String>> {
    let dataset = read_with(encoder, "data.jsonl", record.to_string(), 5000)?;
    let mut texts = Vec::new();
    for example in dataset.examples() {
        let (pairs, mut text) =
            (Vec::from_iter(example.tokens().into_iter().zip(example.labels())), String::new());
        for stretch in pairs.chunk_by(|a, b| (a.1 >= 0) == (b.1 >= 0)) {
            let own = encoder.decode(&Vec::from_iter(stretch.iter().map(|(token, _)| *token)))?;
            text += &if stretch[0].1 >= 0 { format!("⟦{own}⟧") } else { own };
        }
        texts.push(text);
    }
    Ok(texts)
}

/// What is between the marks of some lessons.
pub fn learnt_in(lessons: &[String]) -> Vec<&str> {
    lessons.iter().flat_map(|text| text.split(['⟦', '⟧']).skip(1).step_by(2)).collect()
}

/// The command, with no arguments yet.
pub fn program() -> Command {
    test_support::process::command(env!("CARGO_BIN_EXE_candle-finetune"))
}

/// The command on the tiny model, unless `flags` name another.
pub fn command_on(data: &Path, output: &Path, flags: &str) -> Command {
    let mut command = program();
    command.arg(data).arg("--output").arg(output).args(flags.split_whitespace());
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

/// The model's template cannot print the tool call of the last chat.
pub fn command(output: &Path, flags: &str) -> Command {
    command_on(&fixture("chats.jsonl"), output, &format!("{flags} --skip-refused"))
}

/// What it prints, or its error.
pub fn run(mut command: Command) -> Result<String> {
    let output = command.output()?;
    let [printed, error] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!error.contains("panicked"), "{error}");
    anyhow::ensure!(output.status.success(), error);
    Ok(printed)
}

pub fn metric(output: &Path, key: &str) -> Vec<f64> {
    let lines = fs::read_to_string(output.join("metrics.jsonl")).unwrap();
    lines
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).unwrap()[key].as_f64())
        .collect()
}
