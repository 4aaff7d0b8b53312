//! The dtypes in which the models compute and are stored.

use anyhow::bail;
use candle_core::{DType, Tensor};
use candle_fused::Precision;

/// The type that `dtype` is computed in.
pub(crate) fn wide(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// Whether the model runs as under PyTorch's autocast: each branch computes and saves its activations in bf16, to which
/// its matmuls would round them in any case. The residual stream is in f32, so that the roundings do not add up.
pub(crate) fn is_mixed(stream: &Tensor) -> bool {
    let rounds = matches!(candle_fused::precision(), Precision::Bf16 | Precision::Int8);
    let has_bf16 = || stream.device().is_cpu() || candle_fused::has_fast_bf16(stream.device());
    matches!(stream.dtype(), DType::F32 | DType::BF16) && rounds && has_bf16()
}

/// What a branch takes of the residual stream.
pub(crate) fn for_branch(stream: &Tensor) -> candle_core::Result<Tensor> {
    candle_fused::ops::to_dtype(stream, if is_mixed(stream) { DType::BF16 } else { stream.dtype() })
}

/// An error for a value that would not be finite in `dtype`.
pub(crate) fn require_in_range(values: &[f32], dtype: DType) -> anyhow::Result<()> {
    const LARGEST_F16: f32 = 65504.0;
    let limit = if dtype == DType::F16 { LARGEST_F16 } else { 3e38 };
    match values.iter().find(|value| value.is_nan() || value.abs() > limit) {
        Some(value) if value.is_finite() => {
            bail!("it has the value {value}, which is too large for its type; expected bf16 or f32")
        }
        Some(value) => bail!("it has the value {value}, expected finite weights"),
        None => Ok(()),
    }
}
