//! `candle-finetune`: from a file of text or chats to a tuned model. docs/finetune.md is its manual.

mod args;
mod chat;
mod device;
mod export;
mod job;
mod memory;
mod model;
mod plan;
mod resuming;
mod showing;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use args::Args;
use candle_finetune::tasks::LanguageModelling;
use candle_finetune::trainer::{INTERRUPTED, Run, Trainer};
use candle_fused::distributed::Group;
use candle_fused::pretrained::Checkpoints;
use clap::Parser;
use export::Export;
use job::Job;
use model::Model;
use plan::Plan;

fn main() -> ExitCode {
    // A file past `ulimit -f` is then an error like a full disk, and not the end of the process.
    #[cfg(unix)]
    // SAFETY: ignoring a signal runs no code.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN)
    };
    let explain = |error: anyhow::Error| {
        let message = format!("{:#}", resuming::in_terms_of_flags(error));
        drop(writeln!(std::io::stderr(), "error: {}", showing::as_text(&message)));
        ExitCode::FAILURE
    };
    if let Some(export) = subcommand::<Export>("export") {
        return export.run().map_or_else(explain, |()| ExitCode::SUCCESS);
    }
    if let Some(chat) = subcommand::<chat::Chat>("chat") {
        return chat.run().map_or_else(explain, |()| ExitCode::SUCCESS);
    }
    let args = Args::parse();
    let command = if args.show_batches { show_batches } else { train };
    // The error is told while the group lives, since its end waits for the other ranks.
    Group::world().map_or_else(
        |error| explain(error.into()),
        |group| command(&args, &group).unwrap_or_else(explain),
    )
}

/// With a `--model`, the first word is the name of a file to train on.
fn subcommand<T: Parser>(name: &str) -> Option<T> {
    let words = Vec::from_iter(std::env::args_os().skip(1));
    let is_model_flag = |word: &std::ffi::OsString| {
        word == "--model" || word.as_encoded_bytes().starts_with(b"--model=")
    };
    (words.first()? == name && !words.iter().any(is_model_flag)).then(|| T::parse_from(words))
}

fn train(args: &Args, group: &Group) -> Result<ExitCode> {
    let (mut run, output) = (Run::open(&args.output, group)?, args.output.display());
    let resumed = run.checkpoint().cloned();
    let resumed = resumed.as_ref();
    ensure!(
        args.resume || resumed.is_none(),
        "{output} has a checkpoint already; pass --resume, or another --output"
    );
    let job = Job::new(args, group, resumed)?;
    resuming::require_same(&mut run, &job)?;
    run.say(&showing::introduction(&job)?);

    let planned = Plan::choose(&job).map_err(|error| candle_core::Error::msg(format!("{error:#}")));
    let (plan, about_memory) = group.agree(planned)?;
    run.say(&about_memory);

    let model = Model::load(&job, resumed)?;
    // After the load, whose buffers go back to the system. A steady step then touches no fresh page.
    candle_fused::keep_freed_memory();
    let mut settings = job.settings();
    settings["tokens"] = model.new_tokens.clone().into();
    let trainer = Trainer::new(&run, job.recipe.clone(), model.trained(), settings)?;
    run.say(&model.summary(&job, trainer.parameter_count())?);
    run.say(&format!("before: {}", model.sample(&job)?));
    let outcome = trainer.fit(&mut LanguageModelling {
        model: &model.network,
        encoder: &job.encoder,
        batches: job.batches(),
        held_out: &job.held_out,
        tokens_per_pass: plan.tokens_per_pass,
        checkpoint_layers: plan.checkpoints_layers,
    })?;
    if outcome.is_interrupted {
        run.say("to go on, run the same command with --resume");
        return Ok(INTERRUPTED.into());
    }
    run.say(&format!("after: {}", model.sample(&job)?));
    Ok(ExitCode::SUCCESS)
}

fn show_batches(args: &Args, group: &Group) -> Result<ExitCode> {
    let resumed = if args.resume { Checkpoints::new(&args.output).latest()? } else { None };
    let job = Job::new(args, group, resumed.as_ref())?;
    if group.rank() == 0 {
        showing::print_batches(&job)?;
    }
    Ok(ExitCode::SUCCESS)
}
