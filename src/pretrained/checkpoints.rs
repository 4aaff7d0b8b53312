//! A run's checkpoints, each a folder `step-N`. docs/formats.md describes them.

use std::fs::{self, File};
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};

use candle_core::{Result, bail};
use candle_nn::VarMap;
use serde_json::{Value, json};

use super::companions::Listing;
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
/// earlier steps removed. So an interrupted save leaves the last one whole. Those of later steps stay, and so
/// does any file that was put into an earlier one.
#[derive(Clone, Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    kept: Vec<usize>,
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
        Self { folder: folder.into(), kept: Vec::new() }
    }

    /// Has [`save`](Self::save) leave the checkpoints of these steps, such as the best one.
    #[must_use]
    pub fn keeping(self, steps: impl IntoIterator<Item = usize>) -> Self {
        Self { kept: steps.into_iter().collect(), ..self }
    }

    /// Where the checkpoint of this step is, or will be.
    pub fn path_of(&self, step: usize) -> PathBuf {
        self.folder.join(format!("step-{step}"))
    }

    /// The steps of the complete checkpoints, in order.
    pub fn steps(&self) -> Vec<usize> {
        let mut steps = self.named_steps();
        steps.retain(|&step| self.path_of(step).join(SETTINGS_FILE).is_file());
        steps
    }

    /// An error if something is in the place of the checkpoint of one of these steps.
    pub fn require_vacant(&self, steps: impl RangeBounds<usize>) -> Result<()> {
        let is_empty = |path: &PathBuf| {
            !path.is_symlink() && fs::read_dir(path).is_ok_and(|mut all| all.next().is_none())
        };
        let steps = self.named_steps().into_iter().filter(|step| steps.contains(step));
        match steps.map(|step| self.path_of(step)).find(|path| !is_empty(path)) {
            Some(path) => Err(about(&path, "it is in the way of a checkpoint, expected it moved")),
            None => Ok(()),
        }
    }

    /// The checkpoint of the highest step, if there is one.
    pub fn latest(&self) -> Result<Option<Checkpoint>> {
        let Some(step) = self.steps().pop() else { return Ok(None) };
        let path = self.path_of(step);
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
        let (unfinished, finished) = (self.folder.join(UNFINISHED), self.path_of(step));
        let files = self.draft(|folder| {
            write(folder)?;
            let saved = json!({ "version": VERSION, "settings": settings });
            fs::write(folder.join(SETTINGS_FILE), pretty(&saved))?;
            flush(folder)
        })?;
        if let Err(error) = fs::rename(&unfinished, &finished) {
            let problem =
                format!("cannot save here: {error}; the checkpoint is {UNFINISHED} beside it");
            return Err(about(&finished, problem));
        }
        #[cfg(unix)]
        File::open(&self.folder)?.sync_all()?;
        for older in self.steps() {
            if older < step && !self.kept.contains(&older) {
                remove(&self.path_of(older), &files);
            }
        }
        Ok(finished)
    }

    /// Has `write` fill a checkpoint that is then removed, so that a save which must fail does so before the
    /// training. Returns how many bytes it wrote.
    pub fn rehearse(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<u64> {
        let (unfinished, mut bytes) = (self.folder.join(UNFINISHED), 0);
        for file in self.draft(write)? {
            bytes += fs::metadata(unfinished.join(file))?.len();
        }
        fs::remove_dir_all(unfinished)?;
        Ok(bytes)
    }

    /// Has `write` fill the folder of the unfinished checkpoint, and returns the files in it.
    fn draft(&self, write: impl FnOnce(&Path) -> Result<()>) -> Result<Vec<String>> {
        let unfinished = self.folder.join(UNFINISHED);
        let fill = || {
            if unfinished.exists() {
                fs::remove_dir_all(&unfinished)?;
            }
            fs::create_dir_all(&unfinished)?;
            write(&unfinished)?;
            unfinished.as_path().files("", true)
        };
        fill().map_err(|error| {
            // It may be what has filled the disk.
            drop(fs::remove_dir_all(&unfinished));
            about(&self.folder, format!("cannot save here: {error}"))
        })
    }

    /// The steps for which something has a checkpoint's name, in order.
    fn named_steps(&self) -> Vec<usize> {
        let step_of = |entry: fs::DirEntry| {
            let step = entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok()?;
            // `step-007` is someone else's.
            (entry.path() == self.path_of(step)).then_some(step)
        };
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut steps: Vec<usize> = entries.filter_map(step_of).collect();
        steps.sort_unstable();
        steps
    }
}

/// Puts a folder's files on disk. The safetensors crate leaves some that only their owner can read.
fn flush(folder: &Path) -> Result<()> {
    let usual = fs::metadata(folder.join(SETTINGS_FILE))?.permissions();
    for name in folder.files("", true)? {
        fs::set_permissions(folder.join(&name), usual.clone())?;
        File::options().write(true).open(folder.join(name))?.sync_all()?;
    }
    #[cfg(unix)]
    File::open(folder)?.sync_all()?;
    Ok(())
}

/// Removes a checkpoint's own `files`, and the folders that are then empty. One that is protected, or is a
/// link to another place, stays whole.
fn remove(checkpoint: &Path, files: &[String]) {
    // Without its settings, what is left of it is not taken for a checkpoint.
    if checkpoint.is_symlink() || fs::remove_file(checkpoint.join(SETTINGS_FILE)).is_err() {
        return;
    }
    for file in files.iter().map(Path::new) {
        drop(fs::remove_file(checkpoint.join(file)));
        for folder in file.ancestors().skip(1) {
            drop(fs::remove_dir(checkpoint.join(folder)));
        }
    }
}
