//! Makes tensors from storages, and copies them.

use candle_core::backend::BackendStorage;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Shape, Storage, Tensor};

use crate::base::{compute_dtype, has_kernels, is_real};
use crate::cpu;

pub(crate) fn untracked(storage: Storage, shape: impl Into<Shape>) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

/// A variable that takes over `storage`.
pub(crate) fn leaf(storage: Storage, shape: impl Into<Shape>) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), true)
}

/// The elements of `tensor`, in a storage of their own.
pub(crate) fn copy_of(tensor: &Tensor) -> Result<Storage> {
    match tensor.device() {
        _ if tensor.elem_count() == 0 => filled(0.0, 0, tensor.dtype(), tensor.device()),
        Device::Cpu => cpu::copy_of(tensor),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => Ok(Storage::Cuda(crate::cuda::Gpu::new(device)?.copy_of(tensor)?)),
        _ => cloned_storage(&tensor.detach().force_contiguous()?),
    }
}

/// The elements of a float tensor that has some, rounded to a float `dtype`, in a storage of their own.
pub(crate) fn cast(tensor: &Tensor, dtype: DType) -> Result<Storage> {
    let are_single = [tensor.dtype(), dtype].map(compute_dtype) == [DType::F32; 2];
    match tensor.device() {
        Device::Cpu if are_single => cpu::cast(tensor, dtype),
        _ => {
            require_room(tensor.elem_count(), dtype, tensor.device())?;
            let (storage, layout) = tensor.storage_and_layout();
            Ok(match &*storage {
                Storage::Cpu(storage) => Storage::Cpu(storage.to_dtype(layout, dtype)?),
                Storage::Cuda(storage) => Storage::Cuda(storage.to_dtype(layout, dtype)?),
                Storage::Metal(storage) => Storage::Metal(storage.to_dtype(layout, dtype)?),
            })
        }
    }
}

/// `len` times `value`.
pub(crate) fn filled(value: f64, len: usize, dtype: DType, device: &Device) -> Result<Storage> {
    match device {
        Device::Cpu if is_real(dtype) || matches!(dtype, DType::U8 | DType::I16) => {
            cpu::filled(value, len, dtype)
        }
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => {
            Ok(Storage::Cuda(crate::cuda::Gpu::new(device)?.filled(value, len, dtype)?))
        }
        _ if value == 0.0 || len == 0 => cloned_storage(&Tensor::zeros(len, dtype, device)?),
        _ => cloned_storage(&(Tensor::zeros(len, dtype, device)? + value)?),
    }
}

/// `value` in the shape and dtype of `tensor`.
pub(crate) fn filled_like(value: f64, tensor: &Tensor) -> Result<Tensor> {
    Ok(untracked(
        filled(value, tensor.elem_count(), tensor.dtype(), tensor.device())?,
        tensor.shape(),
    ))
}

fn cloned_storage(tensor: &Tensor) -> Result<Storage> {
    let (storage, layout) = tensor.storage_and_layout();
    storage.try_clone(layout)
}

/// Candle aborts when memory runs out. Call this before it makes a tensor of `len` elements.
pub(crate) fn require_room(len: usize, dtype: DType, device: &Device) -> Result<()> {
    if device.is_cpu() { cpu::require_room(len, dtype) } else { Ok(()) }
}

/// `tensor.to_dtype(dtype)`, but an error if memory runs out.
pub(crate) fn converted(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() != dtype {
        require_room(tensor.elem_count(), dtype, tensor.device())?;
    }
    tensor.to_dtype(dtype)
}

/// `tensor` in its compute type.
pub(crate) fn widened(tensor: &Tensor) -> Result<Tensor> {
    converted(tensor, compute_dtype(tensor.dtype()))
}

/// The elements of `tensor`, from any device.
pub(crate) fn to_host(tensor: &Tensor) -> Result<Vec<f64>> {
    if tensor.elem_count() == 0 {
        return Ok(Vec::new());
    }
    cpu::require_room(2 * tensor.elem_count(), DType::F64)?;
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}

/// Where the crate's kernels can work on what belongs to `device`: there, or else on the host.
pub(crate) fn home(device: &Device) -> &Device {
    if has_kernels(device) { device } else { &Device::Cpu }
}

/// Zeros that no variable or graph refers to.
pub(crate) fn zeros(dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    Ok(untracked(filled(0.0, dims.iter().product(), dtype, device)?, dims))
}

/// Sorts `items` by the device of their tensors, and leaves out the empty ones.
pub(super) fn by_device<T>(
    items: impl IntoIterator<Item = T>,
    tensor_of: impl Fn(&T) -> &Tensor,
) -> Vec<(Device, Vec<T>)> {
    let mut groups: Vec<(Device, Vec<T>)> = Vec::new();
    for item in items.into_iter().filter(|item| tensor_of(item).elem_count() > 0) {
        let device = tensor_of(&item).device().clone();
        match groups.iter_mut().find(|(other, _)| other.same_device(&device)) {
            Some((_, group)) => group.push(item),
            None => groups.push((device, vec![item])),
        }
    }
    groups
}
