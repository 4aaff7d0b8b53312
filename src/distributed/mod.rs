//! Data-parallel training: several processes with the same model, each on a part of every batch.
//!
//! Start a program with `mpiexec -n N` or `srun`, under the feature `mpi`, or `nccl` for GPUs. Started alone, or
//! built with neither, the same program runs as a group of one. docs/distributed.md is the manual.

mod launcher;
mod meeting;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "mpi")]
mod session;

use std::collections::btree_map::{BTreeMap, Entry};
use std::hash::Hash;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Device, Result, Tensor};
use meeting::Link;

use crate::base::{is_real, lock, note_change, random};
use crate::primitives::quantized::in_parts;
use crate::primitives::{converted, fingerprint};

/// What carries data between the ranks. Every rank makes each call, with the same sizes.
trait Transport: Send {
    /// Every rank's bytes, one after another.
    fn gather(&mut self, own: &[u8]) -> Vec<u8>;

    /// Replaces each tensor, of f32 or f64, by its sum over the ranks.
    fn sum(&mut self, tensors: &[&Tensor]) -> Result<()>;

    /// Gives each tensor the values that it has on the rank beside it.
    fn broadcast(&mut self, tensors: &[(&Tensor, usize)]) -> Result<()>;
}

struct World {
    rank: usize,
    size: usize,
    /// Among the ranks of this machine.
    local_rank: usize,
    local_size: usize,
    link: Mutex<Link>,
    /// How many forwards have shared their statistics.
    shared_statistics: AtomicU64,
    /// How many optimizers have joined.
    optimizers: AtomicU64,
    /// What this rank will multiply the gradients of its current backward by.
    backward_weight: Mutex<f64>,
}

impl World {
    #[cfg(any(test, feature = "mpi"))]
    fn new(
        transport: impl Transport + 'static,
        [rank, size]: [usize; 2],
        [local_rank, local_size]: [usize; 2],
    ) -> Self {
        Self {
            rank,
            size,
            local_rank,
            local_size,
            link: Mutex::new(Link::new(transport)),
            shared_statistics: 0.into(),
            optimizers: 0.into(),
            backward_weight: 1.0.into(),
        }
    }
}

/// The processes of a job, or this one alone. Clones are the same group.
///
/// A method that says "on every rank" waits for the others, so all must call it, in the same order. If they do
/// not, or if one has ended, each gets an error that says where the others are.
///
/// ```
/// use candle_core::{DType, Tensor};
/// use candle_fused::distributed::Group;
/// use candle_fused::{AdamW, Module, VarBuilder, VarMap, linear, loss};
///
/// let (group, vars) = (Group::world()?, VarMap::new());
/// let device = group.device()?;
/// let model = linear(4, 4, VarBuilder::from_varmap(&vars, DType::F32, &device))?;
/// let mut optimizer = AdamW::new_lr(vars.all_vars(), 1e-3)?.across(&group, &vars)?;
///
/// let (batch, share) = (Tensor::ones((64, 4), DType::F32, &device)?, group.share_of(64));
/// let x = batch.narrow(0, share.start, share.len())?;
/// optimizer.accumulate(&loss::mse(&model.forward(&x)?, &x)?, share.len())?;
/// optimizer.step_accumulated()?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Group(Option<Arc<World>>);

impl std::fmt::Debug for Group {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "rank {} of {}", self.rank(), self.size())
    }
}

