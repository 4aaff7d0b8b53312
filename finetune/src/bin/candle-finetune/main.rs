//! `candle-finetune`: from a file of records to a tuned model. docs/finetune.md is its manual.

mod adapters;
mod args;
mod chat;
mod device;
mod eval;
mod examples;
mod export;
mod job;
mod kinds;
mod memory;
mod model;
mod plan;
mod profile;
mod resuming;
mod settings_file;
mod setup;
mod showing;
mod start;
mod text;
mod training;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use candle_fused::distributed::Group;
use clap::Parser;

fn main() -> ExitCode {
    // A file past `ulimit -f` is then an error like a full disk, and not the end of the process.
    #[cfg(unix)]
    // SAFETY: ignoring a signal runs no code.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN)
    };
    let words = Vec::from_iter(std::env::args_os());
    let finish = |outcome: Result<()>| outcome.map_or_else(explain, |()| ExitCode::SUCCESS);
    match subcommand(&words) {
        Some("chat") => finish(chat::Chat::parse_from(&words[1..]).run()),
        Some("export") => finish(export::Export::parse_from(&words[1..]).run()),
        Some("eval") => {
            let eval = eval::Eval::parse_from(&words[1..]);
            in_group(|group| eval.run(group))
        }
        Some("train") if !Path::new("train").exists() => explain(anyhow!(
            "there is no subcommand `train`; to train, leave that word out, as in `candle-finetune FILE --model MODEL`"
        )),
        _ => match settings_file::parse(words) {
            Ok(args) => in_group(|group| training::run(&args, group)),
            Err(error) => explain(error),
        },
    }
}

/// The first word, unless it is a file that a `--model` is to train on.
fn subcommand(words: &[OsString]) -> Option<&str> {
    let is_model_flag =
        |word: &OsString| word == "--model" || word.as_encoded_bytes().starts_with(b"--model=");
    let first = words.get(1)?;
    let has_model = words.iter().any(is_model_flag);
    first.to_str().filter(|_| !has_model || !Path::new(first).exists())
}

/// The error is told while the group lives, since its end waits for the other ranks.
fn in_group(command: impl FnOnce(&Group) -> Result<ExitCode>) -> ExitCode {
    Group::world()
        .map_or_else(|error| explain(error.into()), |group| command(&group).unwrap_or_else(explain))
}

fn explain(error: anyhow::Error) -> ExitCode {
    let message = format!("{:#}", resuming::in_terms_of_flags(error));
    drop(writeln!(std::io::stderr(), "error: {}", text::as_text(&message)));
    ExitCode::FAILURE
}
