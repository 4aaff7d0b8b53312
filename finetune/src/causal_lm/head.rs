//! From hidden states to logits and losses.

use candle_core::{DType, Module, Result, Tensor, bail};
use candle_fused::loss::{CrossEntropy, Loss, Reduction};
use candle_fused::{Linear, checkpoint};

use super::wide;

/// Capped logits are made for so many positions at a time.
const CHUNK_ROWS: usize = 256;

#[derive(Clone)]
pub(super) struct Head {
    pub layer: Linear,
    /// Turns each logit `s` into `cap * tanh(s / cap)`.
    pub cap: Option<f64>,
}

impl Head {
    /// In f32 at least.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let logits = self.layer.forward(hidden)?.to_dtype(wide(hidden.dtype()))?;
        match self.cap {
            Some(cap) => (logits / cap)?.tanh()? * cap,
            None => Ok(logits),
        }
    }

    /// The cross-entropy of each target, which is 0 where that is -100.
    pub fn losses(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let criterion = CrossEntropy::new().unrounded().reduction(Reduction::None);
        if self.cap.is_none() || targets.elem_count() == 0 {
            return criterion.forward_linear(hidden, self.layer.weight(), None, targets);
        }
        let Some((&width, positions)) = hidden.dims().split_last() else {
            bail!("CausalLm: the hidden states are a scalar, expected [.., features]")
        };
        if positions != targets.dims() {
            bail!("CausalLm: the targets have shape {:?}, expected {positions:?}", targets.dims())
        }
        let (rows, all_targets) = (hidden.reshape(((), width))?, targets.flatten_all()?);
        let mut losses = Vec::new();
        for start in (0..targets.elem_count()).step_by(CHUNK_ROWS) {
            let len = CHUNK_ROWS.min(targets.elem_count() - start);
            let (head, criterion, targets) =
                (self.clone(), criterion.clone(), all_targets.narrow(0, start, len)?);
            let chunk = move |rows: &[Tensor]| criterion.forward(&head.logits(&rows[0])?, &targets);
            losses.push(checkpoint(chunk, &[rows.narrow(0, start, len)?])?);
        }
        Tensor::cat(&losses, 0)?.reshape(targets.shape())
    }

    /// Their mean over the targets that count.
    pub fn mean_loss(&self, hidden: &Tensor, targets: &Tensor) -> Result<Tensor> {
        if self.cap.is_none() {
            return CrossEntropy::new().unrounded().forward_linear(
                hidden,
                self.layer.weight(),
                None,
                targets,
            );
        }
        let ids: Vec<i64> = targets.flatten_all()?.to_dtype(DType::I64)?.to_vec1()?;
        let counted = ids.iter().filter(|&&id| id != -100 && id != i64::from(u32::MAX)).count();
        self.losses(hidden, targets)?.sum_all()? / counted.max(1) as f64
    }
}
