//! Measures memory and time, and starts processes, for the tests and benchmarks of all packages.

pub mod allocator;
pub mod memory;
pub mod mpiexec;
pub mod process;
pub mod profile;
