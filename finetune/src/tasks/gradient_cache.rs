//! A loss of all the embeddings of a batch, when the batch is spread over passes and ranks.
//!
//! Every pass is embedded first, and every rank gets all the embeddings. Each takes the loss's gradient g with
//! respect to them. A pass then stands in for the loss with Σ g · embeddings, which has the same gradient.
//! This is GradCache, or sentence-transformers' cached loss.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, Var};
use candle_fused::distributed::Group;
use candle_fused::{Precision, RngState, backward, is_grad_enabled, no_grad, with_precision};

/// The passes of the current batch that are still to come.
#[derive(Default)]
pub(super) struct GradientCache {
    passes: VecDeque<Embedded>,
    loss: f64,
    /// Of this rank's rows that are still to come.
    gradient: Option<Tensor>,
}

struct Embedded {
    /// With their graph, if this is the rank's only pass.
    embeddings: Tensor,
    /// To draw the same dropout again.
    stream: RngState,
}

impl GradientCache {
    /// On every rank. `embed` gives a row for each text of a pass, and `loss` takes the rows of the whole batch,
    /// of which `texts_before` belong to earlier ranks.
    pub fn new<P>(
        group: &Group,
        passes: &[P],
        embed: impl Fn(&P) -> candle_core::Result<Tensor>,
        [texts_before, all_texts]: [usize; 2],
        loss: impl FnOnce(&Tensor) -> candle_core::Result<Tensor>,
    ) -> Result<Self> {
        let (mut cache, mut own) = (Self::default(), Vec::new());
        for pass in passes {
            let stream = candle_fused::rng_state();
            let embeddings =
                if passes.len() == 1 { embed(pass)? } else { no_grad(|| embed(pass))? };
            own.extend(embeddings.detach().to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?);
            cache.passes.push_back(Embedded { embeddings, stream });
        }
        let all = Var::from_tensor(&Tensor::from_vec(
            group.gather(&own)?,
            (all_texts, ()),
            &Device::Cpu,
        )?)?;
        // The similarities are scaled up, and so would be their roundings.
        let loss = with_precision(Precision::Full, || loss(&all))?;
        cache.loss = loss.to_scalar::<f32>()?.into();
        if is_grad_enabled() {
            let gradients = with_precision(Precision::Full, || backward(&loss))?;
            let gradient = gradients.get(&all).context("the loss ignores the embeddings")?;
            cache.gradient = Some(gradient.narrow(0, texts_before, all_texts - texts_before)?);
        }
        Ok(cache)
    }

    /// The next pass's embeddings, and a scalar with the value of the whole batch's loss. Its gradient is `weight`
    /// times that loss's through this pass.
    pub fn next_pass(
        &mut self,
        embed: impl FnOnce() -> candle_core::Result<Tensor>,
        weight: f64,
    ) -> Result<[Tensor; 2]> {
        let Embedded { mut embeddings, stream } =
            self.passes.pop_front().context("the pass is not one of the batch that has begun")?;
        let Some(rest) = self.gradient.take() else {
            return Ok([embeddings, Tensor::new(self.loss as f32, &Device::Cpu)?]);
        };
        if !embeddings.track_op() {
            candle_fused::set_rng_state(stream);
            embeddings = embed()?;
        }
        let rows = embeddings.dim(0)?;
        let gradient = rest
            .narrow(0, 0, rows)?
            .to_dtype(embeddings.dtype())?
            .to_device(embeddings.device())?;
        self.gradient = Some(rest.narrow(0, rows, rest.dim(0)? - rows)?);
        let change = (&embeddings - embeddings.detach())?;
        let loss = (change * gradient)?.sum_all()?.affine(weight, self.loss)?;
        Ok([embeddings, loss])
    }
}
