//! Saves checkpoints, and knows which must stay: the last, the best, and any that the user has put there.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::DType;
use candle_fused::pretrained::Checkpoints;
use serde_json::{Value, json};

use super::room::Room;
use super::{Learner, OPTIMIZER_FILE, Recipe, Run, Task, agree, as_candle_error};

/// A checkpoint that has a file of this name is never removed.
const KEEP_FILE: &str = "keep";

/// Has another run's checkpoint stay when that run goes on, since the run in `user` needs it.
pub fn keep_checkpoint_for(checkpoint: &Path, user: &Path) -> std::io::Result<()> {
    let mut file = File::options().append(true).create(true).open(checkpoint.join(KEEP_FILE))?;
    writeln!(file, "{} has begun from this checkpoint", std::path::absolute(user)?.display())
}

/// The checkpoint with the lowest held-out loss.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Best {
    /// The step after which it was saved.
    pub step: usize,
    /// Its held-out loss.
    pub loss: f64,
    /// Its folder.
    pub path: PathBuf,
}

pub(super) struct Keeper<'a> {
    run: &'a Run,
    settings: Value,
    pub best: Option<Best>,
    /// The steps of the checkpoints that this run may remove.
    own: Vec<usize>,
    /// How many checkpoints of its own the folder holds at most, while one is written.
    peak: usize,
    /// Only the first rank has it.
    room: Option<Room>,
}

impl<'a> Keeper<'a> {
    /// On every rank. Whatever would make a save fail is an error now, before the training.
    pub fn new(
        run: &'a Run,
        settings: Value,
        learner: &Learner,
        task: &impl Task,
        evaluates: bool,
    ) -> Result<Self> {
        let (checkpoints, done) = (Checkpoints::new(&run.folder), run.steps_done());
        let mut own = checkpoints.steps();
        let best = run.checkpoint().and_then(|checkpoint| {
            let saved = &checkpoint.settings["best"];
            let step =
                usize::try_from(saved["step"].as_u64()?).ok().filter(|step| own.contains(step))?;
            Some(Best { step, loss: saved["loss"].as_f64()?, path: checkpoints.path_of(step) })
        });
        own.retain(|&step| match step == done {
            true => !run.keeps_checkpoint,
            false => best.as_ref().is_some_and(|best| best.step == step) || is_left_over(run, step),
        });
        let peak = (own.len() + saves_after(done, &learner.recipe, evaluates))
            .min(2 + usize::from(evaluates));
        let mut keeper = Self { run, settings, best, own, peak, room: None };

        let prepare = || -> Result<()> {
            checkpoints.require_vacant(done + 1..=learner.recipe.steps)?;
            let model_bytes = checkpoints.rehearse(|folder| write_model(learner, task, folder))?;
            keeper.room =
                Some(Room::new(&run.folder, [model_bytes + (1 << 16), optimizer_bytes(learner)]));
            keeper.hold_room()
        };
        agree(&run.group, (run.group.rank() == 0).then(prepare).transpose())?;
        Ok(keeper)
    }

    /// Counts the checkpoint that the run has gone on from, for settings that name no best.
    pub fn start_from(&mut self, held_out_loss: Option<f64>) {
        let known = self.run.checkpoint().zip(held_out_loss);
        self.best = known.map(|(checkpoint, loss)| Best {
            step: checkpoint.step,
            loss,
            path: checkpoint.path.clone(),
        });
    }

    pub fn would_be_best(&self, held_out_loss: Option<f64>) -> bool {
        held_out_loss.is_some_and(|loss| self.best.as_ref().is_none_or(|best| loss < best.loss))
    }

