//! Makes tensors from storages, and copies them.

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Shape, Storage, Tensor};

use crate::base::compute_dtype;

pub(crate) fn untracked(storage: Storage, shape: impl Into<Shape>) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

/// A variable that takes over `storage`.
pub(crate) fn leaf(storage: Storage, shape: impl Into<Shape>) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), true)
}

/// The elements of `tensor`, in a storage of their own.
pub(crate) fn copy_of(tensor: &Tensor) -> Result<Storage> {
    use candle_core::backend::BackendStorage;
    let (storage, layout) = tensor.storage_and_layout();
    Ok(match &*storage {
        _ if tensor.elem_count() == 0 => storage.try_clone(layout)?,
        Storage::Cpu(data) => Storage::Cpu(data.to_dtype(layout, tensor.dtype())?),
        #[cfg(feature = "cuda")]
        Storage::Cuda(data) => Storage::Cuda(crate::cuda::Gpu::new(&data.device)?.copy_of(tensor)?),
        _ => {
            let dense = tensor.detach().force_contiguous()?;
            let (storage, layout) = dense.storage_and_layout();
            storage.try_clone(layout)?
        }
    })
}

/// `tensor` in its compute type, for compositions.
pub(crate) fn widened(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_dtype(compute_dtype(tensor.dtype()))
}

/// The elements of `tensor`, from any device.
pub(crate) fn to_host(tensor: &Tensor) -> Result<Vec<f64>> {
    if tensor.elem_count() == 0 {
        return Ok(Vec::new());
    }
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}
