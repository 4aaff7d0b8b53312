//! `candle-finetune eval`: the loss and the task's metrics of a model on some data. docs/results.md is its manual.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_finetune::trainer::evaluate;
use candle_fused::distributed::Group;
use clap::Parser;
use serde_json::json;

use crate::args::Shared;
use crate::examples::Examples;
use crate::kinds::{self, Action, Kind, Lesson, Passes};
use crate::setup::Setup;
use crate::showing;
use crate::text::as_text;

/// Evaluates a model on some data, and prints the loss and the task's metrics. The records' keys decide the task.
#[derive(Parser)]
#[command(bin_name = "candle-finetune eval")]
pub struct Eval {
    /// The model: a training run's --output folder, a model's or an adapter's folder, a GGUF file, or a name on the
    /// Hugging Face Hub.
    #[arg(value_name = "RUN")]
    model: String,
    /// The files or folders to evaluate on, in the same formats as for training.
    #[arg(required = true)]
    data: Vec<PathBuf>,
    /// Print the metrics as one line of JSON.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    shared: Shared,
}

impl Eval {
    pub fn run(&self, group: &Group) -> Result<ExitCode> {
        let setup = &Setup::for_eval(&self.model, &self.data, &self.shared, group)?;
        kinds::dispatch(setup, Evaluate { flags: self, setup })
    }
}

struct Evaluate<'a> {
    flags: &'a Eval,
    setup: &'a Setup,
}

impl Action for Evaluate<'_> {
    type Output = ExitCode;

    fn run<K: Kind>(self) -> Result<ExitCode> {
        let Self { flags, setup } = self;
        let mut kind = kinds::open_kind::<K>(setup, &flags.shared)?;
        let held_out = kinds::read_data(&mut kind, &setup.files, setup)?;
        setup.group.require_same("the data", held_out.fingerprint())?;
        let speaks = setup.group.rank() == 0;
        if speaks {
            let mut lines = showing::findings(&setup.files, &held_out, kind.shape().max_length);
            lines.push(format!("the task is {}", K::PROFILE.name));
            lines.extend(showing::about_checkpoint(&setup.source));
            drop(writeln!(std::io::stderr(), "{}", as_text(&lines.join("\n"))));
        }

        let lesson = Lesson { kind, training: K::Data::default(), held_out };
        let model = kinds::load_model(&lesson, setup, None)?;
        let tokens_per_pass = flags.shared.tokens_per_pass.map_or(2048, NonZeroUsize::get);
        let mut task =
            K::task(&lesson, &model, setup, Passes { tokens_per_pass, checkpoints_layers: false })?;
        let precision = setup.precision(lesson.kind.shape()).of_matmuls();
        let evaluation = evaluate(&mut task, precision, &setup.group)?
            .context("there is nothing to evaluate")?;

        let mut figures = vec![("loss", evaluation.loss)];
        match &evaluation.scores.figures[..] {
            [] => figures.push(("perplexity", evaluation.loss.exp())),
            own => figures.extend(own),
        }
        let text = if flags.json {
            let mut json = json!({ "task": K::PROFILE.name, "examples": lesson.held_out.count() });
            figures.into_iter().for_each(|(name, figure)| json[name] = figure.into());
            json.to_string()
        } else {
            let lines = figures.iter().map(|(name, figure)| format!("{name:12}{figure:.4}"));
            Vec::from_iter(lines.chain(evaluation.scores.details)).join("\n")
        };
        if speaks {
            writeln!(std::io::stdout(), "{text}").context("cannot print the metrics")?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
