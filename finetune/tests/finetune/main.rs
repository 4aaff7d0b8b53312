//! The module `data` and the command `candle-finetune`, on the tiny model that
//! tools/pytorch/make_finetune_fixtures.py writes.

mod command;
mod data;
#[cfg(feature = "mpi")]
#[path = "../../../tests/distributed/mpiexec.rs"]
mod mpiexec;

use std::path::PathBuf;

fn fixture(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn text_of(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap()
}
