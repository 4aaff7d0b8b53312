//! A batch as the passes of one rank, and the sum of their losses.

use anyhow::Result;
use candle_core::DType;
use candle_fused::distributed::Group;

use super::{Loss, Task};

/// On every rank: begins a batch, and cuts this rank's share of it into passes.
pub(super) fn own_passes<T: Task>(
    task: &mut T,
    mut batch: Vec<T::Example>,
    group: &Group,
) -> Result<Vec<Vec<T::Example>>> {
    let share = group.share_of(batch.len());
    task.begin(&batch, share.clone())?;
    let mut passes = task.passes(batch.drain(share).collect());
    passes.retain(|examples| !examples.is_empty());
    Ok(passes)
}

/// The losses of several passes.
#[derive(Default)]
pub(super) struct Totals {
    loss: f64,
    count: f64,
    tokens: f64,
}

impl Totals {
    pub fn add(&mut self, Loss { mean, count, tokens, .. }: &Loss) -> Result<()> {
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
    pub fn over(&self, group: &Group) -> Result<(Option<f64>, usize)> {
        let [loss, count, tokens] = group.sum([self.loss, self.count, self.tokens])?;
        Ok(((count > 0.0).then(|| loss / count), tokens as usize))
    }
}
