//! The folder of a run, and what a resumed run must match.

use std::cell::Cell;
use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use candle_fused::distributed::Group;
use candle_fused::pretrained::{Checkpoint, Checkpoints};
use serde_json::Value;

use super::lock::Lock;
use super::{agree, metrics};

/// Of the settings in a checkpoint. Those of version 1 lack this key, and some others.
pub(super) const VERSION: u64 = 2;
/// The settings that say nothing about how to train.
pub(super) const OWN_KEYS: [&str; 3] = ["version", "best", "replaces"];

/// The folder of a run, which no other run can open while this lives.
pub struct Run {
    pub(super) folder: PathBuf,
    pub(super) group: Group,
    /// Whether this process prints.
    pub(super) speaks: bool,
    checkpoint: Option<Checkpoint>,
    pub(super) keeps_checkpoint: bool,
    /// Once a trainer has taken it, its checkpoint is no longer the latest.
    pub(super) is_taken: Cell<bool>,
    /// Only the first rank has it, and writes.
    _lock: Option<Lock>,
}

/// The error for a checkpoint that was trained in another way.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OtherSetting {
    /// The setting's key.
    pub key: String,
    /// Its value in the checkpoint.
    pub saved: Value,
    /// Its value now.
    pub given: Value,
}

impl fmt::Display for OtherSetting {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "the checkpoint has {} {}, but this run has {}",
            self.key, self.saved, self.given
        )
    }
}

impl std::error::Error for OtherSetting {}

impl Run {
    /// On every rank: makes the folder if need be, locks it, and finds its latest checkpoint. Call it before
    /// any slow preparation, so that a mistake shows at once.
    pub fn open(folder: impl AsRef<Path>, group: &Group) -> Result<Self> {
        let (folder, is_first) = (folder.as_ref(), group.rank() == 0);
        let lock = agree(group, is_first.then(|| Lock::take(folder)).transpose())?;
        let checkpoint = Checkpoints::new(folder).latest()?;
        match &checkpoint {
            None => metrics::require_no_others_files(folder)?,
            Some(Checkpoint { settings, path, .. })
                if settings["version"].as_u64() > Some(VERSION) =>
            {
                bail!(
                    "{} was saved by a later release, and this one reads settings up to version {VERSION}; upgrade candle-finetune",
                    path.display()
                )
            }
            Some(_) => {}
        }
        group.require_same(
            "the checkpoint",
            checkpoint.as_ref().map(|checkpoint| checkpoint.step),
        )?;
        Ok(Self {
            folder: folder.to_owned(),
            group: group.clone(),
            speaks: is_first,
            checkpoint,
            keeps_checkpoint: false,
            is_taken: Cell::new(false),
            _lock: lock,
        })
    }

    /// Has the run print nothing. It still writes its metrics.
    #[must_use]
    pub fn quiet(self) -> Self {
        Self { speaks: false, ..self }
    }

    /// The checkpoint that the run will go on from.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    /// Has that checkpoint stay when later ones are saved.
    pub fn keep_checkpoint(&mut self) {
        self.keeps_checkpoint = true;
    }

    /// An [`OtherSetting`] unless the checkpoint, if there is one, has each entry of this JSON object.
    /// The trainer checks that too, but only once the model has been loaded.
    pub fn require_same(&self, settings: &Value) -> Result<()> {
        let Some(Checkpoint { settings: saved, .. }) = &self.checkpoint else { return Ok(()) };
        let is_of_version_1 = saved["version"].is_null() && saved["command"].is_string();
        for (key, given) in settings.as_object().into_iter().flatten() {
            let is_recorded = !is_of_version_1 || saved.get(key).is_some();
            if is_recorded && saved[key] != *given {
                bail!(OtherSetting {
                    key: key.clone(),
                    saved: saved[key].clone(),
                    given: given.clone()
                });
            }
        }
        Ok(())
    }

    /// Prints a line on the first rank. A closed pipe or terminal is no error, so it does not end the run.
    pub fn say(&self, text: &str) {
        if self.speaks {
            drop(writeln!(std::io::stdout(), "{text}"));
        }
    }

    /// The same for all of a run's settings, so that none of the checkpoint's may be missing.
    pub(super) fn require_all_same(&self, settings: &Value) -> Result<()> {
        let mut all = settings.clone();
        let saved = self.checkpoint.iter().map(|checkpoint| &checkpoint.settings);
        for (key, _) in
            saved.filter(|saved| saved["version"] == VERSION).filter_map(Value::as_object).flatten()
        {
            if !OWN_KEYS.contains(&key.as_str()) {
                all[key] = settings[key].clone();
            }
        }
        self.require_same(&all)
    }

    /// How many steps it has taken already.
    pub(super) fn steps_done(&self) -> usize {
        self.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.step)
    }
}
