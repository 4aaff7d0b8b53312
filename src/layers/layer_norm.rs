//! Layer normalisation and RMS normalisation.
//!
//! Both normalise over as many trailing dimensions as the weight has. With a half input, the
//! parameters may be of the same type or f32.

use candle_core::{Module, Result, Shape, Tensor};
pub use candle_nn::layer_norm::*;
use candle_nn::{Init, VarBuilder};

use crate::ops::row_norm::row_norm;

/// `(x - mean) / sqrt(variance + eps) * weight + bias`
#[derive(Clone, Debug)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Option<Tensor>,
    remove_mean: bool,
    eps: f64,
}

impl LayerNorm {
    /// A layer with a weight and a bias of the same shape.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self { bias: Some(bias), ..Self::new_no_bias(weight, eps) }
    }

    /// A layer with a weight only.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self { weight, bias: None, remove_mean: true, eps }
    }

    /// A layer that neither subtracts the mean nor adds a bias, like [`RmsNorm`].
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self { remove_mean: false, ..Self::new_no_bias(weight, eps) }
    }

    /// The scale, whose shape is the normalised shape.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The shift, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.eps
    }

    /// Whether the mean is subtracted.
    pub fn remove_mean(&self) -> bool {
        self.remove_mean
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        row_norm(x, &self.weight, self.bias.as_ref(), self.remove_mean, self.eps)
    }
}

/// Loads or creates a [`LayerNorm`] over the last dimension. See [`layer_norm_nd`].
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    layer_norm_nd(size, config, vb)
}

/// Loads or creates a [`LayerNorm`] over trailing dimensions of the given shape.
///
/// The keys are `weight`, which starts as ones, and with `config.affine` also `bias`, which starts
/// as zeros. A checkpoint may call them `gamma` and `beta`.
pub fn layer_norm_nd<C: Into<LayerNormConfig>>(
    shape: impl Into<Shape>,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    let (shape, LayerNormConfig { eps, remove_mean, affine }) = (shape.into(), config.into());
    let parameter = |key, alias, value| {
        let key = if !vb.contains_tensor(key) && vb.contains_tensor(alias) { alias } else { key };
        vb.get_with_hints(&shape, key, Init::Const(value))
    };
    let weight = parameter("weight", "gamma", 1.0)?;
    let bias = affine.then(|| parameter("bias", "beta", 0.0)).transpose()?;
    Ok(LayerNorm { weight, bias, remove_mean, eps })
}

/// Loads or creates a [`LayerNorm`] without a bias.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    layer_norm(size, LayerNormConfig { eps, remove_mean: true, affine: false }, vb)
}

/// `x / sqrt(mean(x²) + eps) * weight`
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// A layer with the given weight.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm::rms_norm(weight, eps))
    }

    /// The same layer as a [`LayerNorm`] that keeps the mean.
    pub fn into_inner(self) -> LayerNorm {
        self.0
    }

    /// The scale, whose shape is the normalised shape.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// The same as `forward`, which in this crate is differentiable too.
    pub fn forward_diff(&self, x: &Tensor) -> Result<Tensor> {
        self.forward(x)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

/// Loads or creates an [`RmsNorm`] over the last dimension.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    rms_norm_nd(size, eps, vb)
}

/// Loads or creates an [`RmsNorm`] over trailing dimensions of the given shape. Its key is
/// `weight` or `gamma`, and starts as ones.
pub fn rms_norm_nd(shape: impl Into<Shape>, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    layer_norm_nd(shape, LayerNormConfig { eps, remove_mean: false, affine: false }, vb)
        .map(RmsNorm)
}
