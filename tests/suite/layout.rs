//! The folders of src/ import in one direction only.
// The CUDA tests also run on machines that lack the sources.
#![cfg(not(feature = "cuda"))]

use std::path::{Path, PathBuf};

/// Each line may use those before it, and so may the parts of `cpu`.
const FOLDERS: [&[&str]; 8] = [
    &["base"],
    &["cpu", "cuda"],
    &["primitives"],
    &["autograd", "distributed"],
    &["fuse"],
    &["ops"],
    &["layers", "loss", "optim", "gradcheck", "hooks"],
    &["pretrained"],
];
/// The rules for Candle's convolutions, pools and activations call the crate's own ops, and `ops` is also
/// the public path of the functions in `layers`.
const EXCEPTIONS: [&str; 2] = ["autograd/rules/by_op.rs", "ops/mod.rs"];
const CPU_FOLDERS: [&[&str]; 3] = [&["simd"], &["buffer"], &["walk", "matmul"]];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|ending| ending == "rs")).collect()
}

/// The lines under `root` that name a folder which is not below their own.
fn upward_imports(root: &str, prefixes: &[&str], levels: &[&[&str]]) -> Vec<String> {
    let mut found = Vec::new();
    for (level, &folders) in levels.iter().enumerate() {
        for own in folders {
            let banned: Vec<String> = (levels[level..].concat().iter())
                .filter(|other| *other != own)
                .flat_map(|other| prefixes.iter().map(move |prefix| format!("{prefix}{other}::")))
                .collect();
            for path in sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join(root).join(own)) {
                if EXCEPTIONS.iter().any(|file| path.ends_with(file)) {
                    continue;
                }
                let text = std::fs::read_to_string(&path).unwrap();
                let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
                let upward = code.filter(|line| banned.iter().any(|name| line.contains(name)));
                found.extend(upward.map(|line| format!("{}: {line}", path.display())));
            }
        }
    }
    found
}

#[test]
fn no_folder_imports_from_above_or_beside_it() {
    assert_eq!(upward_imports("src", &["crate::"], &FOLDERS), [""; 0]);
    assert_eq!(upward_imports("src/cpu", &["crate::cpu::", "super::"], &CPU_FOLDERS), [""; 0]);
    let upside_down: Vec<_> = FOLDERS.into_iter().rev().collect();
    assert!(!upward_imports("src", &["crate::"], &upside_down).is_empty());
}
