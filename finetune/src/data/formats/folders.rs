//! Finds the files of data in a folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{CSV_EXTENSIONS, JSON_EXTENSIONS, PARQUET_EXTENSIONS};

/// The names, without their extensions, of what describes a data set and is no part of it.
const DESCRIPTIONS: [&str; 12] = [
    "readme",
    "license",
    "licence",
    "copying",
    "notice",
    "changelog",
    "citation",
    "dataset_info",
    "dataset_infos",
    "dataset_dict",
    "state",
    "manifest",
];
const TEXT_EXTENSIONS: [&str; 3] = ["txt", "text", "md"];
/// The words by which Hugging Face's `datasets` knows the split of a file.
const TRAINING_WORDS: [&str; 2] = ["train", "training"];
const HELD_OUT_WORDS: [&str; 8] =
    ["test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation"];

/// The files in the folder and in those within it, in the order of their names.
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    collect(folder, &mut files)?;
    ensure!(!files.is_empty(), "the folder has no data files");
    let names: Vec<_> =
        files.iter().map(|file| file.strip_prefix(folder).unwrap_or(file)).collect();
    require_one_kind(&names)?;
    require_one_split(&names)?;
    Ok(files)
}

fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<Result<Vec<_>>>()?;
    paths.sort();
    for path in paths.into_iter().filter(|path| !is_aside(path)) {
        // A link that leads back up ends here too, when the system has followed too many.
        let metadata = fs::metadata(&path).with_context(|| path.display().to_string())?;
        match metadata.is_dir() {
            true => collect(&path, files)?,
            false => files.push(path),
        }
    }
    Ok(())
}

/// Whether it is hidden, a description, or what a program leaves beside its files, such as Spark's `_SUCCESS`.
fn is_aside(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let stem = name.split('.').next().unwrap_or_default();
    name.starts_with(['.', '~'])
        || name.starts_with("__")
        || name.ends_with('~')
        || ["_success", "_metadata", "_common_metadata", "thumbs.db", "desktop.ini"]
            .contains(&&*name)
        || DESCRIPTIONS.contains(&stem)
}

/// Any file can be read as plain text, so a script or a note would be learnt without a word.
fn require_one_kind(names: &[&Path]) -> Result<()> {
    let is_among =
        |extensions: &[&str], name: &Path| extensions.contains(&&*super::extension(name));
    let records = [&JSON_EXTENSIONS[..], &CSV_EXTENSIONS, &PARQUET_EXTENSIONS].concat();
    let has_records = names.iter().any(|name| is_among(&records, name));
    let kind = if has_records { &records[..] } else { &TEXT_EXTENSIONS };
    if let Some(other) = names.iter().find(|name| !is_among(kind, name)) {
        bail!(
            "the folder has {}, expected only JSON, CSV, TSV and Parquet files, or only .txt and .md files; name the files to read instead of the folder",
            other.display()
        );
    }
    Ok(())
}

/// A model that has been trained on its test set looks better than it is.
fn require_one_split(names: &[&Path]) -> Result<()> {
    let has_word = |words: &[&str], name: &Path| {
        let name = name.to_string_lossy().to_lowercase();
        name.split(|letter: char| !letter.is_alphabetic()).any(|word| words.contains(&word))
    };
    let (held_out, others): (Vec<&Path>, Vec<&Path>) =
        names.iter().partition(|name| has_word(&HELD_OUT_WORDS, name));
    // Among texts, "test" may just be a word of a title.
    let is_text = |name: &Path| TEXT_EXTENSIONS.contains(&&*super::extension(name));
    let training = others.iter().find(|name| has_word(&TRAINING_WORDS, name) || !is_text(name));
    if let (Some(training), Some(held_out)) = (training, held_out.first()) {
        bail!(
            "the folder has both training data, such as {}, and validation or test data, such as {}; name the files of one split instead of the folder",
            training.display(),
            held_out.display()
        );
    }
    Ok(())
}
