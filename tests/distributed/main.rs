//! Real processes under MPICH. Each test starts this program again, as a job that runs only that test.

mod faults;
mod models;
mod steps;

use std::path::{Path, PathBuf};
use std::process::Output;
use std::sync::Mutex;

use anyhow::Result;
use candle_fused::distributed::Group;
use test_support::{allocator, mpiexec, process};

#[global_allocator]
static ALLOCATOR: allocator::Counting = allocator::Counting;

/// Set within a job, to a folder that its ranks share.
const FOLDER: &str = "DISTRIBUTED_TEST_FOLDER";

/// Runs `work` on each rank of one job after another, of these sizes. Only the parent gets their outputs.
fn jobs(
    sizes: &[usize],
    variables: &[(&str, &str)],
    work: impl Fn(&Group, &Path) -> Result<()>,
) -> Result<Vec<Output>> {
    if let Some(folder) = std::env::var_os(FOLDER) {
        return work(&Group::world()?, &PathBuf::from(folder)).map(|()| Vec::new());
    }
    // Waiting ranks spin, so one job at a time is quicker.
    static TURN: Mutex<()> = Mutex::new(());
    let (_turn, folder, thread) = (TURN.lock(), tempfile::tempdir()?, std::thread::current());
    let run = |&size: &usize| {
        let test = process::this_program()?;
        Ok(mpiexec::mpiexec(size, test.get_program())
            .args(test.get_args())
            .args(["--exact", thread.name().unwrap(), "--nocapture"])
            .env(FOLDER, folder.path())
            .envs(variables.iter().copied())
            .output()?)
    };
    sizes.iter().map(run).collect()
}

fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

fn passing_jobs(sizes: &[usize], work: impl Fn(&Group, &Path) -> Result<()>) -> Result<()> {
    passing_jobs_with(sizes, &[], work)
}

fn passing_jobs_with(
    sizes: &[usize],
    variables: &[(&str, &str)],
    work: impl Fn(&Group, &Path) -> Result<()>,
) -> Result<()> {
    for (output, size) in jobs(sizes, variables, work)?.iter().zip(sizes) {
        let printed = printed(output);
        assert!(
            output.status.success() && printed.matches("1 passed").count() == *size,
            "{printed}"
        );
    }
    Ok(())
}
