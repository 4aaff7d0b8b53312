//! The library and the command, on the tiny models that the scripts in tools/pytorch write.

mod causal_lm;
mod chat_command;
mod chats;
mod command;
mod config_keys;
mod data;
mod export;
mod formats;
mod generating;
mod gguf;
mod going_on;
mod resources;
mod run_folder;
mod support;
mod task_records;
mod tasks;
mod templates;
mod trainer;

#[cfg(feature = "mpi")]
use test_support::mpiexec;
