//! The training loop, for any model. The README has an example, and docs/finetune.md of candle-fused says what
//! a run writes to its folder.

mod chart;
mod evaluation;
mod interrupt;
mod keeper;
mod learner;
mod lock;
mod metrics;
mod passes;
mod progress;
mod recipe;
mod room;
mod run;
mod task;
mod trained;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use candle_fused::distributed::Group;
pub use evaluation::{Evaluation, evaluate};
use interrupt::Listener;
use keeper::Keeper;
pub use keeper::{Best, keep_checkpoint_for};
use learner::{Diverged, Learner};
use progress::Progress;
pub use recipe::{Decay, Recipe};
pub use run::{OtherSetting, Run};
use serde_json::{Value, json};
pub use task::{Loss, Scores, Task};
pub use trained::Trained;

/// The exit status that a shell gives a program which Ctrl-C has ended.
pub const INTERRUPTED: u8 = 130;
const OPTIMIZER_FILE: &str = "optimizer.safetensors";

/// Trains a model on a [`Task`], in one process or in each of a job's.
///
/// It goes on from the run's checkpoint if there is one, with the same bits as if it had not stopped. On Ctrl-C
/// it saves and returns, unless the program has its own handler for that. It keeps the last checkpoint, and the one with the lowest held-out loss.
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
            "the checkpoint is at step {done} already, expected more steps than that in the recipe"
        );
        ensure!(settings.is_object(), "the settings are {settings}, expected a JSON object");
        let mut own = recipe.settings();
        own["base"] = match trained {
            Trained::Lora(_, base) | Trained::LoraWithBase(_, base) => json!(base.fingerprint()?),
            _ => Value::Null,
        };
        let own = own.as_object().cloned().unwrap_or_default();
        let mut own_keys = own.keys().map(String::as_str).chain(run::OWN_KEYS);
        if let Some(key) = own_keys.find(|key| settings.get(key).is_some()) {
            bail!("the settings have {key:?}, which is the trainer's own key");
        }
        own.iter().for_each(|(key, value)| settings[key] = value.clone());
        run.require_all_same(&settings)?;
        settings["version"] = json!(run::VERSION);
        run.group.require_same("the recipe", (recipe.steps, recipe.settings().to_string()))?;
        ensure!(
            !run.is_taken.replace(true),
            "this Run has had a Trainer already; drop it and call Run::open again"
        );
        Ok(Self { run, learner: Learner::new(run, recipe, trained)?, settings })
    }

    /// How many values it trains.
    pub fn parameter_count(&self) -> usize {
        self.learner.vars.all_vars().iter().map(|var| var.elem_count()).sum()
    }

    /// On every rank: takes the steps that are left, and prints its progress. An error leaves the earlier
    /// checkpoints whole. In a single process, the steps before an error of the task are saved too.
    pub fn fit(self, task: &mut impl Task) -> Result<Outcome> {
        self.fit_after(|| {}, task)
    }

    /// The same, with a call of `start` once the run has passed its checks. Write your own files to the run's
    /// folder there, and a run that is refused will leave it as it was.
    pub fn fit_after(self, start: impl FnOnce(), task: &mut impl Task) -> Result<Outcome> {
        let Self { run, mut learner, settings } = self;
        let evaluates = task.held_out()?.iter().any(|batch| !batch.is_empty());
        ensure!(
            evaluates || learner.recipe.patience.is_none(),
            "early stopping needs a validation set, but nothing is held out; hold out some examples, or set no patience"
        );
        let mut keeper = Keeper::new(run, settings, &learner, task, evaluates)?;
        let done = run.steps_done();
        ensure!(
            !keeper
                .best
                .as_ref()
                .is_some_and(|best| learner.recipe.has_lost_patience(done, best.step)),
            "the run has stopped early at step {done}; to continue, raise the patience or leave it out"
        );
        let mut progress = Progress::new(run, learner.recipe.steps)?;
        start();
        let (mut step, mut last_saved) = (done, done);
        if step == 0 {
            held_out_loss(0, &learner, task, &mut progress)?;
        } else if keeper.best.is_none() {
            keeper.start_from(learner.evaluate(step, task)?.map(|found| found.loss));
        }

        let listener = Listener::new();
        loop {
            step += 1;
            let loss = match advance(step, &mut learner, task, &mut progress) {
                Ok(held_out_loss) => held_out_loss,
                Err(error) => {
                    // Several ranks would not all have the error at the same point.
                    let done = learner.optimizer.steps();
                    if done > last_saved && run.group.size() == 1 && !error.is::<Diverged>() {
                        learner.optimizer.clear_accumulated();
                        let saved = keeper.save(done, None, &learner, task);
                        saved
                            .iter()
                            .for_each(|path| progress.say(&format!("saved {}", path.display())));
                    }
                    return Err(error);
                }
            };
            let is_stale = |best: &Best| learner.recipe.has_lost_patience(step, best.step);
            let gives_up = step < learner.recipe.steps
                && loss.is_some()
                && !keeper.would_be_best(loss)
                && keeper.best.as_ref().is_some_and(is_stale);
            if gives_up {
                progress.say("stopping early, since the validation loss has stopped improving");
            }
            let is_last = step == learner.recipe.steps || gives_up;
            let is_interrupted =
                run.group.sum([listener.is_interrupted().into()])? != [0.0] && !is_last;
            let stops = is_last || is_interrupted;
            if !stops
                && !step.is_multiple_of(learner.recipe.save_every)
                && !keeper.would_be_best(loss)
            {
                continue;
            }
            let saved = keeper.save(step, loss, &learner, task);
            progress.draw();
            let path = match saved {
                // The next save may work, and stopping now would lose the steps since the last.
                Err(error) if !stops => {
                    progress.say(&format!(
                        "step {step} was not saved, but training continues: {error:#}"
                    ));
                    continue;
                }
                saved => saved?,
            };
            last_saved = step;
            progress.say(&format!("saved {}", path.display()));
            if stops {
                progress.finish(step, keeper.best.as_ref());
                return Ok(Outcome { step, path, best: keeper.best, is_interrupted });
            }
        }
    }
}

/// Takes a step, and returns the held-out loss if one is due.
fn advance(
    step: usize,
    learner: &mut Learner,
    task: &mut impl Task,
    progress: &mut Progress,
) -> Result<Option<f64>> {
    progress.step(step, learner.step(step, task)?);
    let is_due =
        step == learner.recipe.steps || step.is_multiple_of(learner.recipe.steps_per_evaluation());
    if is_due { held_out_loss(step, learner, task, progress) } else { Ok(None) }
}

fn held_out_loss(
    step: usize,
    learner: &Learner,
    task: &mut impl Task,
    progress: &mut Progress,
) -> Result<Option<f64>> {
    let evaluation = learner.evaluate(step, task)?;
    evaluation.iter().for_each(|evaluation| progress.held_out(step, evaluation));
    progress.draw();
    Ok(evaluation.map(|evaluation| evaluation.loss))
}

/// For the calls of candle-fused that take a closure or an outcome. It keeps the causes in the message.
fn as_candle_error(error: &anyhow::Error) -> candle_core::Error {
    candle_core::Error::msg(format!("{error:#}"))
}

/// [`Group::agree`] for this crate's errors.
fn agree<T>(group: &Group, outcome: Result<T>) -> Result<T> {
    let failure = outcome.as_ref().err().map(as_candle_error);
    let agreed = group.agree(failure.map_or(Ok(()), Err));
    let value = outcome?;
    Ok(agreed.map(|()| value)?)
}
