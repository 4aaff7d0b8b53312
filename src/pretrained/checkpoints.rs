//! A run's checkpoints, each a folder `step-N`. docs/formats.md describes them.

use std::fs::{self, File};
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};

use candle_core::{Error, Result, bail};
use candle_nn::VarMap;
use serde_json::{Map, Value, json};

use super::companions::Listing;
use super::files::{about, read_json, sync};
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
/// does any file that was put into an earlier one, or edited there.
#[derive(Clone, Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    replaced: Option<Vec<usize>>,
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
        Self { folder: folder.into(), replaced: None }
    }

    /// Has [`save`](Self::save) remove only the checkpoints of these steps, so that the best one can stay.
    #[must_use]
    pub fn replacing(self, steps: Vec<usize>) -> Self {
        Self { replaced: Some(steps), ..self }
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
            Some(path) => Err(about(
                &path,
                "it is in the way of a checkpoint, expected it to be moved or removed",
            )),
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
        let files = self.draft(|folder| {
            write(folder)?;
            let saved =
                json!({ "version": VERSION, "settings": settings, "files": signatures(folder)? });
            fs::write(folder.join(SETTINGS_FILE), pretty(&saved))?;
            flush(folder)
        })?;
        let finished = self.put_in_place(step)?;
        for older in self.steps().into_iter().filter(|&older| older < step) {
            if self.replaced.as_ref().is_none_or(|replaced| replaced.contains(&older)) {
                // One that is protected stays.
                drop(self.remove(older, &files));
            }
        }
        Ok(finished)
    }

    /// Gives the draft its name. If that is taken, it gets one that the next draft leaves alone.
    fn put_in_place(&self, step: usize) -> Result<PathBuf> {
        let (unfinished, finished) = (self.folder.join(UNFINISHED), self.path_of(step));
        if let Err(error) = fs::rename(&unfinished, &finished) {
            let mut others = (1..).map(|number| self.folder.join(format!("step-{step}.{number}")));
            let other = others.find(|other| other.symlink_metadata().is_err()).unwrap_or_default();
            fs::rename(&unfinished, &other).map_err(|error| about(&finished, error))?;
            let problem = format!(
                "cannot save here: {error}; to use the checkpoint, rename {} to it",
                other.display()
            );
            return Err(about(&finished, problem));
        }
        sync_folder(&self.folder)?;
        Ok(finished)
    }

    /// Removes the files of a checkpoint that are as it was saved. If it has no list of them, those are the
    /// `usual` ones.
    fn remove(&self, step: usize, usual: &[String]) -> Result<()> {
        let checkpoint = &self.path_of(step);
        if checkpoint.is_symlink() || fs::metadata(checkpoint)?.permissions().readonly() {
            return Ok(());
        }
        let saved = read_json(checkpoint.join(SETTINGS_FILE))?;
        let is_own = |name: &String, signature: &Value| match saved.get("files") {
            Some(files) => files[name] == *signature,
            None => usual.contains(name),
        };
        let present = signatures(checkpoint)?;
        let own: Vec<_> = present
            .iter()
            .filter(|(name, signature)| is_own(name, signature))
            .map(|(name, _)| name)
            .collect();
        let holds_own = |entry: fs::DirEntry| {
            entry.file_name() == SETTINGS_FILE
                || own.iter().any(|name| Path::new(name).starts_with(entry.file_name()))
        };
        if own.len() == present.len() && fs::read_dir(checkpoint)?.flatten().all(holds_own) {
            // In one step, so that a kill leaves no part of it.
            let unfinished = self.folder.join(UNFINISHED);
            return Ok(match fs::rename(checkpoint, &unfinished) {
                // Windows renames no folder with an open file, as of an adapter that was loaded from it.
                Err(_) if cfg!(windows) => fs::remove_file(checkpoint.join(SETTINGS_FILE))
                    .and_then(|()| fs::remove_dir_all(checkpoint)),
                renamed => renamed.and_then(|()| fs::remove_dir_all(unfinished)),
            }?);
        }
        // Without its settings, what is left of it is not taken for a checkpoint.
        fs::remove_file(checkpoint.join(SETTINGS_FILE))?;
        Ok(own.iter().try_for_each(|name| fs::remove_file(checkpoint.join(name)))?)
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
            match error.to_string() {
                explained if explained.contains("cannot save here") => Error::msg(explained),
                problem => about(&self.folder, format!("cannot save here: {problem}")),
            }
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
        sync(&File::options().write(true).open(folder.join(name))?)?;
    }
    sync_folder(folder)
}

/// Puts the names in a folder on disk. Only Unix opens a folder as a file.
fn sync_folder(folder: &Path) -> Result<()> {
    if cfg!(unix) {
        sync(&File::open(folder)?)?;
    }
    Ok(())
}

/// For each file but the settings: its size, and if it is small enough to be edited, its FNV-1a hash.
fn signatures(folder: &Path) -> Result<Map<String, Value>> {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    let mut signatures = Map::new();
    for name in folder.files("", true)?.into_iter().filter(|name| name != SETTINGS_FILE) {
        let size = fs::metadata(folder.join(&name))?.len();
        let bytes = (size <= 1 << 20).then(|| fs::read(folder.join(&name))).transpose()?;
        signatures.insert(
            name,
            json!([size, bytes.map(|bytes| bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix))]),
        );
    }
    Ok(signatures)
}
