//! Predicting the next token.

use std::path::Path;

use anyhow::Result;

use crate::causal_lm::CausalLm;
use crate::data::{Batch, Batches, Dataset, Encoder, Example};
use crate::trainer::{Loss, Task};

/// Supervised fine-tuning. The loss is the mean cross-entropy of the tokens that are to be learnt.
pub struct LanguageModelling<'a> {
    /// The model to train.
    pub model: &'a CausalLm,
    /// What made the examples. Its template and its end tokens go into each checkpoint.
    pub encoder: &'a Encoder,
    /// The examples to train on.
    pub batches: Batches<'a>,
    /// The examples to evaluate on, which may be none.
    pub held_out: &'a Dataset,
    /// The most tokens in one forward, padding included.
    pub tokens_per_pass: usize,
    /// Whether each layer is run again in backward, to save memory.
    pub checkpoint_layers: bool,
}

impl<'a> Task for LanguageModelling<'a> {
    type Example = Example<'a>;

    fn batch(&mut self, number: usize) -> Result<Vec<Example<'a>>> {
        Ok(self.batches.get(number))
    }

    fn held_out(&mut self) -> Result<Vec<Vec<Example<'a>>>> {
        Ok(vec![self.held_out.examples().collect()])
    }

    fn passes(&self, examples: Vec<Example<'a>>) -> Vec<Vec<Example<'a>>> {
        Batch::groups(examples, self.tokens_per_pass)
    }

    fn loss(&mut self, examples: &[Example<'a>]) -> Result<Loss> {
        let batch = Batch::padded(examples, self.model.device())?;
        let mean = self.model.loss(&batch.inputs, &batch.targets, self.checkpoint_layers)?;
        Ok(Loss::new(mean, batch.counted).with_tokens(batch.tokens))
    }

    fn save(&self, folder: &Path) -> Result<()> {
        self.encoder.save_changes(folder)
    }
}
