//! Group normalisation.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use crate::base::{Check, require};
use crate::ops::channel_norm;

/// Normalises each group of channels of each sample of `[N, C, ...]`, then scales and shifts each
/// channel. With a half input, the parameters may be of the same type or f32.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    eps: f64,
    num_channels: usize,
    num_groups: usize,
}

impl GroupNorm {
    /// A layer with one weight and bias per channel. `num_groups` must divide `num_channels`.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        require!(
            Check("group_norm"),
            num_groups > 0 && num_channels.is_multiple_of(num_groups),
            "num_groups is {num_groups}, expected a divisor of num_channels, {num_channels}"
        );
        Ok(Self { weight, bias, eps, num_channels, num_groups })
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        channel_norm::group_norm(
            x,
            [&self.weight, &self.bias],
            self.num_channels,
            self.num_groups,
            self.eps,
        )
    }
}

/// Loads or creates a [`GroupNorm`]. Its keys are `weight`, which starts as ones, and `bias`, which
/// starts as zeros.
pub fn group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    let weight = vb.get_with_hints(num_channels, "weight", Init::Const(1.0))?;
    let bias = vb.get_with_hints(num_channels, "bias", Init::Const(0.0))?;
    GroupNorm::new(weight, bias, num_channels, num_groups, eps)
}
