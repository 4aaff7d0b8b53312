//! Starts the programs that Cargo has built, even if they are for another processor.

use std::ffi::OsStr;
use std::process::Command;
use std::{env, io};

/// Cargo starts the ARM tests through this emulator. What they start in turn needs it too.
const RUNNER: &str = "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER";

/// In place of `Command::new`, for a program that was built along with this one.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let runner = env::var(RUNNER).unwrap_or_default();
    let mut words = runner.split_whitespace();
    match words.next() {
        Some(emulator) if cfg!(target_arch = "aarch64") => {
            let mut command = Command::new(emulator);
            command.args(words).arg(program);
            command
        }
        _ => Command::new(program),
    }
}

/// A command that starts the running program again.
pub fn this_program() -> io::Result<Command> {
    Ok(command(env::current_exe()?))
}
