//! Device memory: new buffers, and tensors in a form that kernels can read.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CudaStorage, DType, Result, Storage, StorageRef, Tensor, bail};

use super::Gpu;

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

    pub fn like(&self, tensor: &Tensor) -> Result<CudaStorage> {
        self.buffer(tensor.dtype(), tensor.elem_count())
    }

    /// Room for the gradient of `input`, if there is such an input and it is tracked.
    pub fn gradient_of<'a>(
        &self,
        input: impl Into<Option<&'a Tensor>>,
    ) -> Result<Option<CudaStorage>> {
        input.into().filter(|input| input.track_op()).map(|input| self.like(input)).transpose()
    }

    /// The elements of `tensor` in row-major order.
    pub fn copy_of(&self, tensor: &Tensor) -> Result<CudaStorage> {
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
