//! Sums and broadcasts between GPUs, in place and on Candle's stream.

use std::ffi::c_void;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::nccl::{result, sys};
use candle_core::{CudaDevice, DType, Error, Result, Tensor, bail};

use super::{Gpu, args};

/// Calls in one group, which NCCL joins into few launches, as a bucket would.
const GROUP_LEN: usize = 256;

pub(crate) struct Nccl {
    gpu: Gpu,
    communicator: sys::ncclComm_t,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, and this is not `Sync`.
unsafe impl Send for Nccl {}

fn checked<T>(status: std::result::Result<T, result::NcclError>) -> Result<T> {
    status.map_err(|error| {
        Error::msg(format!(
            "NCCL has failed with {:?}; run with NCCL_DEBUG=WARN for the reason",
            error.0
        ))
    })
}

impl Nccl {
    /// What tells a GPU from every other, whatever ordinal a process knows it by.
    pub fn gpu_id(device: &CudaDevice) -> Result<[u8; 16]> {
        Ok(device.cuda_stream().context().uuid().w()?.bytes.map(|byte| byte.to_ne_bytes()[0]))
    }

    /// All ranks call this together. `share_id` gives every rank the bytes that rank 0 has.
    pub fn new(
        device: &CudaDevice,
        rank: i32,
        size: i32,
        share_id: impl FnOnce(&mut [u8]),
    ) -> Result<Self> {
        let gpu = Gpu::new(device)?;
        // A communicator belongs to the device that is current.
        gpu.stream.context().bind_to_thread().w()?;
        let own = if rank == 0 { checked(result::get_uniqueid())?.internal } else { [0; 128] };
        let mut bytes = own.map(|byte| byte.to_ne_bytes()[0]);
        share_id(&mut bytes);
        let id = sys::ncclUniqueId { internal: bytes.map(|byte| byte as _) };
        let mut communicator = std::ptr::null_mut();
        // SAFETY: the pointer is to a local.
        checked(unsafe { result::comm_init_rank(&mut communicator, size, id, rank) })?;
        Ok(Self { gpu, communicator })
    }

    pub fn sum(&self, tensors: &[&Tensor]) -> Result<()> {
        self.in_groups(tensors, &|at, data, stream| {
            let (count, is_double) = (tensors[at].elem_count(), tensors[at].dtype() == DType::F64);
            let kind = if is_double {
                sys::ncclDataType_t::ncclFloat64
            } else {
                sys::ncclDataType_t::ncclFloat32
            };
            // SAFETY: the tensor has so many values of that type, and NCCL works in place on equal pointers.
            checked(unsafe {
                result::all_reduce(
                    data,
                    data,
                    count,
                    kind,
                    sys::ncclRedOp_t::ncclSum,
                    self.communicator,
                    stream,
                )
            })
        })
    }

    pub fn broadcast(&self, sent: &[(&Tensor, usize)]) -> Result<()> {
        let tensors: Vec<&Tensor> = sent.iter().map(|(tensor, _)| *tensor).collect();
        self.in_groups(&tensors, &|at, data, stream| {
            let (tensor, source) = sent[at];
            let (bytes, kind) = (
                tensor.elem_count() * tensor.dtype().size_in_bytes(),
                sys::ncclDataType_t::ncclUint8,
            );
            // SAFETY: likewise, in bytes.
            checked(unsafe {
                result::broadcast(data, data, bytes, kind, source as i32, self.communicator, stream)
            })
        })
    }

    /// Has `call` start the exchange of each tensor, given its position and its data.
    fn in_groups(
        &self,
        tensors: &[&Tensor],
        call: &dyn Fn(usize, *mut c_void, sys::cudaStream_t) -> Result<result::NcclStatus>,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let is_here = |tensor: &&Tensor| {
            tensor.is_contiguous()
                && tensor.device().same_device(&candle_core::Device::Cuda(gpu.device.clone()))
        };
        if !tensors.iter().all(is_here) {
            bail!("Group: the tensors are on several GPUs, expected one for each rank")
        }
        gpu.stream.context().bind_to_thread().w()?;
        for (first, group) in (0..).step_by(GROUP_LEN).zip(tensors.chunks(GROUP_LEN)) {
            let inputs =
                group.iter().map(|tensor| gpu.input(tensor)).collect::<Result<Vec<_>>>()?;
            let pointers = inputs.iter().fold(args![gpu;], |args, input| args.with(input));
            checked(result::group_start())?;
            let mut calls = (first..).zip(&pointers.fields);
            let started = calls.try_for_each(|(at, field)| {
                call(at, field.word() as _, gpu.stream.cu_stream().cast()).map(drop)
            });
            checked(result::group_end()).and(started)?;
        }
        Ok(())
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        let _ = self.gpu.stream.synchronize();
        // SAFETY: the communicator is alive, and is not used again.
        let _ = unsafe { result::comm_destroy(self.communicator) };
    }
}
