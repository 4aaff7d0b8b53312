//! Copies candle-transformers' source from Cargo's cache to `OUT_DIR`, and applies [`rules`].

mod locate;
mod pattern;
mod rules;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use locate::{OVERRIDE, VERSION};
use rules::{Files, Rule};

/// Of the names and texts of the files. In any other source a rule could miss a wrong gradient.
const DIGEST: &str = "3600297d910d4bc4d6224317182e40eb3c42a808";

/// The text of each file, by its path under `src` without `.rs`.
type Sources = BTreeMap<String, String>;

fn main() {
    if let Err(error) = generate() {
        println!("cargo::error={error}");
    }
}

fn generate() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed={OVERRIDE}");
    let advice =
        format!("run `cargo fetch`, or set {OVERRIDE} to the folder of the published package");
    let stock = locate::stock()
        .ok_or(format!("the source of candle-transformers {VERSION} was not found: {advice}"))?;
    println!("cargo::rerun-if-changed={}", stock.join("src").display());
    let mut sources = Sources::new();
    read(&stock.join("src"), "", &mut sources)?;
    let digest = digest(&sources);
    if digest != DIGEST {
        let folder = stock.display();
        return Err(format!(
            "{folder} differs from candle-transformers {VERSION} as published (its digest is {digest}): remove it and {advice}"
        )
        .into());
    }
    for rule in rules::GROUPS.iter().copied().flatten() {
        apply(rule, &mut sources);
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("Cargo sets OUT_DIR")?);
    for (name, mut text) in sources {
        if text.contains(".mended_") {
            text += "use crate::mend::methods::*;\n";
        }
        let path = out.join(name).with_extension("rs");
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(path, text)?;
    }
    Ok(())
}

fn read(folder: &Path, prefix: &str, sources: &mut Sources) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = format!("{prefix}{}", path.file_stem().unwrap_or_default().to_string_lossy());
        if path.is_dir() {
            read(&path, &format!("{name}/"), sources)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.insert(name, fs::read_to_string(path)?);
        }
    }
    Ok(())
}

fn digest(sources: &Sources) -> String {
    let mut hash = sha1_smol::Sha1::new();
    for (name, text) in sources {
        hash.update(format!("{name}\0{text}\0").as_bytes());
    }
    hash.digest().to_string()
}

/// An edit must match in each file that its rule names, or in some file if it is for any or all.
fn apply(rule: &Rule, sources: &mut Sources) {
    for &(find, replacement) in rule.edits {
        let mut changed = Vec::new();
        for (path, text) in sources.iter_mut() {
            let name = path.strip_prefix("models/").unwrap_or(path);
            if !rule.files.include(name) {
                continue;
            }
            if let Some(edited) = pattern::replace(text, find, replacement) {
                *text = edited;
                changed.push(name);
            }
        }
        let missed = match rule.files {
            Files::Only(names) => names.iter().copied().find(|name| !changed.contains(name)),
            Files::AnyOf(_) | Files::AllBut(_) => changed.is_empty().then_some("any file"),
        };
        if let Some(file) = missed {
            println!("cargo::error=the rule {:?} does not find {find:?} in {file}", rule.reason);
        }
    }
}
