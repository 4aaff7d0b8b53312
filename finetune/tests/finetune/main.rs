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
#[cfg(feature = "mpi")]
#[path = "../../../tests/distributed/mpiexec.rs"]
mod mpiexec;
mod resources;
mod run_folder;
mod support;
mod task_records;
mod tasks;
mod templates;
mod trainer;
