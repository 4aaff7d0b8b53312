//! Exclusive access to a tensor's storage.

use std::cell::Cell;

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Tensor};

use crate::base::{Check, require};
use crate::cpu::{Output, Stored};

pub(crate) enum StorageMut<'a> {
    Cpu(&'a mut CpuStorage),
    #[cfg(feature = "cuda")]
    Cuda(&'a mut candle_core::CudaStorage),
}

impl<'a> StorageMut<'a> {
    /// For CPU kernels.
    pub fn on_cpu(self) -> &'a mut CpuStorage {
        match self {
            Self::Cpu(storage) => storage,
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => unreachable!("the op has checked its devices"),
        }
    }
}

/// Calls `change` with the storage of a tensor that is contiguous from the start of it. The storage
/// is locked meanwhile, so `change` must not touch a tensor that shares it.
pub(crate) fn in_place(
    tensor: &Tensor,
    change: impl FnOnce(StorageMut) -> Result<()>,
) -> Result<()> {
    let layout = tensor.layout();
    require!(
        Check("in_place"),
        layout.is_contiguous() && layout.start_offset() == 0,
        "the tensor is a view, expected a contiguous tensor that starts its storage"
    );
    tensor.inplace_op1(&Change(Cell::new(Some(change))))
}

/// An output that takes over the storage of a CPU tensor of type `T`, to which nothing else refers.
/// Afterwards only the tensor's shape and dtype may be used.
pub(crate) fn output_over<T: Stored>(tensor: &Tensor) -> Result<Output> {
    let mut taken = T::to_cpu_storage_owned(Vec::new());
    in_place(tensor, |storage| {
        std::mem::swap(storage.on_cpu(), &mut taken);
        Ok(())
    })?;
    Ok(Output::over(taken, tensor.elem_count()))
}

struct Change<F>(Cell<Option<F>>);

impl<F: FnOnce(StorageMut) -> Result<()>> InplaceOp1 for Change<F> {
    fn name(&self) -> &'static str {
        "in_place"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        self.0.take().map_or(Ok(()), |change| change(StorageMut::Cpu(storage)))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> Result<()> {
        self.0.take().map_or(Ok(()), |change| change(StorageMut::Cuda(storage)))
    }
}
