//! Downloads, against a mock Hub on loopback.

mod cache;
mod choice;
mod environment;
mod faults;
mod mock;
mod untrusted;

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use candle_core::Result;

#[track_caller]
fn assert_error(result: Result<impl Debug>, expected: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(expected), "{error:?} lacks {expected:?}");
}

/// The paths of all files and links below `folder`, in order.
fn files_in(folder: &Path) -> Vec<String> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap()) {
        let name = entry.file_name().into_string().unwrap();
        match entry.file_type().unwrap().is_dir() {
            true => {
                paths.extend(files_in(&entry.path()).iter().map(|path| format!("{name}/{path}")))
            }
            false => paths.push(name),
        }
    }
    paths.sort();
    paths
}
