//! What the trainer asks of a model and its data.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use candle_core::Tensor;

/// Batches of examples, and their loss. Each process of a job gets the same batches, and the trainer gives
/// it a share of each.
pub trait Task {
    /// Whatever stands for one example, such as its index.
    type Example;

    /// The batch with this number, which counts from 0 through all epochs. It must depend on the number
    /// alone, so that a resumed run sees what an unbroken one would.
    fn batch(&mut self, number: usize) -> Result<Vec<Self::Example>>;

    /// The loss of some examples of a batch, of which there is at least one. It is called inside
    /// [`training`](candle_fused::training), or for held-out examples inside
    /// [`evaluating`](candle_fused::evaluating) and [`no_grad`](candle_fused::no_grad).
    fn loss(&mut self, examples: &[Self::Example]) -> Result<Loss>;

    /// The batches to evaluate on. By default there are none.
    fn held_out(&mut self) -> Result<Vec<Vec<Self::Example>>> {
        Ok(Vec::new())
    }

    /// Cuts a batch into parts that fit into memory. The gradient stays the same. By default it stays whole.
    fn passes(&self, examples: Vec<Self::Example>) -> Vec<Vec<Self::Example>> {
        vec![examples]
    }

    /// For a loss in which the examples of a batch depend on one another. It is called on every rank before the
    /// losses of `batch[share]`, in the same modes, and also where that share is empty.
    fn begin(&mut self, _batch: &[Self::Example], _share: Range<usize>) -> Result<()> {
        Ok(())
    }

    /// Figures such as an accuracy, from the [outputs](Loss::with_outputs) of all the held-out passes. Those come
    /// one after another, by batch, then by rank, and then by pass.
    fn scores(&self, _outputs: &[f32]) -> Result<Scores> {
        Ok(Scores::default())
    }

    /// Adds files to a checkpoint, once the weights are in `folder`.
    fn save(&self, _folder: &Path) -> Result<()> {
        Ok(())
    }
}

/// A mean loss, with the number of things that it is the mean of.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(super) mean: Tensor,
    pub(super) count: usize,
    pub(super) tokens: usize,
    pub(super) outputs: Vec<f32>,
}

impl Loss {
    /// `mean` is a scalar. With the counts, a step's loss is the mean over all of it, however it is divided.
    pub fn new(mean: Tensor, count: usize) -> Self {
        Self { mean, count, tokens: count, outputs: Vec::new() }
    }

    /// How many tokens went through the model, for the speed that is reported. By default it is the count.
    #[must_use]
    pub fn with_tokens(self, tokens: usize) -> Self {
        Self { tokens, ..self }
    }

    /// What [`Task::scores`] needs of these examples, such as their predicted classes. Training ignores it.
    #[must_use]
    pub fn with_outputs(self, outputs: Vec<f32>) -> Self {
        Self { outputs, ..self }
    }
}

/// What a task says of its held-out examples, besides their loss.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    /// Each with its name, such as `accuracy`. They go into the metrics as `held_out_accuracy`.
    pub figures: Vec<(&'static str, f64)>,
    /// Lines to print once the run has ended, such as a confusion table.
    pub details: Option<String>,
}
