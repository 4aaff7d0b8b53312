//! What the CUDA launch code is built from. The kernels are in `kernels/`, and what they share in
//! `include/`.
//!
//! A kernel takes two structs of 8-byte fields: its geometry, which [`Gpu`] fills in, and its own
//! arguments, which the caller lists with [`args!`] in the order of the struct's fields. Each
//! launch checks their number and types against the kernel's own.

mod args;
mod batch;
#[allow(unsafe_code)]
mod blas;
#[allow(unsafe_code)]
mod buffer;
mod fibers;
#[allow(unsafe_code)]
mod launch;
mod module;
#[cfg(feature = "nccl")]
#[allow(unsafe_code)]
mod nccl;
#[allow(unsafe_code)]
mod pool;
mod span;
mod sums;
#[cfg(test)]
mod tests;

pub(crate) use args::{Any, Args, InPlace, Parameter, args};
pub(crate) use batch::{Batch, chunk_count};
pub(crate) use blas::Matrices;
pub(crate) use buffer::Input;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use candle_core::{CudaDevice, Result};
pub(crate) use fibers::FiberPlan;
pub(crate) use launch::Grid;
pub(crate) use module::{Kernel, Module, module};
#[cfg(feature = "nccl")]
pub(crate) use nccl::Nccl;
pub(crate) use pool::keep_freed_memory;
pub(crate) use span::{Span, pack_len};

/// One of Candle's CUDA devices, whose stream runs all kernels.
pub(crate) struct Gpu {
    device: CudaDevice,
    stream: std::sync::Arc<CudaStream>,
    multiprocessors: usize,
}

impl Gpu {
    pub fn new(device: &CudaDevice) -> Result<Self> {
        let stream = device.cuda_stream();
        let multiprocessors =
            stream.context().attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).w()? as usize;
        Ok(Self { device: device.clone(), stream, multiprocessors })
    }

    pub fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }
}
