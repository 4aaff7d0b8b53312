//! Layers that the models compose by hand, from fused ops.

use std::any::Any;

use candle::{D, DType, Module, Result, Tensor, bail};
use candle_nn::{Activation, Linear, RmsNorm, ops};

/// The type that `dtype` is computed in.
pub fn wide(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        other => other,
    }
}

/// `layer.forward(x)`, fused if that is candle-nn's `Activation`. Some models have a type of their own.
pub fn activate(layer: &(impl Module + Any), x: &Tensor) -> Result<Tensor> {
    match (layer as &dyn Any).downcast_ref::<Activation>() {
        Some(&activation) => ops::activate(x, activation),
        None => layer.forward(x),
    }
}

/// The activation of the first half of the last dimension, times the second.
pub fn gated_halves(x: &Tensor, activation: Activation) -> Result<Tensor> {
    if activation == Activation::Silu {
        return ops::swiglu(x);
    }
    let half = x.dim(D::Minus1)? / 2;
    ops::activate_mul(&x.narrow(D::Minus1, 0, half)?, &x.narrow(D::Minus1, half, half)?, activation)
}

/// Gemma's norm, whose scale is 1 + weight. A half type would round most of that sum away.
pub fn offset_rms_norm(x: &Tensor, weight: &Tensor, eps: f64) -> Result<Tensor> {
    RmsNorm::new((weight.to_dtype(wide(x.dtype()))? + 1.0)?, eps).forward(x)
}

/// T5 can compute in another dtype than that of its weights.
pub fn in_dtype_of(x: &Tensor, layer: &Linear) -> Result<Linear> {
    let dtype = layer.weight().dtype();
    if dtype == x.dtype() {
        return Ok(layer.clone());
    }
    if layer.has_adapter() {
        bail!("t5: the input is {:?}, expected {dtype:?} for a layer with an adapter", x.dtype())
    }
    Ok(Linear::new(layer.weight().to_dtype(x.dtype())?, None))
}
