//! From hidden states to logits and losses.

use candle_core::{DType, Module, Result, Tensor, bail};
use candle_fused::loss::{CrossEntropy, Loss, Reduction};
use candle_fused::{Linear, checkpoint, ops};

use crate::precision::wide;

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

    /// Their mean over the targets that count, for which alone there are logits.
    pub fn mean_loss(
        &self,
        hidden: &Tensor,
        Labelled { rows, targets }: &Labelled,
    ) -> Result<Tensor> {
        let hidden = ops::embedding(rows, &hidden.flatten_to(1)?)?;
        if self.cap.is_none() {
            let criterion = CrossEntropy::new().unrounded();
            return criterion.forward_linear(&hidden, self.layer.weight(), None, targets);
        }
        self.losses(&hidden, targets)?.sum_all()? / targets.elem_count() as f64
    }
}

/// The positions whose target counts, through the whole batch, and those targets.
pub(super) struct Labelled {
    rows: Tensor,
    targets: Tensor,
}

impl Labelled {
    pub fn of(targets: &Tensor) -> Result<Self> {
        const IGNORED: [i64; 2] = [-100, u32::MAX as i64];
        if !targets.dtype().is_int() {
            bail!("CausalLm: the targets have dtype {:?}, expected integers", targets.dtype())
        }
        let all: Vec<i64> = targets.flatten_all()?.to_dtype(DType::I64)?.to_vec1()?;
        let (mut rows, mut ids): (Vec<i64>, Vec<i64>) =
            (0..).zip(all).filter(|(_, id)| !IGNORED.contains(id)).unzip();
        if rows.is_empty() {
            // The loss is then 0, and every weight still gets a gradient.
            (rows, ids) = (vec![0], vec![IGNORED[0]]);
        }
        let device = targets.device();
        Ok(Self { rows: Tensor::new(rows, device)?, targets: Tensor::new(ids, device)? })
    }
}
