//! The transport: MPI for the host's memory, and under `nccl` NCCL for a GPU's.

use std::ops::Range;

use candle_core::{CpuStorage, DType, Device, Result, Tensor, bail};
use half::slice::HalfFloatSliceExt;
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};

use super::session::Session;
use super::{Transport, World};
use crate::cpu::{Real, wide};
#[cfg(feature = "nccl")]
use crate::cuda::Nccl;
use crate::primitives::{copy_of, in_place, untracked};

/// Values in one call of MPI. Small tensors share a bucket, and large ones fill several.
const BUCKET: usize = 1 << 20;

struct Mpi {
    /// Set at the first tensor on a GPU. Before the session, so that it is dropped first.
    #[cfg(feature = "nccl")]
    nccl: Option<Option<Nccl>>,
    session: Session,
}

pub(super) fn start() -> Result<World> {
    let session = Session::start()?;
    let world = session.world();
    let [rank, size, local_rank, local_size] = {
        let local = world.split_shared(0);
        [world.rank(), world.size(), local.rank(), local.size()].map(|n| n as usize)
    };
    let transport = Mpi {
        #[cfg(feature = "nccl")]
        nccl: None,
        session,
    };
    Ok(World::new(transport, [rank, size], [local_rank, local_size]))
}

impl Transport for Mpi {
    fn gather(&mut self, own: &[u8]) -> Vec<u8> {
        let world = self.session.world();
        let mut all = vec![0; own.len() * world.size() as usize];
        world.all_gather_into(own, &mut all[..]);
        all
    }

    fn sum(&mut self, tensors: &[&Tensor]) -> Result<()> {
        let mut tensors = tensors.to_vec();
        tensors.retain(|tensor| tensor.elem_count() > 0);
        #[cfg(feature = "nccl")]
        if let Some(nccl) = self.nccl_for(tensors.iter().copied())? {
            let on_gpu = tensors.extract_if(.., |tensor| tensor.device().is_cuda());
            nccl.sum(&on_gpu.collect::<Vec<_>>())?;
        }
        let staged = tensors.iter().map(|tensor| on_host(tensor)).collect::<Result<Vec<_>>>()?;
        self.sum_in_buckets::<f32>(&staged)?;
        self.sum_in_buckets::<f64>(&staged)?;
        tensors.into_iter().zip(&staged).try_for_each(|(tensor, staged)| put_back(tensor, staged))
    }

    fn broadcast(&mut self, tensors: &[(&Tensor, usize)]) -> Result<()> {
        let mut tensors = tensors.to_vec();
        tensors.retain(|(tensor, _)| tensor.elem_count() > 0);
        #[cfg(feature = "nccl")]
        if let Some(nccl) = self.nccl_for(tensors.iter().map(|(tensor, _)| *tensor))? {
            let on_gpu = tensors.extract_if(.., |(tensor, _)| tensor.device().is_cuda());
            nccl.broadcast(&on_gpu.collect::<Vec<_>>())?;
        }
        for (tensor, source) in tensors {
            let staged = on_host(tensor)?;
            in_place(&staged, |storage| {
                match storage.on_cpu() {
                    CpuStorage::U8(values) => self.send(values, source),
                    CpuStorage::F16(values) => self.send(values.reinterpret_cast_mut(), source),
                    CpuStorage::BF16(values) => self.send(values.reinterpret_cast_mut(), source),
                    CpuStorage::F32(values) => self.send(values, source),
                    CpuStorage::F64(values) => self.send(values, source),
                    _ => bail!(
                        "Group: a variable has dtype {:?}, expected f16, bf16, f32 or f64",
                        tensor.dtype()
                    ),
                }
                Ok(())
            })?;
            put_back(tensor, &staged)?;
        }
        Ok(())
    }
}

impl Mpi {
    fn send<T: Equivalence>(&self, values: &mut [T], source: usize) {
        let world = self.session.world();
        values
            .chunks_mut(BUCKET)
            .for_each(|part| world.process_at_rank(source as i32).broadcast_into(part));
    }

    /// Sums those of the tensors that are of type `A`.
    fn sum_in_buckets<A: Real + Equivalence>(&self, tensors: &[Tensor]) -> Result<()> {
        let (mut own, mut sums) = (Vec::<A>::new(), Vec::<A>::new());
        for bucket in buckets(tensors, A::DTYPE) {
            own.clear();
            for (tensor, range) in &bucket {
                with_values(tensor, |values| own.extend_from_slice(&values[range.clone()]))?;
            }
            sums.resize(own.len(), A::default());
            self.session.world().all_reduce_into(&own[..], &mut sums[..], SystemOperation::sum());
            let mut rest = &sums[..];
            for (tensor, range) in bucket {
                let part = rest.split_off(..range.len()).expect("the bucket has it");
                with_values(tensor, |values| values[range].copy_from_slice(part))?;
            }
        }
        Ok(())
    }

    /// `None` if no tensor is on a GPU, or if two ranks share one, which NCCL refuses.
    #[cfg(feature = "nccl")]
    fn nccl_for<'a>(&mut self, tensors: impl Iterator<Item = &'a Tensor>) -> Result<Option<&Nccl>> {
        let Some(device) = tensors.map(Tensor::device).find(|device| device.is_cuda()) else {
            return Ok(None);
        };
        if self.nccl.is_none() {
            let device = device.as_cuda_device()?;
            let ids = self.gather(&Nccl::gpu_id(device)?);
            let distinct: std::collections::HashSet<&[u8; 16]> = ids.as_chunks().0.iter().collect();
            let world = self.session.world();
            let start = || Nccl::new(device, world.rank(), world.size(), |id| self.send(id, 0));
            self.nccl = Some((distinct.len() == world.size() as usize).then(start).transpose()?);
        }
        Ok(self.nccl.as_ref().and_then(Option::as_ref))
    }
}

/// The parts of tensors that fill each bucket, in the order of the tensors.
fn buckets(tensors: &[Tensor], dtype: DType) -> Vec<Vec<(&Tensor, Range<usize>)>> {
    let (mut buckets, mut room) = (Vec::new(), 0);
    for tensor in tensors.iter().filter(|tensor| tensor.dtype() == dtype) {
        let mut start = 0;
        while start < tensor.elem_count() {
            if room == 0 {
                buckets.push(Vec::new());
                room = BUCKET;
            }
            let len = room.min(tensor.elem_count() - start);
            buckets.last_mut().expect("there is one").push((tensor, start..start + len));
            (start, room) = (start + len, room - len);
        }
    }
    buckets
}

fn with_values<A: Real>(tensor: &Tensor, visit: impl FnOnce(&mut [A])) -> Result<()> {
    in_place(tensor, |storage| {
        visit(wide(storage.on_cpu()));
        Ok(())
    })
}

/// The tensor itself, or a copy of one on another device.
fn on_host(tensor: &Tensor) -> Result<Tensor> {
    match tensor.device() {
        Device::Cpu => Ok(tensor.detach()),
        _ => Ok(untracked(copy_of(&tensor.detach().to_device(&Device::Cpu)?)?, tensor.shape())),
    }
}

fn put_back(tensor: &Tensor, staged: &Tensor) -> Result<()> {
    match tensor.device() {
        Device::Cpu => Ok(()),
        device => tensor.detach().flatten_all()?.slice_set(
            &staged.flatten_all()?.to_device(device)?,
            0,
            0,
        ),
    }
}
