//! Starts processes on this machine alone: by fork, and over loopback and shared memory.

use std::ffi::OsStr;
use std::process::Command;

pub fn mpiexec(ranks: usize, program: impl AsRef<OsStr>) -> Command {
    // A hang ends as a failure.
    let mut command = Command::new("timeout");
    command.args([
        "300",
        "mpiexec",
        "-launcher",
        "fork",
        "-localhost",
        "127.0.0.1",
        "-hosts",
        "127.0.0.1",
    ]);
    command.args(["-n", &ranks.to_string()]).arg(program);
    command.env("UCX_TLS", "sm,self").env("CANDLE_NUM_THREADS", "1").env("RAYON_NUM_THREADS", "1");
    command
}
