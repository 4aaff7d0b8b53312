//! `candle-finetune`: from a file of text or chats to a tuned model. docs/finetune.md is its manual.

mod args;
mod chart;
mod job;
mod report;
mod trainee;

use std::io::Write;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use args::Args;
use candle_finetune::data::Example;
use candle_fused::distributed::Group;
use candle_fused::pretrained::Checkpoints;
use clap::Parser;
use job::Job;
use report::Report;
use serde_json::json;
use trainee::Trainee;

/// What a shell gives a program that Ctrl-C has ended.
const INTERRUPTED: u8 = 130;

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

fn main() -> ExitCode {
    let args = Args::parse();
    let explain = |error: anyhow::Error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    };
    // The error is told while the group lives, since its end waits for the other ranks.
    Group::world().map_or_else(
        |error| explain(error.into()),
        |group| run(&args, &group).unwrap_or_else(explain),
    )
}

fn run(args: &Args, group: &Group) -> Result<ExitCode> {
    let checkpoints = Checkpoints::new(&args.output);
    let (latest, output) = (checkpoints.latest()?, args.output.display());
    ensure!(
        args.resume || latest.is_none() || args.show_batches,
        "{output} has a checkpoint already; pass --resume, or another --output"
    );
    ensure!(!args.resume || latest.is_some(), "{output} has no checkpoint to resume");
    let latest = latest.filter(|_| args.resume);
    let job = Job::new(args, group, latest.as_ref())?;
    if args.show_batches {
        return if group.rank() == 0 { show_batches(&job) } else { Ok(ExitCode::SUCCESS) };
    }
    let done = latest.as_ref().map_or(0, |latest| latest.step);
    ensure!(
        done < job.steps,
        "the checkpoint is at step {done} already; pass a larger --steps or --epochs"
    );
    let mut report = Report::new((group.rank() == 0).then_some(&args.output), done, job.steps)?;
    report.say(&job.summary());
    let mut trainee = Trainee::load(&job, latest.as_ref())?;
    report.say(&trainee.summary());
    report.say(&format!("before: {}", trainee.sample()?));
    if done == 0 {
        report.held_out(0, trainee.held_out_loss()?)?;
    }

    ctrlc::set_handler(|| {
        if IS_INTERRUPTED.swap(true, Ordering::Relaxed) {
            std::process::exit(INTERRUPTED.into());
        }
        eprintln!("saving after this step; interrupt again to stop at once");
    })?;
    let mut batches = job.batches();
    let evaluate_every = args.evaluate_every.map_or((job.steps / 5).clamp(1, 500), Into::into);
    for step in done + 1..=job.steps {
        report.step(step, &trainee.step(step, job.examples(&mut batches, step))?)?;
        let is_last = step == job.steps;
        if is_last || step % evaluate_every == 0 {
            report.held_out(step, trainee.held_out_loss()?)?;
        }
        let stops_early =
            group.sum([IS_INTERRUPTED.load(Ordering::Relaxed).into()])? != [0.0] && !is_last;
        if is_last || stops_early || step % args.save_every == 0 {
            report.say(&format!("saved {}", trainee.save(&checkpoints, step)?.display()));
            report.draw()?;
        }
        if stops_early {
            report.say("to go on, run the same command with --resume");
            return Ok(INTERRUPTED.into());
        }
    }
    report.say(&format!("after: {}", trainee.sample()?));
    Ok(ExitCode::SUCCESS)
}

fn show_batches(job: &Job) -> Result<ExitCode> {
    let mut batches = job.batches();
    for step in 1..=job.steps {
        let examples = job.examples(&mut batches, step).concat();
        let ids: Vec<_> = examples.iter().copied().map(Example::tokens).collect();
        let labels: Vec<_> = examples.iter().copied().map(Example::labels).collect();
        // A reader such as `head` may have seen enough.
        if writeln!(
            std::io::stdout(),
            "{}",
            json!({ "step": step, "input_ids": ids, "labels": labels })
        )
        .is_err()
        {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}
