//! NCCL's sums and broadcasts between simulated processes, through files. The rules are those of nccl.h:
//!
//! - One rank makes an id, and every rank joins with it. That waits for all of them. No two may share a GPU.
//! - Every rank makes each call, in the same order, with the same count, type and root. NCCL would hang or give
//!   wrong sums otherwise, and here that is an error.
//! - Calls within a group are not started until the group ends. Equal pointers work in place.

use super::{Failure, OrStatus, device, fail};
use crate::Result;
use crate::memory::heap;
use crate::number::{Rounding, Type, from_bytes};
use std::cell::RefCell;
use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, process, thread};

// `ncclResult_t`
const SYSTEM_ERROR: u32 = 2;
const INVALID_ARGUMENT: u32 = 4;
const INVALID_USAGE: u32 = 5;

// `ncclDataType_t` and `ncclRedOp_t`
const UINT8: u32 = 1;
const FLOAT32: u32 = 7;
const FLOAT64: u32 = 8;
const SUM: u32 = 0;

const PATIENCE: Duration = Duration::from_secs(60);

#[repr(C)]
pub struct UniqueId([u8; 128]);

pub struct Communicator {
    /// The start of the names of its files.
    prefix: String,
    rank: i32,
    size: i32,
    calls: u64,
}

struct Call {
    communicator: *mut Communicator,
    buffers: [u64; 2],
    count: usize,
    data_type: u32,
    /// `None` for a sum.
    root: Option<i32>,
}

thread_local! {
    /// The calls of each open group.
    static GROUPS: RefCell<Vec<Vec<Call>>> = const { RefCell::new(vec![]) };
}

impl Communicator {
    /// Every rank's bytes, provided that all give the same `terms`.
    fn exchange(&mut self, terms: &str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.calls += 1;
        let path = |from, to| -> PathBuf {
            std::env::temp_dir().join(format!("{}-{}-{from}-{to}", self.prefix, self.calls))
        };
        for to in (0..self.size).map(|to| path(self.rank, to)) {
            let draft = to.with_extension("draft");
            let written = fs::write(&draft, [terms.as_bytes(), b"\n", own].concat());
            written.and_then(|()| fs::rename(draft, to)).map_err(|error| error.to_string())?;
        }
        let receive = |from| {
            let (path, started) = (path(from, self.rank), Instant::now());
            while !path.exists() && started.elapsed() < PATIENCE {
                thread::sleep(Duration::from_micros(200));
            }
            let bytes =
                fs::read(&path).map_err(|_| format!("rank {from} never came to {terms}"))?;
            let _ = fs::remove_file(path);
            let data = bytes.strip_prefix(format!("{terms}\n").as_bytes());
            data.map(<[u8]>::to_vec).ok_or(format!("rank {from} made another call than {terms}"))
        };
        (0..self.size).map(receive).collect()
    }
}

impl Call {
    /// Runs the call now, or at the end of the open group.
    unsafe fn submit(self) -> Result<(), Failure> {
        let mut call = Some(self);
        GROUPS.with_borrow_mut(|groups| groups.first_mut().map(|group| group.extend(call.take())));
        // SAFETY: the contract is the same.
        call.map_or(Ok(()), |call| unsafe { call.run() })
    }

    unsafe fn run(self) -> Result<(), Failure> {
        let Self { buffers: [from, to], count, data_type, root, .. } = self;
        // SAFETY: the caller vouches for a live communicator.
        let communicator = unsafe { &mut *self.communicator };
        let (ty, size) = match (data_type, root) {
            (_, Some(root)) if !(0..communicator.size).contains(&root) => {
                return fail(INVALID_ARGUMENT, "no such root");
            }
            (FLOAT32, _) => (Type::F32, 4),
            (FLOAT64, _) => (Type::F64, 8),
            (UINT8, Some(_)) => (Type::F32, 1),
            _ => return fail(INVALID_ARGUMENT, format!("data type {data_type} is not modelled")),
        };
        let mut own = vec![];
        if root.is_none_or(|root| root == communicator.rank) {
            heap::read(from, count * size, |bytes| own.extend(bytes))
                .or_status(INVALID_ARGUMENT)?;
        }
        let terms = format!("{count} of type {data_type}, root {root:?}");
        let all = communicator.exchange(&terms, &own).or_status(INVALID_USAGE)?;
        let sum_at = |at: usize| {
            let terms = all.iter().map(|bytes| ty.to_f64(from_bytes(&bytes[at * size..][..size])));
            ty.encode(terms.sum(), Rounding::Nearest).to_le_bytes().into_iter().take(size)
        };
        let result = root.map_or_else(
            || (0..count).flat_map(sum_at).collect(),
            |root| all[root as usize].clone(),
        );
        heap::write(to, result.len(), |bytes| bytes.copy_from_slice(&result))
            .or_status(INVALID_ARGUMENT)
    }
}

export! {
    fn ncclGetUniqueId(id: &mut UniqueId) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = format!("ptxsim-nccl-{}-{now}", process::id());
        id.0.fill(0);
        id.0[..name.len()].copy_from_slice(name.as_bytes());
    }
    fn ncclCommInitRank(made: *mut *mut Communicator, size: i32, id: UniqueId, rank: i32) {
        let prefix = String::from_utf8_lossy(&id.0).trim_end_matches('\0').to_owned();
        if !prefix.starts_with("ptxsim-nccl-") || !(0..size).contains(&rank) {
            return fail(INVALID_ARGUMENT, format!("rank {rank} of {size} has the id {prefix:?}"));
        }
        let mut communicator = Communicator { prefix, rank, size, calls: 0 };
        let terms = format!("a start with {size} ranks");
        let gpus = communicator.exchange(&terms, &device::uuid()).or_status(SYSTEM_ERROR)?;
        if gpus.iter().collect::<HashSet<_>>().len() < gpus.len() {
            return fail(INVALID_USAGE, "two ranks are on the same GPU");
        }
        *made = Box::into_raw(Box::new(communicator));
    }
    fn ncclCommDestroy(communicator: *mut Communicator) { drop(Box::from_raw(communicator)) }

    fn ncclGroupStart() { GROUPS.with_borrow_mut(|groups| groups.push(vec![])) }
    fn ncclGroupEnd() {
        let Some(calls) = GROUPS.with_borrow_mut(Vec::pop) else {
            return fail(INVALID_USAGE, "no group is open");
        };
        calls.into_iter().try_for_each(|call| call.run())?;
    }

    fn ncclAllReduce(
        from: u64, to: u64, count: usize, data_type: u32, operation: u32, communicator: *mut Communicator,
    ) {
        if operation != SUM {
            return fail(INVALID_ARGUMENT, "only sums are modelled");
        }
        Call { communicator, buffers: [from, to], count, data_type, root: None }.submit()?;
    }
    fn ncclBroadcast(
        from: u64, to: u64, count: usize, data_type: u32, root: i32, communicator: *mut Communicator,
    ) {
        Call { communicator, buffers: [from, to], count, data_type, root: Some(root) }.submit()?;
    }
}
