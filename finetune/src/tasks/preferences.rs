//! Direct preference optimization (DPO). With p for the model, and r for its reference:
//!
//! ```text
//! reward = β (log p(reply) - log r(reply))        loss = -log σ(reward of the chosen - reward of the rejected)
//! ```

use std::cmp::Reverse;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_fused::{evaluating, no_grad, ops};

use crate::causal_lm::{CausalLm, Pass};
use crate::data::{Batch, Encoder, Example, Row, RowBatches, Table};
use crate::trainer::{Loss, Scores, Task};

/// Teaches a model to prefer each chosen reply to the rejected one. As in TRL, there is no dropout.
///
/// The scores are `accuracy`, the share of the pairs in which the chosen reply has the higher reward, and
/// `margin`, the mean lead of that reward.
pub struct Preferences<'a> {
    /// The model to train.
    pub model: &'a CausalLm,
    /// The model as it was. Under a LoRA, build it from the base's weights, and it takes no memory of its own.
    pub reference: CausalLm,
    /// How strongly the model is held to its reference. TRL's default is 0.1.
    pub beta: f64,
    /// What made the records. Its template and its end tokens go into each checkpoint.
    pub encoder: &'a Encoder,
    /// The records to train on.
    pub batches: RowBatches<'a>,
    /// The records to evaluate on, which may be none.
    pub held_out: &'a Table,
    /// The most tokens in one forward, padding included.
    pub tokens_per_pass: usize,
    /// Whether each layer is run again in backward, to save memory.
    pub checkpoint_layers: bool,
}

impl<'a> Task for Preferences<'a> {
    type Example = Row<'a>;

    fn batch(&mut self, number: usize) -> Result<Vec<Row<'a>>> {
        Ok(self.batches.get(number))
    }

    fn held_out(&mut self) -> Result<Vec<Vec<Row<'a>>>> {
        Ok(vec![self.held_out.rows().collect()])
    }

    fn passes(&self, mut rows: Vec<Row<'a>>) -> Vec<Vec<Row<'a>>> {
        let padded = |row: &Row| 2 * row.texts().map(Example::len).max().unwrap_or(1);
        rows.sort_by_key(|row| Reverse(padded(row)));
        Batch::cut(&rows, self.tokens_per_pass, padded)
    }

    fn loss(&mut self, rows: &[Row<'a>]) -> Result<Loss> {
        let replies: Vec<Example> = rows.iter().flat_map(|row| row.texts()).collect();
        let batch = Batch::padded(&replies, self.model.device())?;
        let before = no_grad(|| leads(&self.reference, &batch, false))?;
        let margins = ((leads(self.model, &batch, self.checkpoint_layers)? - before)? * self.beta)?;
        let loss = Loss::new(ops::softplus(&margins.neg()?)?.mean_all()?, rows.len());
        if candle_fused::is_grad_enabled() {
            return Ok(loss.with_tokens(batch.tokens));
        }
        Ok(loss.with_outputs(margins.to_dtype(DType::F32)?.to_vec1()?))
    }

    fn scores(&self, margins: &[f32]) -> Result<Scores> {
        let mean = |of: fn(f32) -> f64| {
            margins.iter().copied().map(of).sum::<f64>() / margins.len() as f64
        };
        let figures =
            vec![("accuracy", mean(|margin| (margin > 0.0).into())), ("margin", mean(f64::from))];
        Ok(Scores { figures, details: None })
    }

    fn save(&self, folder: &Path) -> Result<()> {
        self.encoder.save_changes(folder)
    }
}

/// For each pair of rows, how much higher the log-probability of the first is.
fn leads(model: &CausalLm, batch: &Batch, checkpoint_layers: bool) -> Result<Tensor> {
    let pass = Pass { checkpoint_layers, ..Pass::default() };
    let hidden = evaluating(|| model.hidden_states(&batch.inputs, pass))?;
    let pairs = model.log_probs(&hidden, &batch.targets)?.sum(1)?.reshape(((), 2))?;
    Ok((pairs.get_on_dim(1, 0)? - pairs.get_on_dim(1, 1)?)?)
}