    /// On every rank. After an error the earlier checkpoints are as they were.
    pub fn save(
        &mut self,
        step: usize,
        held_out_loss: Option<f64>,
        learner: &Learner,
        task: &impl Task,
    ) -> Result<PathBuf> {
        let checkpoints = Checkpoints::new(&self.run.folder);
        let path = checkpoints.path_of(step);
        let best = match held_out_loss.filter(|_| self.would_be_best(held_out_loss)) {
            Some(loss) => Some(Best { step, loss, path: path.clone() }),
            None => self.best.clone(),
        };
        self.settings["best"] =
            json!(best.as_ref().map(|best| json!({ "step": best.step, "loss": best.loss })));
        let is_replaced = |step: &usize| {
            self.own.contains(step)
                && !checkpoints.path_of(*step).join(KEEP_FILE).exists()
                && best.as_ref().is_none_or(|best| best.step != *step)
        };
        let (replaced, kept): (Vec<_>, Vec<_>) =
            checkpoints.steps().into_iter().partition(is_replaced);
        self.settings["replaces"] = json!(replaced);
        let checkpoints = checkpoints.replacing(replaced);
        self.room.iter_mut().for_each(Room::release_one);

        // The other ranks send their parts of the optimizer's state, once the first has come that far.
        let (group, mut has_met) = (&self.run.group, false);
        let mut write = |folder: &Path| {
            has_met = true;
            group.on_first(|| write_model(learner, task, folder))?;
            learner.optimizer.save(&learner.vars, folder.join(OPTIMIZER_FILE))
        };
        let saved = match group.rank() {
            0 => checkpoints.save(step, &learner.vars, &self.settings, &mut write).map(drop),
            _ => write(Path::new("")),
        };
        let saved = group.agree(if has_met { saved } else { group.on_first(|| saved) });
        if saved.is_ok() {
            self.best = best;
            self.own.retain(|own| kept.contains(own));
            self.own.push(step);
        }
        if step < learner.recipe.steps {
            // If the disk has filled up, the next save will say so.
            drop(self.hold_room());
        }
        Ok(saved.map(|()| path)?)
    }

    fn hold_room(&mut self) -> Result<()> {
        let lacking = self.peak.saturating_sub(self.own.len()).max(1);
        self.room.iter_mut().try_for_each(|room| room.hold(lacking))
    }
}

/// Whether a kill came between the last save and the removal of this checkpoint. A copy that the user has put
/// back is younger than that save.
fn is_left_over(run: &Run, step: usize) -> bool {
    // Copies on macOS, and some on Windows, keep the original's time of birth, so there the checkpoint stays.
    let Some(latest) = run.checkpoint().filter(|_| cfg!(target_os = "linux")) else { return false };
    let was_replaced =
        latest.settings["replaces"].as_array().is_some_and(|steps| steps.contains(&step.into()));
    let paths = [&Checkpoints::new(&run.folder).path_of(step), &latest.path];
    let [own, last] = paths.map(|path| path.metadata().and_then(|folder| folder.created()).ok());
    was_replaced && own.zip(last).is_some_and(|(own, last)| own <= last)
}

fn write_model(learner: &Learner, task: &impl Task, folder: &Path) -> candle_core::Result<()> {
    learner.trained.save(folder)?;
    task.save(folder).map_err(|error| as_candle_error(&error))
}

/// A bound on how many steps after `done` are saved.
fn saves_after(done: usize, recipe: &Recipe, evaluates: bool) -> usize {
    let before_last = |period: usize| (recipe.steps - 1) / period - done / period;
    let evaluations = if evaluates { before_last(recipe.steps_per_evaluation()) } else { 0 };
    1 + before_last(recipe.save_every) + evaluations
}

/// A bound on the size of the optimizer's file, by docs/formats.md.
fn optimizer_bytes(learner: &Learner) -> u64 {
    let bytes_of = |var: &candle_core::Var| {
        let count = var.elem_count() as u64;
        let moments = match var.dtype() {
            DType::F64 => 16 * count,
            _ if learner.recipe.eight_bit_moments && count >= 4096 => 2 * count + count / 16,
            _ => 8 * count,
        };
        let remainders = if var.dtype().size_in_bytes() == 2 { 2 * count } else { 0 };
        moments + remainders + 2048
    };
    learner.vars.all_vars().iter().map(bytes_of).sum::<u64>() + (1 << 16)
}
