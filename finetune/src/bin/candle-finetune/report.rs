//! What a run tells: on the terminal, in `metrics.jsonl`, and in `loss.svg`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use crate::chart;

pub struct Step {
    pub loss: f64,
    pub learning_rate: f64,
    pub gradient_norm: f64,
    pub tokens: usize,
    pub seconds: f64,
}

pub struct Report {
    /// The metrics, and the path of the chart. All ranks but the first have none, and say nothing.
    files: Option<(File, PathBuf)>,
    /// The training loss, and the held-out one, by step.
    losses: [Vec<[f64; 2]>; 2],
    /// `None` if the output is no terminal.
    bar: Option<ProgressBar>,
    steps: usize,
    /// Of this process: its steps, tokens and seconds.
    totals: [f64; 3],
}

impl Report {
    /// Keeps the metrics of the `done` steps before a resume, and drops those that a kill has undone.
    pub fn new(output: Option<&Path>, done: usize, steps: usize) -> Result<Self> {
        let mut report =
            Self { files: None, losses: Default::default(), bar: None, steps, totals: [0.0; 3] };
        let Some(output) = output else { return Ok(report) };
        let path = output.join("metrics.jsonl");
        let open = || {
            fs::create_dir_all(output)
                .and_then(|()| File::options().read(true).append(true).create(true).open(&path))
        };
        let metrics = open().with_context(|| format!("cannot write {}", path.display()))?;
        if let Err(fs::TryLockError::WouldBlock) = metrics.try_lock() {
            anyhow::bail!("another run is writing to {}", output.display());
        }
        let style = ProgressStyle::with_template("{bar:20} {pos}/{len}  {wide_msg}")?;
        let bar = ProgressBar::new(steps as u64).with_style(style).with_position(done as u64);
        report.bar = (std::io::stdout().is_terminal() && !bar.is_hidden()).then_some(bar);
        let earlier = BufReader::new(metrics.try_clone()?).lines().map_while(Result::ok);
        let mut kept = 0;
        for line in earlier.take_while(|_| done > 0) {
            match serde_json::from_str::<Value>(&line) {
                Ok(entry) if entry["step"].as_u64().is_some_and(|step| step <= done as u64) => {
                    report.note(&entry)
                }
                _ => break,
            }
            kept += line.len() as u64 + 1;
        }
        metrics.set_len(kept)?;
        report.files = Some((metrics, output.join("loss.svg")));
        Ok(report)
    }

    /// A closed pipe must not end the run.
    pub fn say(&self, text: &str) {
        match &self.bar {
            Some(bar) => bar.println(text),
            None if self.files.is_some() => drop(writeln!(std::io::stdout(), "{text}")),
            None => {}
        }
    }

    pub fn step(
        &mut self,
        step: usize,
        Step { loss, learning_rate, gradient_norm, tokens, seconds }: &Step,
    ) -> Result<()> {
        self.record(json!({
            "step": step, "loss": loss, "learning_rate": learning_rate, "gradient_norm": gradient_norm,
            "tokens": tokens, "seconds": seconds,
        }))?;
        let [steps, all_tokens, all_seconds] = &mut self.totals;
        (*steps, *all_tokens, *all_seconds) =
            (*steps + 1.0, *all_tokens + *tokens as f64, *all_seconds + seconds);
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
        Ok(())
    }

    pub fn held_out(&mut self, step: usize, loss: Option<f64>) -> Result<()> {
        if let Some(loss) = loss {
            self.record(json!({ "step": step, "held_out_loss": loss }))?;
            self.say(&format!("held-out loss at step {step}: {loss:.4}"));
        }
        self.draw()
    }

    pub fn draw(&self) -> Result<()> {
        let Some((_, path)) = &self.files else { return Ok(()) };
        fs::write(path, chart::svg(&self.losses, self.steps))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn record(&mut self, entry: Value) -> Result<()> {
        self.note(&entry);
        let Some((metrics, _)) = &mut self.files else { return Ok(()) };
        metrics.write_all(format!("{entry}\n").as_bytes()).context("cannot write metrics.jsonl")
    }

    fn note(&mut self, entry: &Value) {
        for (points, key) in self.losses.iter_mut().zip(["loss", "held_out_loss"]) {
            points.extend(entry["step"].as_f64().zip(entry[key].as_f64()).map(<[f64; 2]>::from));
        }
    }
}
