//! The command without a subcommand: a run, or a look at its batches.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use candle_finetune::trainer::{INTERRUPTED, Run, Trainer, keep_checkpoint_for};
use candle_fused::distributed::Group;
use candle_fused::pretrained::{Checkpoint, Checkpoints};

use crate::args::Args;
use crate::examples::Examples;
use crate::job::Job;
use crate::kinds::{self, Action, Kind};
use crate::setup::Setup;
use crate::{plan, resuming, settings_file, showing, text};

pub fn run(args: &Args, group: &Group) -> Result<ExitCode> {
    if args.show_batches {
        let resumed = if args.resume { Checkpoints::new(&args.output).latest()? } else { None };
        let setup = &setup_of(args, group, resumed.as_ref())?;
        return kinds::dispatch(setup, ShowBatches { args, setup });
    }
    let run = Run::open(&args.output, group)?;
    ensure!(
        args.resume || run.checkpoint().is_none(),
        "{} has a checkpoint already; pass --resume, or another --output",
        args.output.display()
    );
    let setup = &setup_of(args, group, run.checkpoint())?;
    kinds::dispatch(setup, Train { args, setup, run })
}

fn setup_of(args: &Args, group: &Group, resumed: Option<&Checkpoint>) -> Result<Setup> {
    ensure!(
        !args.resume || resumed.is_some(),
        "{} has no checkpoint to resume; check --output, or leave --resume out",
        args.output.display()
    );
    Setup::for_training(args, group, resumed)
}

struct Train<'a> {
    args: &'a Args,
    setup: &'a Setup,
    run: Run,
}

impl Action for Train<'_> {
    type Output = ExitCode;

    fn run<K: Kind>(self) -> Result<ExitCode> {
        let Self { args, setup, mut run } = self;
        let (job, lesson) = Job::new::<K>(args, setup)?;
        resuming::require_same(&mut run, &job, lesson.training.findings().0)?;
        run.say(&showing::introduction(&job, &lesson)?);

        let planned =
            plan::choose(&job).map_err(|error| candle_core::Error::msg(format!("{error:#}")));
        let (passes, about_memory) = setup.group.agree(planned)?;
        run.say(&about_memory);

        let new_adapters =
            job.adapters.as_ref().and_then(|own| own.config(job.shape.linear_layers));
        let model = kinds::load_model(&lesson, setup, new_adapters)?;
        let mut task = K::task(&lesson, &model, setup, passes)?;
        // After the load, whose buffers go back to the system. A steady step then touches no fresh page.
        candle_fused::keep_freed_memory();
        let mut settings = job.settings.clone();
        settings["tokens"] = model.new_tokens.clone().into();
        let trainer =
            Trainer::new(&run, job.recipe.clone(), model.trained(&job.profile), settings)?;
        run.say(&showing::about_model(
            &job,
            trainer.parameter_count(),
            &lesson.kind.decode(&model.new_tokens)?,
        ));
        // The training is worth more than these files.
        let write_files = || {
            if let Some(Err(error)) = (setup.group.rank() == 0).then(|| leave_notes(&job)) {
                run.say(&text::as_text(&format!("{error:#}")));
            }
        };
        let show_sample = |when: &str| -> Result<()> {
            K::sample(&lesson, &model.network)?
                .iter()
                .for_each(|sample| run.say(&format!("sample {when} training:\n{sample}")));
            Ok(())
        };

        show_sample("before")?;
        if trainer.fit_after(write_files, &mut task)?.is_interrupted {
            run.say("to continue, run the same command with --resume");
            return Ok(INTERRUPTED.into());
        }
        show_sample("after")?;
        let commands = if job.profile.is_decoder { "chat, eval" } else { "eval" };
        run.say(&format!(
            "the result is in {}; use that folder with candle-finetune {commands} or export",
            args.output.display()
        ));
        Ok(ExitCode::SUCCESS)
    }
}

/// Writes the run's settings, and marks the checkpoint that it has begun from.
fn leave_notes(job: &Job) -> Result<()> {
    let written = settings_file::write(job);
    if let Some(checkpoint) = job.setup.source.checkpoint().filter(|_| !job.args.resume) {
        keep_checkpoint_for(checkpoint, &job.args.output).with_context(|| {
            format!("this run needs {}, and cannot mark it to be kept", checkpoint.display())
        })?;
    }
    written
}

struct ShowBatches<'a> {
    args: &'a Args,
    setup: &'a Setup,
}

impl Action for ShowBatches<'_> {
    type Output = ExitCode;

    fn run<K: Kind>(self) -> Result<ExitCode> {
        let (job, lesson) = Job::new::<K>(self.args, self.setup)?;
        if self.setup.group.rank() == 0 {
            showing::print_batches(&job, &lesson)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
