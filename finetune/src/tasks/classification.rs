//! Picking a class for each text.

use anyhow::Result;
use candle_core::Tensor;

use super::confusion::Confusion;
use super::{packed_passes, texts_of};
use crate::data::{Row, RowBatches, Table};
use crate::text_encoder::Classifier;
use crate::trainer::{Loss, Scores, Task};

/// The loss is the mean cross-entropy of the texts' classes. The scores are the accuracy and the macro F1, with
/// a confusion table.
pub struct Classification<'a> {
    /// The model to train.
    pub model: &'a Classifier,
    /// The names of its classes.
    pub labels: &'a [String],
    /// The records to train on.
    pub batches: RowBatches<'a>,
    /// The records to evaluate on, which may be none.
    pub held_out: &'a Table,
    /// The most tokens in one forward.
    pub tokens_per_pass: usize,
    /// Whether each layer is run again in backward, to save memory.
    pub checkpoint_layers: bool,
}

impl<'a> Task for Classification<'a> {
    type Example = Row<'a>;

    fn batch(&mut self, number: usize) -> Result<Vec<Row<'a>>> {
        Ok(self.batches.get(number))
    }

    fn held_out(&mut self) -> Result<Vec<Vec<Row<'a>>>> {
        Ok(vec![self.held_out.rows().collect()])
    }

    fn passes(&self, rows: Vec<Row<'a>>) -> Vec<Vec<Row<'a>>> {
        packed_passes(rows, self.tokens_per_pass)
    }

    fn loss(&mut self, rows: &[Row<'a>]) -> Result<Loss> {
        let texts = texts_of(rows);
        let labels = Tensor::from_iter(rows.iter().map(|row| row.label()), self.model.device())?;
        let logits = self.model.logits(&texts, self.checkpoint_layers)?;
        let loss = Loss::new(candle_fused::loss::cross_entropy(&logits, &labels)?, rows.len());
        if candle_fused::is_grad_enabled() {
            return Ok(loss.with_tokens(texts.ids().len()));
        }
        let predicted = logits.argmax(1)?.to_vec1::<u32>()?;
        Ok(loss.with_outputs(predicted.into_iter().map(|class| class as f32).collect()))
    }

    fn scores(&self, predicted: &[f32]) -> Result<Scores> {
        let pairs = self.held_out.rows().zip(predicted);
        let table =
            Confusion::of(pairs.map(|(row, &class)| [row.label() as usize, class as usize]));
        Ok(Scores {
            figures: vec![("accuracy", table.accuracy()), ("macro_f1", table.macro_f1())],
            details: Some(table.as_text(self.labels)),
        })
    }
}
