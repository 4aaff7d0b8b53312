//! Finds candle-transformers' source, without running Cargo or using the network.

use std::path::{Path, PathBuf};
use std::{env, fs};

pub const VERSION: &str = "0.11.1";
pub const OVERRIDE: &str = "CANDLE_TRANSFORMERS_SRC";

/// The package's folder.
pub fn stock() -> Option<PathBuf> {
    if let Some(folder) = env::var_os(OVERRIDE) {
        return Some(PathBuf::from(folder)).filter(|folder| is_stock(folder));
    }
    // `cargo vendor` leaves the version out of a folder's name.
    let names = [format!("candle-transformers-{VERSION}"), "candle-transformers".into()];
    // This crate lies beside it, unless it is a path or git dependency that is not vendored.
    let own = Path::new(env!("CARGO_MANIFEST_DIR")).parent().map(Path::to_owned);
    own.into_iter()
        .chain(beside_autocfg())
        .chain(registries())
        .flat_map(|shelf| names.clone().map(|name| shelf.join(name)))
        .find(|folder| is_stock(folder))
}

fn is_stock(folder: &Path) -> bool {
    let version = format!("version = \"{VERSION}\"");
    fs::read_to_string(folder.join("Cargo.toml"))
        .is_ok_and(|text| text.lines().find(|line| line.starts_with("version")) == Some(&version))
}

/// Reads the dep-info files of our build dependency, which follow any source replacement.
fn beside_autocfg() -> Vec<PathBuf> {
    let deps = env::current_exe().ok().and_then(|exe| Some(exe.ancestors().nth(3)?.join("deps")));
    let is_dep_info = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("autocfg-") && name.ends_with(".d")
    };
    let shelf = |file: PathBuf| {
        let text = fs::read_to_string(file).ok()?;
        let root = text.lines().find(|line| line.ends_with("lib.rs:"))?.replace("\\ ", " ");
        Some(Path::new(&root).ancestors().nth(3)?.to_owned())
    };
    children(deps).filter(is_dep_info).filter_map(shelf).collect()
}

fn registries() -> impl Iterator<Item = PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo")));
    children(home.map(|home| home.join("registry/src")))
}

fn children(folder: Option<PathBuf>) -> impl Iterator<Item = PathBuf> {
    folder.into_iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path())
}