impl Group {
    /// The job that this process was started in. The job ends for it when the last clone is dropped, so keep
    /// one until the end of `main`.
    pub fn world() -> Result<Self> {
        static WORLD: Mutex<Weak<World>> = Mutex::new(Weak::new());
        let mut known = lock(&WORLD);
        let world = known.upgrade().map_or_else(launcher::join, |world| Ok(Some(world)))?;
        *known = world.as_ref().map_or(Weak::new(), Arc::downgrade);
        Ok(Self(world))
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |world| world.rank)
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |world| world.size)
    }

    /// How many of them run on this machine, and so share its memory.
    pub fn ranks_on_machine(&self) -> usize {
        self.0.as_ref().map_or(1, |world| world.local_size)
    }

    /// A GPU for each rank of a machine, in turn. Without the feature `cuda`, or a GPU, it is the CPU.
    pub fn device(&self) -> Result<Device> {
        // To Candle, a GPU that is opened twice is two devices.
        static OPENED: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
        #[cfg(feature = "cuda")]
        let count =
            candle_core::cuda::cudarc::driver::CudaContext::device_count().unwrap_or(0) as usize;
        #[cfg(not(feature = "cuda"))]
        let count = 0;
        let local_rank = self.0.as_ref().map_or(0, |world| world.local_rank);
        let Some(ordinal) = local_rank.checked_rem(count) else { return Ok(Device::Cpu) };
        match lock(&OPENED).entry(ordinal) {
            Entry::Occupied(opened) => Ok(opened.get().clone()),
            Entry::Vacant(room) => Ok(room.insert(Device::new_cuda(ordinal)?).clone()),
        }
    }

    /// This rank's part of `len` things, such as the samples of a batch. The parts differ by one at most.
    pub fn share_of(&self, len: usize) -> Range<usize> {
        let start = |rank: usize| rank * (len / self.size()) + rank.min(len % self.size());
        start(self.rank())..start(self.rank() + 1)
    }

    /// [`manual_seed`](crate::manual_seed) with another stream for each rank. Rank 0 gets that of `seed`.
    pub fn manual_seed(&self, seed: u64) {
        random::manual_seed(seed ^ (self.rank() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    }

    /// On every rank: the sums of these numbers over the ranks, such as a loss and its count of tokens.
    pub fn sum<const N: usize>(&self, numbers: [f64; N]) -> Result<[f64; N]> {
        let sums = self.sum_of("Group::sum", &numbers)?;
        Ok(std::array::from_fn(|at| sums[at]))
    }

    /// On every rank: the numbers of all the ranks, one rank after another. Each may give any number of them.
    pub fn gather(&self, own: &[f32]) -> Result<Vec<f32>> {
        let mut counts = vec![0.0; self.size()];
        counts[self.rank()] = own.len() as f64;
        let counts = self.sum_of("Group::gather", &counts)?;
        let most = counts.iter().copied().fold(0.0, f64::max) as usize;
        let mut bytes: Vec<u8> = own.iter().flat_map(|number| number.to_le_bytes()).collect();
        bytes.resize(4 * most.max(1), 0);
        let Some(all) = self.carry(|transport| Ok(transport.gather(&bytes)))? else {
            return Ok(own.to_vec());
        };
        let of_ranks = all.chunks(bytes.len()).zip(counts);
        let words = of_ranks.flat_map(|(bytes, count)| &bytes.as_chunks().0[..count as usize]);
        Ok(words.copied().map(f32::from_le_bytes).collect())
    }

    /// On every rank: an error everywhere if `outcome` is one anywhere. The group can be used after it.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.meet("Group::agree", (), outcome)
    }

    /// On every rank: rank 0 runs `work`, such as a save, and the others wait for its outcome.
    pub fn on_first(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.meet("Group::on_first", (), if self.rank() == 0 { work() } else { Ok(()) })
    }

    /// On every rank: an error unless all have the same `value`, which the message calls `what`.
    pub fn require_same(&self, what: &str, value: impl Hash) -> Result<()> {
        self.meet(what, value, Ok(()))
    }

    /// Likewise for the values of tensors.
    pub(crate) fn require_same_tensors<'a>(
        &self,
        what: &str,
        tensors: impl Iterator<Item = &'a Tensor>,
    ) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let bits = |tensor: Result<Tensor>| {
            // GPUs of different sizes would round a fingerprint differently.
            let tensor = tensor?.detach().to_device(&Device::Cpu)?;
            let floats =
                if is_real(tensor.dtype()) { tensor } else { converted(&tensor, DType::F32)? };
            Ok(fingerprint(&floats)?.to_scalar::<f64>()?.to_bits())
        };
        self.require_same(
            what,
            self.agree(tensors.flat_map(in_parts).map(bits).collect::<Result<Vec<_>>>())?,
        )
    }

    /// [`agree`](Self::agree) at the place that has this name, where all must also have the same `terms`.
    pub(crate) fn meet<T>(&self, place: &str, terms: impl Hash, outcome: Result<T>) -> Result<T> {
        let Some(world) = &self.0 else { return outcome };
        let met = lock(&world.link).meet(place, meeting::hash(terms), outcome.as_ref().err());
        // This rank's own error says more.
        outcome.and_then(|value| met.map(|()| value))
    }

    /// [`agree`](Self::agree) on a change that some ranks may have made. After an error, every later call is one.
    pub(crate) fn agree_or_part<T>(&self, place: &str, outcome: Result<T>) -> Result<T> {
        let agreed = self.meet(place, (), outcome);
        if let (Some(world), Err(error)) = (&self.0, &agreed) {
            lock(&world.link).part(error);
        }
        agreed
    }

    pub(crate) fn sum_of(&self, place: &str, numbers: &[f64]) -> Result<Vec<f64>> {
        self.meet(place, numbers.len(), Ok(()))?;
        let own: Vec<u8> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
        let Some(all) = self.carry(|transport| Ok(transport.gather(&own)))? else {
            return Ok(numbers.to_vec());
        };
        let all: Vec<f64> = all.as_chunks().0.iter().copied().map(f64::from_le_bytes).collect();
        Ok((0..numbers.len()).map(|at| all[at..].iter().step_by(numbers.len()).sum()).collect())
    }

    /// Replaces whole storages by their sums. A meeting must have shown that all ranks have the same shapes.
    pub(crate) fn sum_tensors(&self, tensors: &[&Tensor]) -> Result<()> {
        self.carry(|transport| transport.sum(tensors)).map(drop)
    }

    /// Likewise, by the values on the rank beside each.
    pub(crate) fn broadcast(&self, tensors: &[(&Tensor, usize)]) -> Result<()> {
        let send = |transport: &mut dyn Transport| {
            tensors.iter().for_each(|(tensor, _)| note_change(tensor));
            transport.broadcast(tensors)
        };
        self.carry(send).map(drop)
    }

    /// On every rank: the bytes that `source` has.
    pub(crate) fn bytes_from(&self, source: usize, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let own_len = if self.rank() == source { bytes.len() } else { 0 };
        let len = self.sum_of("a transfer of bytes", &[own_len as f64])?[0] as usize;
        bytes.resize(len, 0);
        let bytes = Tensor::from_vec(bytes, len, &Device::Cpu)?;
        self.broadcast(&[(&bytes, source)])?;
        bytes.to_vec1()
    }

    /// Numbers a forward that shares its statistics, so that its backward can be told from another's.
    pub(crate) fn note_shared_statistics(&self) -> u64 {
        self.0.as_ref().map_or(0, |world| world.shared_statistics.fetch_add(1, Ordering::Relaxed))
    }

    /// Whether a backward on one rank may send gradients to the others.
    pub(crate) fn shares_statistics(&self) -> bool {
        self.0.as_ref().is_some_and(|world| world.shared_statistics.load(Ordering::Relaxed) > 0)
    }

    /// Runs a `backward` whose gradients this rank will multiply by `weight`.
    pub(crate) fn weighing<T>(&self, weight: f64, backward: impl FnOnce() -> T) -> T {
        let Some(world) = &self.0 else { return backward() };
        *lock(&world.backward_weight) = weight;
        let result = backward();
        *lock(&world.backward_weight) = 1.0;
        result
    }

    pub(crate) fn backward_weight(&self) -> f64 {
        self.0.as_ref().map_or(1.0, |world| *lock(&world.backward_weight))
    }

    /// Numbers an optimizer, so that its steps can be told from those of one just like it.
    pub(crate) fn note_optimizer(&self) -> u64 {
        self.0.as_ref().map_or(0, |world| world.optimizers.fetch_add(1, Ordering::Relaxed))
    }

    /// `None` in a group of one.
    fn carry<T>(&self, work: impl FnOnce(&mut dyn Transport) -> Result<T>) -> Result<Option<T>> {
        self.0.as_ref().map(|world| lock(&world.link).carry(work)).transpose()
    }
}
