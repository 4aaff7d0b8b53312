//! The fully connected layer.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::initial_values::seeded;
use crate::ops::adapter::Adapter;

/// `x · weightᵀ + bias` as one op, over the last dimension of an input of any rank and strides.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    adapter: Option<Arc<Adapter>>,
}

impl Linear {
    /// A layer with a weight of shape `[outputs, inputs]`. The bias is usually `[outputs]`, but may
    /// be anything that broadcasts with the output.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { adapter: Adapter::claim(&weight), weight, bias }
    }

    /// The matrix, with a row for each output.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The shift, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// Whether the weight came from a [`Lora`](crate::pretrained::Lora) that targets it. The layer then
    /// adds the adapter's update, which [`weight`](Self::weight) lacks.
    pub fn has_adapter(&self) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.has_updates())
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.adapter {
            Some(adapter) => adapter.forward(x, self.bias()),
            None => crate::ops::linear::linear(x, &self.weight, self.bias()),
        }
    }
}

/// Loads or creates a [`Linear`] with a bias. See [`linear_b`].
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// Loads or creates a [`Linear`] without a bias. See [`linear_b`].
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// Loads or creates a [`Linear`]. Its keys are `weight`, which starts as Kaiming normal values, and
/// if asked for `bias`, which starts uniform within `±1 / sqrt(in_dim)`.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let stock = candle_nn::linear_b(in_dim, out_dim, bias, seeded(vb))?;
    Ok(Linear::new(stock.weight().clone(), stock.bias().cloned()))
}
