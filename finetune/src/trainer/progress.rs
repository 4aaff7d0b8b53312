//! What a run tells as it goes: on the terminal, and through its metrics.

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use serde_json::json;

use super::learner::Step;
use super::metrics::{HELD_OUT, Metrics};
use super::{Best, Evaluation, Run, agree};

pub(super) struct Progress<'a> {
    run: &'a Run,
    /// Only the first rank has them.
    metrics: Option<Metrics>,
    /// `None` if the output is no terminal.
    bar: Option<ProgressBar>,
    steps: usize,
    /// Of this process: its steps, tokens and seconds.
    totals: [f64; 3],
    has_warned: bool,
    /// Those of the latest evaluation, with its step.
    details: Option<(usize, String)>,
}

impl<'a> Progress<'a> {
    pub fn new(run: &'a Run, steps: usize) -> Result<Self> {
        let (done, is_first) = (run.steps_done(), run.group.rank() == 0);
        let metrics = agree(
            &run.group,
            is_first.then(|| Metrics::open(&run.folder, done, steps)).transpose(),
        )?;
        let style = ProgressStyle::with_template("{bar:20} {pos}/{len}  {wide_msg}")?;
        let bar = ProgressBar::new(steps as u64);
        let is_shown = run.speaks && io::stdout().is_terminal() && !bar.is_hidden();
        let bar = is_shown.then(|| bar.with_style(style).with_position(done as u64));
        Ok(Self { run, metrics, bar, steps, totals: [0.0; 3], has_warned: false, details: None })
    }

    pub fn say(&self, text: &str) {
        match &self.bar {
            Some(bar) => bar.println(text),
            None => self.run.say(text),
        }
    }

    pub fn step(
        &mut self,
        step: usize,
        Step { loss, learning_rate, gradient_norm, tokens, seconds }: Step,
    ) {
        let entry = json!({
            "step": step, "loss": loss, "learning_rate": learning_rate, "gradient_norm": gradient_norm,
            "tokens": tokens, "seconds": seconds,
        });
        self.write(|metrics| metrics.record(&entry));
        let [steps, all_tokens, all_seconds] = &mut self.totals;
        (*steps, *all_tokens, *all_seconds) =
            (*steps + 1.0, *all_tokens + tokens as f64, *all_seconds + seconds);
        let left = HumanDuration(Duration::from_secs_f64(
            *all_seconds / *steps * (self.steps - step) as f64,
        ));
        let figures =
            format!("loss {loss:.4}  {:.0} tokens/s  {left} left", *all_tokens / *all_seconds);
        match &self.bar {
            Some(bar) => {
                bar.set_message(figures);
                bar.set_position(step as u64);
            }
            None => self.say(&format!("step {step}/{}  {figures}", self.steps)),
        }
    }

    pub fn held_out(&mut self, step: usize, evaluation: &Evaluation) {
        let mut entry = json!({ "step": step, "held_out_loss": evaluation.loss });
        for (name, figure) in &evaluation.scores.figures {
            entry[format!("{HELD_OUT}{name}")] = json!(figure);
        }
        self.write(|metrics| metrics.record(&entry));
        self.say(&format!("validation loss at step {step}: {evaluation}"));
        self.details = evaluation.scores.details.clone().map(|details| (step, details));
    }

    /// The last words of a run.
    pub fn finish(&self, last_step: usize, best: Option<&Best>) {
        if let Some((_, details)) = self.details.as_ref().filter(|(step, _)| *step == last_step) {
            self.say(details);
        }
        let Some(Best { step, loss, path }) = best else { return };
        self.say(&format!(
            "the best validation loss, {loss:.4}, was at step {step}: {}",
            path.display()
        ));
        let first = self.metrics.as_ref().and_then(Metrics::first_held_out_loss);
        // Less than a hundredth may be noise.
        if let Some(first) = first.filter(|first| 1.01 * first < *loss) {
            self.say(&format!(
                "that is worse than the {first:.4} before any training; try a lower learning rate"
            ));
        }
    }

    /// Brings both files up to date.
    pub fn draw(&mut self) {
        self.write(|metrics| metrics.flush().and_then(|()| metrics.draw()));
    }

    /// The training is worth more than its metrics, so it goes on without them.
    fn write(&mut self, write: impl FnOnce(&mut Metrics) -> io::Result<()>) {
        if let (Some(Err(error)), false) = (self.metrics.as_mut().map(write), self.has_warned) {
            self.say(&format!("cannot write the metrics or their chart for now: {error}"));
            self.has_warned = true;
        }
    }
}
