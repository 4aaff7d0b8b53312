//! A run's flags as `settings.json`, which another run takes with `--settings`. docs/formats.md describes it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_finetune::quoted;
use candle_fused::pretrained::read_json;
use clap::parser::ValueSource;
use clap::{Arg, CommandFactory, Parser};
use serde_json::{Value, json};

use crate::args::Args;
use crate::job::Job;

const FILE: &str = "settings.json";
/// Its value is the format's version, and it tells a run's file from one of the user's.
const VERSION_KEY: &str = "candle-finetune-settings";
const VERSION: u64 = 1;

/// The flags of the command line, and for the rest those of its `--settings`.
pub fn parse(words: Vec<OsString>) -> Result<Args> {
    let mut command = Args::command();
    command.build();
    let given = Args::command().ignore_errors(true).try_get_matches_from(&words).ok();
    let path = given.as_ref().and_then(|given| given.get_one::<PathBuf>("settings"));
    let (Some(given), Some(path)) = (&given, path) else { return Ok(Args::parse_from(words)) };
    let is_given =
        |arg: &Arg| given.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let conflict = |a: &Arg, b: &Arg| command.get_arg_conflicts_with(a).contains(&b);

    let (mut flags, mut data) = (Vec::new(), Vec::new());
    for (key, value) in entries_of(path)? {
        let key = key.replace('_', "-");
        let is_named = |arg: &&Arg| arg.get_long().unwrap_or(arg.get_id().as_str()) == key;
        let arg = command
            .get_arguments()
            .filter(is_named)
            .find(|_| !["help", "version", "settings"].contains(&&*key));
        let arg = arg.with_context(|| {
            format!("{} has {}, which is not the name of a flag", path.display(), quoted(&key))
        })?;
        let overrides = |other: &Arg| other == arg || conflict(arg, other) || conflict(other, arg);
        if command.get_arguments().filter(|other| overrides(other)).any(is_given) {
            continue;
        }
        for item in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
            let text = item.as_str().map_or_else(|| item.to_string(), str::to_owned);
            match item {
                Value::Null | Value::Bool(false) => {}
                Value::Bool(true) => flags.push(format!("--{key}").into()),
                _ if arg.is_positional() => data.push(text.into()),
                _ => flags.push(format!("--{key}={text}").into()),
            }
        }
    }
    Args::try_parse_from([&words[..1], &flags, &data, &words[1..]].concat()).map_err(|error| {
        let message = error.to_string();
        let cause = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        anyhow::anyhow!("with the flags of {}: {cause}", path.display())
    })
}

fn entries_of(path: &Path) -> Result<serde_json::Map<String, Value>> {
    let path = &if path.is_dir() { path.join(FILE) } else { path.to_owned() };
    let Value::Object(mut entries) = read_json(path)? else {
        bail!("{} is not a JSON object, expected a run's {FILE}", path.display())
    };
    let version = entries.remove(VERSION_KEY).unwrap_or(VERSION.into());
    ensure!(version == VERSION, "{} has version {version}, expected {VERSION}", path.display());
    Ok(entries)
}

/// Paths are written in full, so that the file works from any folder. A default that the run has used is null, so
/// that another task, or `--lora`, gets its own.
pub fn write(job: &Job) -> Result<()> {
    let (args, path) = (job.args, job.args.output.join(FILE));
    ensure!(
        !path.exists() || read_json(&path).is_ok_and(|earlier| earlier[VERSION_KEY] == VERSION),
        "{} was not written by a run, so it is left as it is, and this run's settings are not saved",
        path.display()
    );
    let in_full =
        |path: &Path| std::path::absolute(path).unwrap_or(path.to_owned()).display().to_string();
    let all_in_full = |paths: &[PathBuf]| Value::from_iter(paths.iter().map(|path| in_full(path)));
    let mut settings = serde_json::to_value(args)?;
    settings[VERSION_KEY] = VERSION.into();
    settings["data"] = all_in_full(&args.data);
    settings["held-out-file"] = all_in_full(&args.held_out_file);
    settings["chat-template"] = json!(args.shared.chat_template.as_deref().map(in_full));
    let source = &job.setup.source;
    // A run's folder stands for another checkpoint once that run has gone on.
    let adapter = source.adapter.as_deref().filter(|_| Path::new(&args.model).exists());
    settings["model"] = match (adapter, &source.adapter) {
        (Some(folder), _) => in_full(folder),
        (None, Some(_)) => args.model.clone(),
        (None, None) => source.base_name.clone(),
    }
    .into();

    let write = || -> std::io::Result<()> {
        let partial = path.with_file_name(format!(".{FILE}.partial"));
        std::fs::write(&partial, format!("{settings:#}\n"))
            .and_then(|()| std::fs::rename(&partial, &path))
            .inspect_err(|_| drop(std::fs::remove_file(&partial)))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
