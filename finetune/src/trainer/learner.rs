//! The variables and their optimizer: one step, and one evaluation.

use std::fmt;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use candle_fused::distributed::Group;
use candle_fused::{AdamW, Optimizer, ParamsAdamW, RngState, VarMap};
use candle_fused::{evaluating, gather_checks, no_grad, training, with_precision};

use super::progress::Step;
use super::{Loss, OPTIMIZER_FILE, OtherSetting, Recipe, Run, Task, Trained, as_candle_error};

pub(super) struct Learner<'a> {
    pub recipe: Recipe,
    pub trained: Trained<'a>,
    pub vars: VarMap,
    pub optimizer: AdamW,
    group: Group,
}

impl<'a> Learner<'a> {
    pub fn new(run: &Run, recipe: Recipe, trained: Trained<'a>) -> Result<Self> {
        let (group, vars) = (run.group.clone(), trained.variables()?);
        trained.base().map(|weights| weights.require_same(&group)).transpose()?;
        let resumed = run.checkpoint().map(|checkpoint| &checkpoint.path);
        // Before `across`, so that every rank goes on from the weights of rank 0.
        if let Some(path) = resumed {
            trained
                .resume_from(path)
                .with_context(|| format!("cannot resume from {}", path.display()))?;
        }
        let params = ParamsAdamW {
            lr: recipe.learning_rate,
            weight_decay: recipe.weight_decay,
            ..Default::default()
        };
        let mut optimizer =
            AdamW::new(vars.all_vars(), params.clone())?.with_max_norm(recipe.max_norm)?;
        let norms_and_biases = vars.all_vars().into_iter().filter(|var| var.rank() < 2).collect();
        optimizer.add_group(norms_and_biases, ParamsAdamW { weight_decay: 0.0, ..params })?;
        optimizer = optimizer.across(&group, &vars)?.with_split_state();
        if recipe.eight_bit_moments {
            optimizer = optimizer.with_8_bit_moments();
        }
        if let Some(path) = resumed {
            optimizer.load(&vars, path.join(OPTIMIZER_FILE))?;
            // Settings of version 1 lack the warm-up.
            if !recipe.has_warm_up_of(optimizer.schedule()) {
                let saved = optimizer.schedule().warm_up_steps().into();
                bail!(OtherSetting {
                    key: "warm-up".to_owned(),
                    saved,
                    given: recipe.warm_up.into()
                });
            }
        }
        // After the load, since a resumed run may have more steps.
        let optimizer = optimizer.with_schedule(recipe.schedule())?;
        Ok(Self { recipe, trained, vars, optimizer, group })
    }

    /// Takes the step of this number, which counts from 1.
    pub fn step(&mut self, step: usize, task: &mut impl Task) -> Result<Step> {
        let (started, learning_rate) = (Instant::now(), self.optimizer.scheduled_learning_rate());
        let mut passes = Vec::new();
        for number in (step - 1) * self.recipe.accumulate..step * self.recipe.accumulate {
            let batch = task.batch(number)?;
            passes.extend(self.passes(task, batch));
        }
        // Dropout then depends on the step alone, and a checkpoint need not hold the stream.
        self.group.manual_seed(self.recipe.seed);
        candle_fused::set_rng_state(RngState {
            draws: (step as u64) << 32,
            ..candle_fused::rng_state()
        });
        let mut totals = Totals::default();
        for examples in &passes {
            let loss = gather_checks(|| {
                let loss =
                    training(|| with_precision(self.recipe.precision, || task.loss(examples)));
                let loss = loss.map_err(|error| as_candle_error(&error))?;
                match (passes.len(), self.group.size()) {
                    (1, 1) if loss.count > 0 => self.optimizer.backward_step(&loss.mean)?,
                    _ => self.optimizer.accumulate(&loss.mean, loss.count)?,
                }
                Ok(loss)
            })?;
            totals.add(&loss)?;
        }
        self.optimizer.step_accumulated()?;
        let (loss, tokens) = totals.over(&self.group)?;
        let loss =
            loss.with_context(|| format!("the batches of step {step} have nothing to learn"))?;
        let gradient_norm = self.optimizer.gradient_norm().unwrap_or_default();
        require_finite(loss + gradient_norm, step - 1)?;
        Ok(Step {
            loss,
            learning_rate,
            gradient_norm,
            tokens,
            seconds: started.elapsed().as_secs_f64(),
        })
    }

    /// `None` if nothing is held out.
    pub fn held_out_loss(&self, steps_done: usize, task: &mut impl Task) -> Result<Option<f64>> {
        let mut totals = Totals::default();
        for batch in task.held_out()? {
            for examples in self.passes(task, batch) {
                let loss = || with_precision(self.recipe.precision, || task.loss(&examples));
                totals.add(&no_grad(|| evaluating(loss))?)?;
            }
        }
        let (loss, _) = totals.over(&self.group)?;
        require_finite(loss.unwrap_or_default(), steps_done)?;
        Ok(loss)
    }

    /// This rank's share of a batch, in passes.
    fn passes<T: Task>(&self, task: &T, mut batch: Vec<T::Example>) -> Vec<Vec<T::Example>> {
        let share = self.group.share_of(batch.len());
        let mut passes = task.passes(batch.drain(share).collect());
        passes.retain(|examples| !examples.is_empty());
        passes
    }
}

/// The error after which the weights are not worth saving.
#[derive(Debug)]
pub(super) struct Diverged {
    steps_done: usize,
}

impl fmt::Display for Diverged {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.steps_done {
            0 => formatter.write_str(
                "the loss or its gradient is not finite before any training; the cause is in the weights, the data or the precision",
            ),
            step => write!(formatter, "the run has diverged after step {step}; try a lower learning rate"),
        }
    }
}

fn require_finite(number: f64, steps_done: usize) -> Result<()> {
    ensure!(number.is_finite(), Diverged { steps_done });
    Ok(())
}

/// The losses of several passes.
#[derive(Default)]
struct Totals {
    loss: f64,
    count: f64,
    tokens: f64,
}

impl Totals {
    fn add(&mut self, Loss { mean, count, tokens }: &Loss) -> Result<()> {
        // The mean of nothing may be NaN.
        if *count > 0 {
            self.loss +=
                f64::from(mean.detach().to_dtype(DType::F32)?.to_scalar::<f32>()?) * *count as f64;
        }
        self.count += *count as f64;
        self.tokens += *tokens as f64;
        Ok(())
    }

    /// The mean over the passes of all ranks, if anything counted, and their tokens.
    fn over(&self, group: &Group) -> Result<(Option<f64>, usize)> {
        let [loss, count, tokens] = group.sum([self.loss, self.count, self.tokens])?;
        Ok(((count > 0.0).then(|| loss / count), tokens as usize))
    }
}
