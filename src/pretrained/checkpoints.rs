//! A run's checkpoints, each a folder `step-N`. docs/formats.md describes them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use candle_core::{Result, bail};
use candle_nn::VarMap;
use serde_json::{Value, json};

use super::files::{about, read_json};
use super::folder::pretty;
use crate::base::float_variables;
use crate::primitives::gradients::Squares;

const VERSION: u64 = 1;
const SETTINGS_FILE: &str = "training.json";
const UNFINISHED: &str = ".unfinished";

/// A folder that holds the latest checkpoint of a run.
///
/// A checkpoint is written under another name and renamed once it is on disk, and only then are those of
/// earlier steps removed. So an interrupted save leaves the last one whole. Those of later steps stay.
#[derive(Clone, Debug)]
pub struct Checkpoints {
    folder: PathBuf,
}

/// A complete checkpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// How many steps the run had taken.
    pub step: usize,
    /// The folder with its files.
    pub path: PathBuf,
    /// What [`Checkpoints::save`] was given.
    pub settings: Value,
}

impl Checkpoints {
    /// The folder need not exist yet.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    /// The checkpoint of the highest step, if there is one.
    pub fn latest(&self) -> Result<Option<Checkpoint>> {
        let Some((step, path)) = self.list().pop() else { return Ok(None) };
        let file = path.join(SETTINGS_FILE);
        let saved = read_json(&file)?;
        if saved["version"] != VERSION {
            return Err(about(
                &file,
                format!("has version {}, expected {VERSION}", saved["version"]),
            ));
        }
        Ok(Some(Checkpoint { step, path, settings: saved["settings"].clone() }))
    }

    /// Has `write` fill a new checkpoint, and returns its path. It refuses if `vars` have diverged, so a good
    /// checkpoint is never replaced by a model of NaNs.
    pub fn save(
        &self,
        step: usize,
        vars: &VarMap,
        settings: &Value,
        write: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let vars = float_variables(vars);
        let norm = Squares::of(vars.iter().map(|(_, var)| var.as_tensor()))?.norm()?;
        if !(norm as f32).powi(2).is_finite() {
            bail!(
                "the weights have diverged at step {step}, so they are not saved; try a lower learning rate"
            )
        }
        let (unfinished, finished) =
            (self.folder.join(UNFINISHED), self.folder.join(format!("step-{step}")));
        let replace = || -> Result<()> {
            let mut older = self.list();
            older.retain(|(other, _)| *other < step);
            if unfinished.exists() {
                fs::remove_dir_all(&unfinished)?;
            }
            fs::create_dir_all(&unfinished)?;
            write(&unfinished)?;
            let settings_file = unfinished.join(SETTINGS_FILE);
            fs::write(
                &settings_file,
                pretty(&json!({ "version": VERSION, "settings": settings })),
            )?;
            flush(&unfinished, &fs::metadata(settings_file)?.permissions())?;
            fs::rename(&unfinished, &finished)?;
            #[cfg(unix)]
            File::open(&self.folder)?.sync_all()?;
            Ok(older.iter().try_for_each(|(_, path)| fs::remove_dir_all(path))?)
        };
        replace().map_err(|error| about(&self.folder, format!("cannot save here: {error}")))?;
        Ok(finished)
    }

    /// The step and the path of each complete checkpoint, oldest first.
    fn list(&self) -> Vec<(usize, PathBuf)> {
        let paths =
            fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix("step-")?.parse().ok();
        let complete = paths.filter(|path| path.join(SETTINGS_FILE).is_file());
        let mut all: Vec<_> = complete.filter_map(|path| Some((step(&path)?, path))).collect();
        all.sort();
        all
    }
}

/// Puts a folder's files on disk. The safetensors crate leaves some that only their owner can read.
fn flush(folder: &Path, usual: &fs::Permissions) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_file() {
            fs::set_permissions(&path, usual.clone())?;
            File::options().write(true).open(path)?.sync_all()?;
        }
    }
    Ok(())
}
