//! The folders of src/, and the files within each, import in one direction only.
// The CUDA tests also run on machines that lack the sources.
#![cfg(not(feature = "cuda"))]

use std::collections::{BTreeMap, BTreeSet};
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

/// The code of a file, without its comments and its unit tests.
fn code_of(path: &Path) -> String {
    let text = std::fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// The next part of each path that starts with `prefix`: `a` and `b` for `prefix{a::c, b}`.
fn names_after(prefix: &str, code: &str) -> Vec<String> {
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let mut names = Vec::new();
    for (at, _) in code.match_indices(prefix).filter(|(at, _)| !code[..*at].ends_with(':')) {
        let rest = &code[at + prefix.len()..];
        let paths = match rest.strip_prefix('{') {
            Some(list) => list.split('}').next().unwrap().split(',').collect(),
            None => vec![rest],
        };
        let first_part =
            |path: &str| path.trim().chars().take_while(|&it| is_in_name(it)).collect();
        names.extend(paths.into_iter().map(first_part).filter(|name: &String| !name.is_empty()));
    }
    names
}

/// Each file or folder in `folder` with one beside it that it imports, directly or by a re-export in `mod.rs`.
fn sibling_imports(folder: &Path, module: &str) -> BTreeSet<[String; 2]> {
    let (parent, mut owners) = (code_of(&folder.join("mod.rs")), BTreeMap::new());
    let child_of = |path: &Path| {
        let child = Path::new(path.strip_prefix(folder).unwrap().iter().next().unwrap());
        child.file_stem().unwrap().to_str().unwrap().to_owned()
    };
    let mut files = sources(folder);
    files.retain(|path| child_of(path) != "mod" && !path.ends_with("tests.rs"));
    files.retain(|path| !EXCEPTIONS.iter().any(|file| path.ends_with(file)));
    for child in files.iter().map(|path| child_of(path)) {
        let exported = names_after(&format!("use {child}::"), &parent);
        owners.extend(exported.into_iter().map(|name| (name, child.clone())));
        owners.insert(child.clone(), child);
    }
    let mut imports = BTreeSet::new();
    for path in &files {
        let depth = path.strip_prefix(folder).unwrap().iter().count();
        let upward = "super::".repeat(depth - usize::from(path.ends_with("mod.rs")));
        let (own, code) = (child_of(path), code_of(path));
        let names = [names_after(&upward, &code), names_after(module, &code)].concat();
        let others = names.iter().filter_map(|name| owners.get(name)).filter(|it| **it != own);
        imports.extend(others.map(|other| [own.clone(), other.clone()]));
    }
    imports
}

/// The imports that lie on a cycle, or on a way from one cycle to another.
fn in_cycles(mut imports: BTreeSet<[String; 2]>) -> BTreeSet<[String; 2]> {
    loop {
        let all = imports.clone();
        imports.retain(|[from, to]| {
            all.iter().any(|[_, other]| other == from) && all.iter().any(|[other, _]| other == to)
        });
        if imports == all {
            return imports;
        }
    }
}

#[test]
fn no_files_of_a_folder_import_each_other() {
    let (root, mut found) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new());
    for path in sources(&root).iter().filter(|path| path.ends_with("mod.rs")) {
        let folder = path.parent().unwrap();
        let parts = folder.strip_prefix(&root).unwrap().iter();
        let parts: String = parts.map(|part| format!("{}::", part.display())).collect();
        let module = format!("crate::{parts}");
        let cycles = in_cycles(sibling_imports(folder, &module));
        found.extend(cycles.iter().map(|[from, to]| format!("{module}{from} imports {to}")));
    }
    assert_eq!(found, [""; 0]);

    let mut imports = sibling_imports(&root.join("optim"), "crate::optim::");
    assert!(imports.insert(["driver", "parallel"].map(str::to_owned)));
    assert!(!in_cycles(imports).is_empty());
}
