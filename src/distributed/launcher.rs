//! Finds out whether a launcher started this process, and joins its job.

use std::sync::Arc;

use candle_core::{Result, bail};

use super::World;

/// Where MPICH's and Open MPI's `mpiexec`, and Slurm's `srun`, put the number of processes.
const SIZE_VARIABLES: [&str; 3] = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];

/// `None` for a process that is alone.
pub(super) fn join() -> Result<Option<Arc<World>>> {
    let launched =
        SIZE_VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse::<usize>().ok());
    // A launcher that speaks only PMIx tells the size to MPI alone.
    let may_be_in_job = launched.map_or(std::env::var_os("PMIX_RANK").is_some(), |size| size > 1);
    if !may_be_in_job {
        return Ok(None);
    }
    let world = start()?;
    if let Some(size) = launched.filter(|&size| size != world.size) {
        bail!(
            "Group: {size} processes were started, but MPI sees {}; expected the launcher of the MPI that this was built with, or srun with its --mpi option",
            world.size
        )
    }
    Ok(Some(Arc::new(world)))
}

#[cfg(feature = "mpi")]
use super::mpi::start;

#[cfg(not(feature = "mpi"))]
fn start() -> Result<World> {
    bail!(
        "Group: this is one of several processes, which would each train alone; expected a build with the feature `mpi`"
    )
}
