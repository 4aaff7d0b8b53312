//! Frozen weights in llama.cpp's quantized types, for QLoRA.
//!
//! A quantized weight is a `Tensor` with the shape and the float dtype of its matrix, which holds only the blocks.
//! [`Linear`](crate::Linear), [`Embedding`](crate::Embedding) and
//! [`forward_linear`](crate::loss::CrossEntropy::forward_linear) take it as their weight, on the CPU and on CUDA,
//! and give their input its gradient. They turn a small part of it into floats at a time.
//!
//! Any other op fails on it. The crate's ops name the cause, and Candle's speak of the dtype `F8E8M0`, under which
//! the blocks are stored. `candle_core::safetensors::save` panics on it, so [`dequantize`] it first. [`Weights::quantize`](crate::pretrained::Weights::quantize) makes such weights for a whole model.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use candle_fused::quantized::{self, GgmlDType};
//! use candle_fused::{Linear, Module};
//!
//! let floats = Tensor::randn(0f32, 1.0, (8, 256), &Device::Cpu)?;
//! let layer = Linear::new(quantized::quantize(&floats, GgmlDType::Q4K)?, None);
//! let y = layer.forward(&Tensor::ones((3, 256), DType::F32, &Device::Cpu)?)?;
//! assert_eq!(y.dims(), [3, 8]);
//! # Ok::<(), candle_core::Error>(())
//! ```

pub use candle_core::quantized::GgmlDType;
use candle_core::quantized::{QStorage, QTensor};
use candle_core::{DType, Device, Error, Result, Tensor};

use crate::base::quantized::code_of;
pub use crate::base::quantized::type_of;
use crate::base::{Check, is_real, require};
use crate::primitives::quantized as blocks;

/// Rounds a matrix to one of the types from `Q2K` to `Q8_0`. The result has its dtype and device, and gets no
/// gradient. Each row must be whole blocks: 256 values for the K types, and otherwise 32.
pub fn quantize(matrix: &Tensor, kind: GgmlDType) -> Result<Tensor> {
    from_qtensor(&to_qtensor(matrix, kind)?, matrix.dtype(), matrix.device())
}

/// The same as one of Candle's quantized matrices on the CPU, for a GGUF file. Unlike `QTensor::quantize`, it
/// uses all threads, takes any view, and keeps a group of equal values.
pub fn to_qtensor(matrix: &Tensor, kind: GgmlDType) -> Result<QTensor> {
    let check = Check("quantize");
    check.float("matrix", matrix)?;
    require_blocks(check, kind, matrix.dims())?;
    let bytes = blocks::blocks_of(&dequantize(matrix)?.detach().to_device(&Device::Cpu)?, kind)
        .map_err(|error| Error::msg(format!("{}: cannot quantize the matrix: {error}", check.0)))?;
    QTensor::new(QStorage::from_data(bytes.into(), &Device::Cpu, kind)?, matrix.shape())
}

/// A weight on `device` with the blocks of one of Candle's quantized matrices, such as a GGUF file's. An
/// `Embedding` gives its rows in `dtype`.
pub fn from_qtensor(matrix: &QTensor, dtype: DType, device: &Device) -> Result<Tensor> {
    let check = Check("from_qtensor");
    require!(check, is_real(dtype), "dtype is {dtype:?}, expected f16, bf16, f32 or f64");
    require_blocks(check, matrix.dtype(), matrix.shape().dims())?;
    blocks::from_blocks(
        matrix.dtype(),
        &matrix.data()?,
        matrix.shape().dims2()?.into(),
        dtype,
        device,
    )
}

/// The values of a quantized weight, as an ordinary tensor of its dtype. Any other tensor is returned as it is.
pub fn dequantize(weight: &Tensor) -> Result<Tensor> {
    blocks::to_floats(weight, weight.dtype())
}

/// The type for rows of so many values, if `kind` is wanted. As in llama.cpp, a K type gives way to an older
/// one that is at least as precise where a row is no multiple of 256. It is `None` if a row is no multiple of 32.
pub fn fitting_type(kind: GgmlDType, columns: usize) -> Option<GgmlDType> {
    use GgmlDType::*;
    let older = match kind {
        Q2K | Q3K => Q4_0,
        Q4K => Q5_0,
        Q5K => Q5_1,
        Q6K => Q8_0,
        other => other,
    };
    [kind, older].into_iter().find(|kind| columns.is_multiple_of(kind.block_size()))
}

fn require_blocks(check: Check, kind: GgmlDType, dims: &[usize]) -> Result<()> {
    code_of(kind).map_err(|error| error.context(check.0))?;
    require!(
        check,
        matches!(*dims, [rows, columns] if rows > 0 && columns > 0 && columns.is_multiple_of(kind.block_size())),
        "the matrix has shape {dims:?}, expected rows of a multiple of {} values for {kind:?}",
        kind.block_size()
    );
    Ok(())
}
