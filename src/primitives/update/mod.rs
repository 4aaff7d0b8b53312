//! Sums and products of single tensors, outside the graph.

pub(super) mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use std::ops::Range;

use candle_core::{Device, Result, Storage, Tensor};

use super::{StorageMut, in_place, on_cpu, untracked, widened};
use crate::base::{Fibers, compute_dtype};

/// Σ x, as a scalar of the compute type.
pub(crate) fn sum(x: &Tensor) -> Result<Tensor> {
    let storage = match x.device() {
        device if x.elem_count() == 0 => {
            return Tensor::zeros((), compute_dtype(x.dtype()), device);
        }
        Device::Cpu => on_cpu!(x, cpu::total(x, false)),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::sum(&crate::cuda::Gpu::new(device)?, x),
        _ => return widened(&x.detach())?.sum_all(),
    };
    Ok(untracked(storage?, ()))
}

/// Adds up `x` over the dimensions in which `dims` broadcast to its shape, in the compute type if there are
/// any. Without the crate's kernels it makes plain Candle calls, which keep the graph of `x`.
pub(crate) fn sum_to(x: &Tensor, dims: &[usize], uses_kernels: bool) -> Result<Tensor> {
    let kept = [&vec![1; x.rank() - dims.len()], dims].concat();
    let (mut sums, mut end) = (x.clone(), x.rank());
    // Neighbouring dimensions are added up in one go.
    while let Some(last) = (0..end).rfind(|&dim| kept[dim] != x.dims()[dim]) {
        let first = (0..last).rfind(|&dim| kept[dim] != 1).map_or(0, |dim| dim + 1);
        sums = match uses_kernels {
            true => sum_over(&sums, first..last + 1)?,
            false => widened(&sums)?.sum_keepdim(Vec::from_iter(first..=last))?,
        };
        end = first;
    }
    sums.reshape(dims)
}

/// The sums over neighbouring dimensions, which stay with length 1. They are of the compute type.
fn sum_over(x: &Tensor, summed: Range<usize>) -> Result<Tensor> {
    let count = |dims: &[usize]| dims.iter().product();
    let mut dims = x.dims().to_vec();
    let fibers = Fibers {
        outer: count(&dims[..summed.start]),
        len: count(&dims[summed.clone()]),
        inner: count(&dims[summed.end..]),
    };
    dims[summed].fill(1);
    let sums = match x.device() {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::fiber_sums(&crate::cuda::Gpu::new(device)?, x, fibers),
        _ => on_cpu!(x, cpu::fiber_sums(x, fibers)),
    };
    Ok(untracked(sums?, dims))
}

/// Multiplies `x` by a scalar tensor. Both are of the compute type.
pub(crate) fn scale(x: &Tensor, factor: &Tensor) -> Result<()> {
    in_place(x, |storage| match storage {
        StorageMut::Cpu(storage) => on_cpu!(x, cpu::scale(storage, x.elem_count(), factor)),
        #[cfg(feature = "cuda")]
        StorageMut::Cuda(storage) => cuda::scale(storage, x.elem_count(), factor),
    })
}

/// `a + b`, for tensors of one shape and dtype that are not empty, on a device that has kernels.
pub(crate) fn add(a: &Tensor, b: &Tensor) -> Result<Storage> {
    match a.device() {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => cuda::add(&crate::cuda::Gpu::new(device)?, a, b),
        _ => on_cpu!(a, cpu::add(a, b)),
    }
}

/// Adds `addend` to `total`. They are as for [`add`], and have separate storages.
pub(crate) fn add_into(total: &Tensor, addend: &Tensor) -> Result<()> {
    in_place(total, |storage| match storage {
        StorageMut::Cpu(storage) => on_cpu!(total, cpu::add_into(storage, addend, 1.0)),
        #[cfg(feature = "cuda")]
        StorageMut::Cuda(storage) => cuda::add_into(storage, addend),
    })
}
