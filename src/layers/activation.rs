//! Activations as layers. [`Activation`] is candle-nn's own type, whose `forward` calls Candle's ops;
//! [`ops::activate`](crate::ops::activate) is its fused form.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
pub use candle_nn::activation::*;

use super::stock::wraps_stock;

/// `x` where that is positive, and otherwise `x * weight`.
///
/// The weight is one value, one for each channel of `[N, C, ...]`, or one for each element. With a
/// half input, it may be of the same type or f32.
#[derive(Clone, Debug)]
pub struct PReLU(candle_nn::PReLU);
wraps_stock!(PReLU);

impl PReLU {
    /// A layer with these slopes. `is_scalar` says that there is only one.
    pub fn new(weight: Tensor, is_scalar: bool) -> Self {
        Self(candle_nn::PReLU::new(weight, is_scalar))
    }

    /// The slopes below zero.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// Whether all channels share one slope.
    pub fn is_scalar(&self) -> bool {
        self.0.is_scalar()
    }

    /// `forward(gate) * up`, for tensors of the same shape.
    pub fn forward_mul(&self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        crate::ops::prelu::prelu_mul(gate, up, self.weight(), self.is_scalar())
    }
}

impl Module for PReLU {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        crate::ops::prelu::prelu(x, self.weight(), self.is_scalar())
    }
}

/// Loads or creates a [`PReLU`] with a slope for each of `num_channels`, or one for all. Its key is
/// `weight`, which starts as 0.25.
pub fn prelu(num_channels: Option<usize>, vs: VarBuilder) -> Result<PReLU> {
    candle_nn::prelu(num_channels, vs).map(PReLU)
}
