//! How a `Tensor` holds a matrix in one of llama.cpp's types, so that it passes through a `VarBuilder`.
//!
//! The tensor has the shape and the float dtype of the matrix. Its storage has the blocks, under a dtype that
//! Candle stores but refuses to compute with. So an op that does not know of this fails, and reads no wrong number.

use candle_core::quantized::GgmlDType::{self, *};
use candle_core::{CpuStorage, Error, Result, Storage, Tensor, bail};

/// The types that the kernels read. quantized.cu has the same order.
pub(crate) const TYPES: [GgmlDType; 10] = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K];
/// A storage is padded until its length modulo this is its type's place in [`TYPES`]. That can be read
/// without waiting for a GPU.
const TYPE_MODULUS: usize = 16;

/// Where a quantized matrix lies in its storage.
#[derive(Clone, Copy)]
pub(crate) struct Quantized {
    pub kind: GgmlDType,
    /// As it is stored, with whole blocks in each row.
    pub shape: [usize; 2],
    pub first_byte: usize,
    /// Whether the tensor is the transpose of that.
    pub is_transposed: bool,
}

impl Quantized {
    /// `None` for an ordinary tensor.
    pub fn of(tensor: &Tensor) -> Result<Option<Self>> {
        let Some(kind) = type_of(tensor) else { return Ok(None) };
        let (rows, columns) = tensor.dims2()?;
        // Candle calls the transpose of a single row contiguous.
        let is_transposed = !tensor.is_contiguous() || columns == 1;
        let (shape, start) = (
            if is_transposed { [columns, rows] } else { [rows, columns] },
            tensor.layout().start_offset(),
        );
        let has_whole_blocks =
            [shape[1], start].iter().all(|len| len.is_multiple_of(kind.block_size()));
        if !has_whole_blocks || is_transposed && tensor.stride() != [1, rows] {
            bail!(
                "a quantized weight is a view of shape {:?} with the strides {:?}, expected whole rows or their transpose",
                tensor.dims(),
                tensor.stride()
            )
        }
        Ok(Some(Self { kind, shape, first_byte: byte_count(kind, start), is_transposed }))
    }

    pub fn row_bytes(self) -> usize {
        byte_count(self.kind, self.shape[1])
    }
}

/// The size of so many values, which are whole blocks.
pub(crate) fn byte_count(kind: GgmlDType, values: usize) -> usize {
    values / kind.block_size() * kind.type_size()
}

/// The type of a quantized weight, or `None` for any other tensor.
pub fn type_of(tensor: &Tensor) -> Option<GgmlDType> {
    let len = match &*tensor.storage_and_layout().0 {
        Storage::Cpu(CpuStorage::F8E8M0(bytes)) => bytes.len(),
        #[cfg(feature = "cuda")]
        Storage::Cuda(candle_core::CudaStorage {
            slice: candle_core::cuda::CudaStorageSlice::F8E8M0(bytes),
            ..
        }) => bytes.len(),
        _ => return None,
    };
    TYPES.get(len % TYPE_MODULUS).copied().filter(|_| super::is_real(tensor.dtype()))
}

/// The type's place in [`TYPES`].
pub(crate) fn code_of(kind: GgmlDType) -> Result<usize> {
    TYPES.iter().position(|&known| known == kind).ok_or_else(|| {
        Error::msg(format!("the quantized type is {kind:?}, expected one of {TYPES:?}"))
    })
}

/// The length of a storage for so many bytes of blocks.
pub(crate) fn padded_len(kind: GgmlDType, bytes: usize) -> Result<usize> {
    Ok(bytes.next_multiple_of(TYPE_MODULUS) + code_of(kind)?)
}

/// For the kernels that read floats.
pub(crate) fn require_floats(tensor: &Tensor) -> Result<()> {
    match type_of(tensor) {
        None => Ok(()),
        Some(kind) => bail!(
            "a tensor of shape {:?} is quantized to {kind:?}, expected it only as the weight of a Linear, an Embedding or forward_linear; name it in `Weights::keep_float`, or call `quantized::dequantize`",
            tensor.dims()
        ),
    }
}
