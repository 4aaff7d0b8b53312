//! Starts MPI and ends it.
//!
//! The standard has the thread that started MPI finalize it, but the last `Group` may be dropped on any
//! thread. So a thread of its own does both, and sleeps in between.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use candle_core::{Result, bail};
use mpi::Threading;
use mpi::topology::SimpleCommunicator;

/// Any thread may use a `Group`, and the link's lock lets one call at a time.
const NEEDED: Threading = Threading::Serialized;

/// MPI runs until this is dropped.
pub(super) struct Session {
    end: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Session {
    pub fn start() -> Result<Self> {
        let ((tell_level, level), (end, await_end)) = (mpsc::channel(), mpsc::channel());
        let thread = thread::Builder::new().name("mpi".to_owned()).spawn(move || {
            let Some((universe, level)) = mpi::initialize_with_threading(NEEDED) else { return };
            let _ = tell_level.send(level);
            let _ = await_end.recv();
            drop(universe);
        })?;
        let session = Self { end, thread: Some(thread) };
        match level.recv() {
            Ok(level) if level >= NEEDED => Ok(session),
            Ok(level) => bail!(
                "Group: this MPI supports threads only at the level {level:?}, expected one that was built for MPI_THREAD_SERIALIZED or more"
            ),
            Err(_) => bail!(
                "Group: MPI has been started before, expected one Group that lives until the end of the job"
            ),
        }
    }

    pub fn world(&self) -> SimpleCommunicator {
        SimpleCommunicator::world()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // The thread has ended already if it could not start MPI.
        let _ = self.end.send(());
        // The process must not exit before MPI is finalized.
        self.thread.take().map(JoinHandle::join);
    }
}
