//! The loss and the scores of the held-out examples.

use std::fmt;

use anyhow::Result;
use candle_fused::distributed::Group;
use candle_fused::{Precision, evaluating, no_grad, with_precision};

use super::passes::{Totals, own_passes};
use super::{Scores, Task};

/// How a model does on the held-out examples. It prints as the loss and the figures, on one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// Their mean loss.
    pub loss: f64,
    /// The task's own figures.
    pub scores: Scores,
}

impl fmt::Display for Evaluation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:.4}", self.loss)?;
        let mut figures = self.scores.figures.iter();
        figures.try_for_each(|(name, figure)| write!(formatter, "  {name} {figure:.4}"))
    }
}

/// On every rank: evaluates a task without training it. It is `None` if nothing is held out.
pub fn evaluate(
    task: &mut impl Task,
    precision: Precision,
    group: &Group,
) -> Result<Option<Evaluation>> {
    let (mut totals, mut outputs) = (Totals::default(), Vec::new());
    let run_all = || -> Result<()> {
        for batch in task.held_out()? {
            let mut own_outputs = Vec::new();
            for examples in own_passes(task, batch, group)? {
                let loss = task.loss(&examples)?;
                totals.add(&loss)?;
                own_outputs.extend(loss.outputs);
            }
            outputs.extend(group.gather(&own_outputs)?);
        }
        Ok(())
    };
    no_grad(|| evaluating(|| with_precision(precision, run_all)))?;
    let (Some(loss), _) = totals.over(group)? else { return Ok(None) };
    Ok(Some(Evaluation { loss, scores: task.scores(&outputs)? }))
}
