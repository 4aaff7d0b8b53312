//! Device memory: new buffers, and tensors in a form that kernels can read.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::scalar::Scalar;
use candle_core::{CudaStorage, DType, Layout, Result, Storage, StorageRef, Tensor, bail};

use super::Gpu;
use crate::base::Operand;
use crate::base::quantized::require_floats;

impl Gpu {
    /// An uninitialised buffer. The caller has a kernel write whatever is read later.
    pub fn buffer(&self, dtype: DType, len: usize) -> Result<CudaStorage> {
        // SAFETY: device memory is never read as Rust values, and any bits are a valid number.
        unsafe { self.device.alloc_uninit(&len.into(), dtype) }
    }

    pub fn buffer_if(&self, wanted: bool, dtype: DType, len: usize) -> Result<Option<CudaStorage>> {
        wanted.then(|| self.buffer(dtype, len)).transpose()
    }

    pub fn zeros(&self, dtype: DType, len: usize) -> Result<CudaStorage> {
        self.device.zeros_impl(&len.into(), dtype)
    }

    pub fn filled(&self, value: f64, len: usize, dtype: DType) -> Result<CudaStorage> {
        if value == 0.0 || len == 0 {
            return self.zeros(dtype, len);
        }
        let mut storage = self.buffer(dtype, len)?;
        let scalar = match dtype {
            DType::F16 => Scalar::F16(half::f16::from_f64(value)),
            DType::BF16 => Scalar::BF16(half::bf16::from_f64(value)),
            DType::F32 => Scalar::F32(value as f32),
            _ => Scalar::F64(value),
        };
        storage.const_set(scalar, &Layout::contiguous(len))?;
        Ok(storage)
    }

    pub fn upload(&self, integers: &[i64]) -> Result<CudaStorage> {
        self.device.storage_from_slice(integers)
    }

    pub fn like(&self, tensor: &Tensor) -> Result<CudaStorage> {
        self.buffer(tensor.dtype(), tensor.elem_count())
    }

    /// Room for the gradient of `input`, if there is such an input and that is wanted.
    pub fn gradient_of<'a>(
        &self,
        input: impl Into<Option<&'a Operand>>,
    ) -> Result<Option<CudaStorage>> {
        let wanted = input.into().filter(|input| input.is_wanted());
        wanted.map(|input| self.buffer(input.dtype(), input.elem_count())).transpose()
    }

    /// The elements of `tensor` in row-major order.
    pub fn copy_of(&self, tensor: &Tensor) -> Result<CudaStorage> {
        require_floats(tensor)?;
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cuda(data) = &*storage else {
            bail!("a CUDA kernel got a tensor on another device")
        };
        if !layout.is_contiguous() && tensor.elem_count() > u32::MAX as usize {
            bail!(
                "a strided tensor has shape {:?}, expected fewer than 2^32 elements, the most that Candle copies on CUDA",
                tensor.dims()
            )
        }
        let mut copy = self.like(tensor)?;
        data.copy_strided_src(&mut copy, 0, layout)?;
        Ok(copy)
    }

    pub fn input<'a>(&self, tensor: &'a Tensor) -> Result<Input<'a>> {
        require_floats(tensor)?;
        match tensor.storage_and_layout() {
            (storage, layout) if layout.is_contiguous() && matches!(*storage, Storage::Cuda(_)) => {
                Ok(Input::Borrowed(storage, layout.start_offset()))
            }
            _ => self.copy_of(tensor).map(Input::Copied),
        }
    }

    pub fn optional<'a>(&self, tensor: Option<&'a Tensor>) -> Result<Option<Input<'a>>> {
        tensor.map(|tensor| self.input(tensor)).transpose()
    }
}

/// A tensor's elements in row-major order: borrowed if it is contiguous, copied if not.
pub(crate) enum Input<'a> {
    Borrowed(StorageRef<'a>, usize),
    Copied(CudaStorage),
}

impl Input<'_> {
    /// The storage, and the position in it of the first element.
    pub fn data(&self) -> (&CudaStorage, usize) {
        match self {
            Self::Copied(storage) => (storage, 0),
            Self::Borrowed(storage, offset) => match &**storage {
                Storage::Cuda(storage) => (storage, *offset),
                _ => unreachable!("only CUDA storages are borrowed"),
            },
        }
    }
}
