//! Batch normalisation.

use candle_core::{ModuleT, Result, Tensor, Var};
use candle_nn::VarBuilder;
pub use candle_nn::batch_norm::*;

use super::exact_statistics::ExactStatistics;
use crate::base::compute_dtype;
use crate::distributed::Group;
use crate::ops::channel_norm::{self, Running};

/// Normalises each channel of `[N, C, ...]`: by the batch's statistics when training, which also
/// updates the running ones, and by the running ones otherwise.
///
/// Training on one value per channel is an error, and an empty batch leaves the statistics alone.
/// With a half input, parameters and statistics may be of the same type or f32. Small updates
/// to half statistics add up while the layer lives; only f32 ones keep every bit in a saved file.
///
/// The layer dereferences to a candle-nn layer with the same variables, so it fits functions such
/// as [`Conv2d::absorb_bn`](crate::Conv2d::absorb_bn).
#[derive(Clone, Debug)]
pub struct BatchNorm {
    stock: candle_nn::BatchNorm,
    remove_mean: bool,
    exact: ExactStatistics,
    group: Group,
}

impl BatchNorm {
    fn centred(stock: candle_nn::BatchNorm) -> Self {
        Self {
            stock,
            remove_mean: true,
            exact: ExactStatistics::default(),
            group: Group::default(),
        }
    }

    /// A layer with a momentum of 0.1. Each tensor has the shape `[num_features]`.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new(num_features, running_mean, running_var, weight, bias, eps)
            .map(Self::centred)
    }

    /// A layer with a momentum of 0.1, and neither weight nor bias.
    pub fn new_no_bias(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias(num_features, running_mean, running_var, eps)
            .map(Self::centred)
    }

    /// Like [`new`](Self::new), with a momentum from 0 to 1.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_with_momentum(
            num_features,
            running_mean,
            running_var,
            weight,
            bias,
            eps,
            momentum,
        )
        .map(Self::centred)
    }

    /// Like [`new_no_bias`](Self::new_no_bias), with a momentum from 0 to 1.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias_with_momentum(
            num_features,
            running_mean,
            running_var,
            eps,
            momentum,
        )
        .map(Self::centred)
    }

    /// Trains on the statistics of all ranks' samples together, as PyTorch's `SyncBatchNorm` does. Every rank
    /// must then make each forward in training, and its backward, with at least one sample.
    #[must_use]
    pub fn across(self, group: &Group) -> Self {
        Self { group: group.clone(), ..self }
    }

    /// The moving average of the batches' means.
    pub fn running_mean(&self) -> &Tensor {
        self.stock.running_mean()
    }

    /// The moving average of the batches' unbiased variances.
    pub fn running_var(&self) -> &Tensor {
        self.stock.running_var()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.stock.eps()
    }

    /// The scale and shift, if the layer has them.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.stock.weight_and_bias()
    }

    /// The share of each batch in the running statistics.
    pub fn momentum(&self) -> f64 {
        self.stock.momentum()
    }

    /// Normalises by the statistics of `x`, and updates the running ones.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }

    /// `forward_t` followed by a ReLU, as one op. It saves a pass over the output in each direction.
    pub fn forward_relu_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.normalize(x, train, true)
    }

    fn normalize(&self, x: &Tensor, train: bool, rectifies: bool) -> Result<Tensor> {
        let with_statistics = |[mean, variance]: [Var; 2]| {
            let (momentum, centred) = (self.momentum(), self.remove_mean);
            let running = Running { mean, variance, momentum, training: train, centred, rectifies };
            let affine = self.weight_and_bias().map(Into::into);
            match train && self.group.size() > 1 {
                true => {
                    channel_norm::batch_norm_across(&self.group, x, affine, running, self.eps())
                }
                false => channel_norm::batch_norm(x, affine, running, self.eps()),
            }
        };
        let stored =
            [Var::from_tensor(self.running_mean())?, Var::from_tensor(self.running_var())?];
        let is_half = |var: &Var| var.dtype() == x.dtype() && compute_dtype(x.dtype()) != x.dtype();
        match train && x.elem_count() > 0 && stored.iter().all(is_half) {
            true => self.exact.update(stored, with_statistics),
            false => with_statistics(stored),
        }
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.normalize(x, train, false)
    }
}

impl std::ops::Deref for BatchNorm {
    type Target = candle_nn::BatchNorm;

    fn deref(&self) -> &Self::Target {
        &self.stock
    }
}

/// Loads or creates a [`BatchNorm`]. Its keys are `running_mean` and `running_var`, and with
/// `config.affine` also `weight` and `bias`.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let config = config.into();
    let stock = candle_nn::batch_norm(num_features, config, vb)?;
    Ok(BatchNorm { remove_mean: config.remove_mean, ..BatchNorm::centred(stock) })
}
