//! The training loop, for any model. The README has an example, and docs/finetune.md of candle-fused says what
//! a run writes to its folder.

mod chart;
mod interrupt;
mod keeper;
mod learner;
mod lock;
mod metrics;
mod progress;
mod recipe;
mod room;
mod run;
mod task;
mod trained;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use candle_fused::distributed::Group;
use interrupt::Listener;
pub use keeper::Best;
use keeper::Keeper;
use learner::Learner;
use progress::Progress;
pub use recipe::{Decay, Recipe};
pub use run::{OtherSetting, Run};
use serde_json::{Value, json};
pub use task::{Loss, Task};
pub use trained::Trained;

const OPTIMIZER_FILE: &str = "optimizer.safetensors";

/// Trains a model on a [`Task`], in one process or in each of a job's.
///
/// It goes on from the run's checkpoint if there is one, with the same bits as if it had not stopped. On Ctrl-C
/// it saves and returns. It keeps the last checkpoint, and the one with the lowest held-out loss.
pub struct Trainer<'a> {
    run: &'a Run,
    learner: Learner<'a>,
    settings: Value,
}

/// How a run has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The last step that was taken.
    pub step: usize,
    /// The folder of its checkpoint.
    pub path: PathBuf,
    /// `None` if there has been no held-out loss.
    pub best: Option<Best>,
    /// Whether a signal has stopped it before its last step.
    pub is_interrupted: bool,
}

impl<'a> Trainer<'a> {
    /// On every rank, once the model is built. It sets the model to the run's checkpoint, if there is one.
    ///
    /// `settings` is a JSON object of whatever else a resumed run must match, such as the batch size and a hash of
    /// the data. The recipe is checked without it, and so is the base of a LoRA.
    pub fn new(
        run: &'a Run,
        recipe: Recipe,
        trained: Trained<'a>,
        mut settings: Value,
    ) -> Result<Self> {
        recipe.check()?;
        let done = run.steps_done();
        ensure!(
            done < recipe.steps,
            "the checkpoint is at step {done} already, expected more steps than that"
        );
        ensure!(settings.is_object(), "the settings are {settings}, expected a JSON object");
        let mut own = recipe.settings();
        own["base"] = match trained {
            Trained::Lora(_, base) => json!(base.fingerprint()?),
            _ => Value::Null,
        };
        let own = own.as_object().cloned().unwrap_or_default();
        let mut own_keys = own.keys().map(String::as_str).chain(["version", "best"]);
        if let Some(key) = own_keys.find(|key| settings.get(key).is_some()) {
            bail!("the settings have {key:?}, which is the trainer's own key");
        }
        own.iter().for_each(|(key, value)| settings[key] = value.clone());
        run.require_same(&settings)?;
        settings["version"] = json!(run::VERSION);
        run.group.require_same("the recipe", (recipe.steps, recipe.settings().to_string()))?;
        Ok(Self { run, learner: Learner::new(run, recipe, trained)?, settings })
    }

    /// How many values it trains.
    pub fn parameter_count(&self) -> usize {
        self.learner.vars.all_vars().iter().map(|var| var.elem_count()).sum()
    }

    /// On every rank: takes the steps that are left, and prints its progress. An error leaves the earlier
    /// checkpoints whole.
    pub fn fit(self, task: &mut impl Task) -> Result<Outcome> {
        let Self { run, mut learner, settings } = self;
        let (recipe, mut step) = (learner.recipe.clone(), run.steps_done());
        let evaluates = task.held_out()?.iter().any(|batch| !batch.is_empty());
        let mut keeper = Keeper::new(run, settings, &learner, task, evaluates)?;
        let mut progress = Progress::new(run, recipe.steps)?;
        let evaluate =
            |step, learner: &Learner, task: &mut _, progress: &mut Progress| -> Result<_> {
                let loss = learner.held_out_loss(step, task)?;
                loss.into_iter().for_each(|loss| progress.held_out(step, loss));
                progress.draw();
                Ok(loss)
            };
        if step == 0 {
            evaluate(0, &learner, task, &mut progress)?;
        }

        let listener = Listener::new();
        loop {
            step += 1;
            progress.step(step, learner.step(step, task)?);
            let is_last = step == recipe.steps;
            let is_evaluated = is_last || step.is_multiple_of(recipe.steps_per_evaluation());
            let loss =
                if is_evaluated { evaluate(step, &learner, task, &mut progress)? } else { None };
            let is_interrupted =
                run.group.sum([listener.is_interrupted().into()])? != [0.0] && !is_last;
            let stops = is_last || is_interrupted;
            if !stops && !step.is_multiple_of(recipe.save_every) && !keeper.would_be_best(loss) {
                continue;
            }
            let saved = keeper.save(step, loss, &learner, task);
            progress.draw();
            let path = match saved {
                // The next save may work, and stopping now would lose the steps since the last.
                Err(error) if !stops => {
                    progress
                        .say(&format!("step {step} was not saved, and the run goes on: {error:#}"));
                    continue;
                }
                saved => saved?,
            };
            progress.say(&format!("saved {}", path.display()));
            if stops {
                if let Some(Best { step, loss, path }) = &keeper.best {
                    progress.say(&format!(
                        "the best held-out loss, {loss:.4}, was at step {step}: {}",
                        path.display()
                    ));
                }
                return Ok(Outcome { step, path, best: keeper.best, is_interrupted });
            }
        }
    }
}

/// [`Group::agree`] for this crate's errors.
fn agree<T>(group: &Group, outcome: Result<T>) -> Result<T> {
    let failure = outcome.as_ref().err().map(|error| candle_core::Error::msg(format!("{error:#}")));
    let agreed = group.agree(failure.map_or(Ok(()), Err));
    let value = outcome?;
    Ok(agreed.map(|()| value)?)
}
