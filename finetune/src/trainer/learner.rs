//! The variables and their optimizer: one step, and one evaluation.

use std::fmt;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use candle_fused::distributed::Group;
use candle_fused::{AdamW, Optimizer, ParamsAdamW, RngState, VarMap};
use candle_fused::{gather_checks, training, with_precision};

use super::evaluation::{Evaluation, evaluate};
use super::passes::{Totals, own_passes};
use super::{Loss, OPTIMIZER_FILE, OtherSetting, Recipe, Run, Task, Trained, as_candle_error};

pub(super) struct Learner<'a> {
    pub recipe: Recipe,
    pub trained: Trained<'a>,
    pub vars: VarMap,
    pub optimizer: AdamW,
    group: Group,
}

/// What a step has measured.
pub(super) struct Step {
    pub loss: f64,
    pub learning_rate: f64,
    pub gradient_norm: f64,
    pub tokens: usize,
    pub seconds: f64,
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
        let numbers = (step - 1) * self.recipe.accumulate..step * self.recipe.accumulate;
        let batches = numbers.map(|number| task.batch(number)).collect::<Result<Vec<_>>>()?;
        // Dropout then depends on the step alone, and a checkpoint need not hold the stream.
        self.group.manual_seed(self.recipe.seed);
        candle_fused::set_rng_state(RngState {
            draws: (step as u64) << 32,
            ..candle_fused::rng_state()
        });
        let mut totals = Totals::default();
        for batch in batches {
            let begin = || own_passes(task, batch, &self.group);
            let passes = training(|| with_precision(self.recipe.precision, begin))?;
            let is_alone = [passes.len(), self.recipe.accumulate, self.group.size()] == [1; 3];
            for examples in &passes {
                totals.add(&self.learn(task, examples, is_alone)?)?;
            }
        }
        self.optimizer.step_accumulated()?;
        let (loss, tokens) = totals.over(&self.group)?;
        let loss =
            loss.with_context(|| format!("the batches of step {step} have no training targets"))?;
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
    pub fn evaluate(&self, steps_done: usize, task: &mut impl Task) -> Result<Option<Evaluation>> {
        let evaluation = evaluate(task, self.recipe.precision, &self.group)?;
        require_finite(evaluation.as_ref().map_or(0.0, |found| found.loss), steps_done)?;
        Ok(evaluation)
    }

    /// Adds the gradient of a pass to the step's, or takes the whole step if it has no other.
    fn learn<T: Task>(
        &mut self,
        task: &mut T,
        examples: &[T::Example],
        is_alone: bool,
    ) -> Result<Loss> {
        Ok(gather_checks(|| {
            let loss = training(|| with_precision(self.recipe.precision, || task.loss(examples)));
            let loss = loss.map_err(|error| as_candle_error(&error))?;
            match is_alone && loss.count > 0 {
                true => self.optimizer.backward_step(&loss.mean)?,
                false => self.optimizer.accumulate(&loss.mean, loss.count)?,
            }
            Ok(loss)
        })?)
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
                "the loss or its gradient is NaN or infinite before any training; check the model's weights and the data, or try f32 precision",
            ),
            step => write!(formatter, "the run has diverged after step {step}; try a lower learning rate"),
        }
    }
}

fn require_finite(number: f64, steps_done: usize) -> Result<()> {
    ensure!(number.is_finite(), Diverged { steps_done });
    Ok(())
}
