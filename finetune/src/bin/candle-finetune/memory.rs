//! How much memory a run may take.

use anyhow::Result;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::job::Job;

/// In bytes, on the device that trains.
pub struct Memory {
    /// By this process so far.
    pub used: f64,
    /// What it may take besides.
    pub free: f64,
}

pub fn of(job: &Job) -> Result<Memory> {
    let found = match &job.setup.device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(device) => {
            Memory { used: 0.0, free: device.cuda_stream().context().mem_get_info()?.0 as f64 }
        }
        _ => of_host(job.setup.group.ranks_on_machine()),
    };
    Ok(match job.args.memory {
        Some(gigabytes) => Memory { free: gigabytes * 1e9 - found.used, ..found },
        None => found,
    })
}

/// The least of what the machine, its container and `ulimit -v` leave to each of so many processes.
fn of_host(processes: usize) -> Memory {
    let Ok(mut system) = System::new() else { return Memory { used: 0.0, free: f64::INFINITY } };
    let own = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_memory();
    let of_memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, of_memory);
    let process = system.process(own);
    let (resident, mapped) =
        process.map_or((0, 0), |process| (process.memory(), process.virtual_memory()));
    // The cache of files gives way, so it counts as free. Zero means that the system does not tell.
    let of_machine = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    let container = process.and_then(|process| process.cgroup_limits());
    let of_container = container.map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let shared = of_machine.into_iter().chain(of_container).map(|bytes| bytes / processes as u64);
    // glibc reserves addresses for the heap of each thread, well ahead of their use.
    let reserved = (candle_core::utils::get_num_threads() as u64 + 1) * (64 << 20);
    let free =
        shared.chain(address_limit().map(|limit| limit.saturating_sub(mapped + reserved))).min();
    Memory { used: resident as f64, free: free.map_or(f64::INFINITY, |bytes| bytes as f64) }
}

#[cfg(target_os = "linux")]
fn address_limit() -> Option<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a local of the right type.
    let is_known = unsafe { libc::getrlimit64(libc::RLIMIT_AS, &mut limit) } == 0;
    Some(limit.rlim_cur).filter(|&bytes| is_known && bytes != libc::RLIM64_INFINITY)
}

#[cfg(not(target_os = "linux"))]
fn address_limit() -> Option<u64> {
    None
}
